"""The commands, each as a program of its own."""

import os
import re

import pytest

from tests.programs import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        (["--train"], 0, "2 tasks reach each other(?s:.*)recurrent model +ok +2 workers differ"),
        (["--num-slots", 3], 1, "num_slots=3"),
        (["--timeout", 0.5], 1, "or raise the timeout"),  # a barrier alone takes a second
    ],
)
def test_the_doctors_exit_status_on_a_live_master(options, status, said):
    printed = run(
        "-m", "sparktf", "doctor", "--master", "local[2]", *options, status=status, cwd=ROOT
    )
    assert re.search(said, printed), printed
    assert ("FAILED" in printed) == bool(status) and "Traceback" not in printed, printed


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_missing_java_gets_a_remedy(command, tmp_path):
    env = {**os.environ, "JAVA_HOME": str(tmp_path)}
    printed = run("-m", "sparktf", command, status=1, env=env, cwd=ROOT)
    assert "Install Java 17" in printed and "Traceback" not in printed
