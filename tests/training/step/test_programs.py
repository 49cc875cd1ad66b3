"""Random programs give the same results and gradients on 2 and 3 shares as on one."""

import pytest

from tests.training.step import programs, shares


@pytest.mark.slow
def test_seeded_programs():
    assert shares.in_own_process(programs.failures, range(30)) == []
