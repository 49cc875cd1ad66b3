"""The manual: its Python blocks run as written, and its links lead somewhere."""

import contextlib
import functools
import io
import json
import re
import runpy
import tempfile
import traceback
from pathlib import Path

import pytest

from tests.programs import ROOT, run

PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING", "SECURITY")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
# The figure that a page prints after this label, and its bounds.
FIGURES = {
    "tutorial": ("Mean error", 20, 45),
    "monitoring": ("Last evaluation", 0, 0.01),
    "pipelines": ("Right", 950, 1000),
    "serving": ("Area", 0.95, 1),
    "sequences": ("Error against that of the last value", 0, 0.5),
    "recommending": ("Of the user's taste", 290, 300),
}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.M))


def said_by(page):
    return re.findall(r"^ *print\(.*\)  # (.*)", code_of(page), re.M)


# The README's code and MLflow's are run by other tests, each in a process of its own.
WITH_CODE = [page for page in PAGES[1:] if code_of(page) and page.stem != "mlflow"]


def run_pages():
    """Each with a Spark session of its own. They share one JVM and one import of TensorFlow."""
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    found = {}
    for page in WITH_CODE:
        script = Path(f"page_{page.stem}.py")
        script.write_text(code_of(page))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                runpy.run_path(str(script), run_name="__main__")
                error = None
            except Exception:
                error = traceback.format_exc()
        found[page.stem] = printed.getvalue(), error
        if spark := SparkSession.getActiveSession():
            spark.stop()
            SparkContext._jvm.System.clearProperty("spark.master")
    Path("found.json").write_text(json.dumps(found))


@functools.cache
def results():
    with tempfile.TemporaryDirectory() as folder:
        start = f"import sys; sys.path.append({str(ROOT)!r}); import {__name__} as m; m.run_pages()"
        run("-c", start, cwd=folder, timeout=1100)
        return json.loads(Path(folder, "found.json").read_text())


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.stem)
def test_a_page_runs_and_prints_what_it_says(page):
    printed, error = results()[page.stem]
    assert error is None, error
    said = said_by(page)
    assert said or page.stem in FIGURES
    assert [line for line in said if line not in printed.splitlines()] == [], printed
    if page.stem in FIGURES:
        label, least, most = FIGURES[page.stem]
        assert least <= float(re.search(f"{label}: (\\S+)", printed)[1]) <= most, printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_the_pages_that_the_source_names_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, path)
    for source in (ROOT / "sparktf").rglob("*.py"):
        for path in re.findall(r"docs/[\w-]+\.md", source.read_text()):
            assert (ROOT / path).exists(), (source, path)
    listed = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if page.name not in listed] == []
