import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sparktf.io._reading._sharding import even_shares, plan_batches, plan_pieces


@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 9), st.none() | st.integers(0, 99))
def test_pieces_hold_every_row_once_in_even_shares(groups, workers, seed):
    plans = [plan_pieces(np.array(groups, np.int64), i, workers, seed) for i in range(workers)]
    rows = [[(p.row_group, row) for p in plan for row in range(p.start, p.stop)] for plan in plans]
    assert sorted(row for share in rows for row in share) == [
        (group, row) for group, size in enumerate(groups) for row in range(size)
    ]
    assert [len(share) for share in rows] == even_shares(sum(groups), workers)


@given(st.lists(st.integers(0, 200), min_size=1, max_size=9), st.integers(1, 70), st.booleans())
def test_every_step_is_one_global_batch_whatever_the_shares(shares, batch, drop):
    plans = [plan_batches(shares, index, batch, drop) for index in range(len(shares))]
    sizes = [[run.size for run in plan for _ in range(run.steps)] for plan in plans]
    full, rest = divmod(sum(shares), batch)
    steps = [sum(step) for step in zip(*sizes, strict=True)]
    assert steps == [batch] * full + [rest] * (rest > 0 and not drop)
    for mine, share in zip(sizes, shares, strict=True):
        assert sum(mine) <= share if drop else sum(mine) == share
    assert max(map(len, plans)) <= 4
