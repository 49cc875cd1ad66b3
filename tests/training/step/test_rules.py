"""Each rule against the plain op, gradients too, on random shares and with no cluster."""

import functools
import os
import traceback

import numpy as np
import pytest
import tensorflow as tf

from sparktf._training.step import _by_axes, _rewriter
from sparktf._training.step.rules import _tables
from tests.stacks import on_both
from tests.training.step import gpu_cases, rule_cases, shares
from tests.training.step.rule_cases import ANY_AXIS, ROW_WISE, WEIGHT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), on_both]
SEEDS = range(int(os.environ.get("SPARKTF_RULE_SEEDS", "3")))
CHOSEN = os.environ.get("SPARKTF_CASES", "").replace(",", " ").split()
NAMES = CHOSEN or [*ROW_WISE, *ANY_AXIS, *gpu_cases.CASES]


def case(name, seed):
    def function(batch, weight):
        random = np.random.RandomState(seed)
        if name in ROW_WISE:
            return ROW_WISE[name](batch, weight, random)
        return ANY_AXIS[name](tf.transpose(batch["x"], np.roll(range(3), seed)), random)

    return shares.with_gradients(function, [WEIGHT])


def check(name, seed):
    """Gives the types of the ops that ran on a share."""
    random, count, fixed = np.random.RandomState(seed), 3 - seed % 2, seed % 4 == 1
    batches = [rule_cases.batch(random, rows) for rows in ((4, 4) if fixed else (7, 1, 3, 4))]
    spec = shares.spec_of(batches[0], fixed)
    spec["lists"] = tf.RaggedTensorSpec([spec["x"].shape[0], None, 2], ragged_rank=1)
    spec["sparse"] = tf.SparseTensorSpec([spec["x"].shape[0], 3], tf.int64)
    plain = tf.function(case(name, seed), [spec], autograph=False)
    shared = shares.Shared(case(name, seed), spec, count)
    for batch in batches:
        counts = shares.random_counts(random, len(batch["x"]), count)
        shares.assert_equal(shared(batch, counts), plain(batch))
    gathering = [w.op.traced.name for w in shared.work() if not w.is_split and w.cause is w.op]
    assert name in ANY_AXIS or not gathering, gathering
    return {work.call.op.type for work in shared.work() if work.is_split}


def check_all(names):
    shares.install()
    applied, failures = set(), {}

    def recorded(rule, rewriter, call):
        found = rule(rewriter, call)
        applied.update([(call.op.type, rule.__name__)] if found is not None else [])
        return found

    every = {(kind, rule.__name__) for kind, rules in _rewriter.RULES.items() for rule in rules}
    # tests/training/tables checks those of sharded tables.
    every -= {(kind, rule.__name__) for kind, rules in _tables.RULES.items() for rule in rules}
    for rules in _rewriter.RULES.values():
        rules[:] = [functools.partial(recorded, rule) for rule in rules]
    for name in names:
        seeds = SEEDS if name in ANY_AXIS else SEEDS[: len(SEEDS) * 2 // 3]
        for seed in [None] if name in gpu_cases.CASES else seeds:
            try:
                if seed is None:
                    gpu_cases.CASES[name]()
                else:
                    applied.update((kind, "axes") for kind in check(name, seed))
            except Exception:
                failures[name] = f"seed {seed}: {traceback.format_exc()[-2500:]}"
    return failures, (every | {(kind, "axes") for kind in _by_axes.RULES}) - applied


@functools.cache
def outcome():
    return shares.in_own_process(check_all, NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_shares_give_the_plain_ops_result(name):
    assert name not in outcome()[0], outcome()[0][name]


def test_every_rule_is_checked():
    assert not outcome()[1], " ".join(map("/".join, sorted(outcome()[1])))
