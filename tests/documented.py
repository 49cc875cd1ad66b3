"""The commands of docs/clusters.md, to be run as they are written."""

import os
import re
import sys

from tests.programs import ROOT


def command(heading, number=0):
    section = (ROOT / "docs/clusters.md").read_text().split(f"\n### {heading}\n")[1]
    return re.findall(r"^```sh\n(.*?)^```", section.split("\n#")[0], re.DOTALL | re.M)[number]


def prepare(folder, archive, program, *arguments):
    """Fill the folder that the command runs in. Gives the variables of an activated environment."""
    folder.mkdir(exist_ok=True)
    (folder / "environment.tar.gz").symlink_to(archive)
    (folder / "train.py").write_text(
        f"import runpy, sys\nsys.path.append({str(ROOT)!r})\n"
        f"sys.argv[1:] = {list(map(str, arguments))!r}\n"
        f"runpy.run_path({str(program)!r}, run_name='__main__')\n"
    )
    return {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
