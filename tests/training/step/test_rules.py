"""Each rule against the plain op, gradients too, on random shares and with no cluster."""

import functools
import os
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf

from sparktf._training.step import _by_axes, _exact
from sparktf._training.tables import patch_tables, patch_variables
from tests.training.step import rule_cases, shares
from tests.training.step.rule_cases import ANY_AXIS, ROW_WISE, WEIGHT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SEEDS = range(int(os.environ.get("SPARKTF_RULE_SEEDS", "3")))
TABLE = "sharded_table"
CHOSEN = os.environ.get("SPARKTF_CASES", "").replace(",", " ").split()
NAMES = CHOSEN or [*ROW_WISE, *ANY_AXIS, TABLE]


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
    plain = tf.function(case(name, seed), [spec], autograph=False)
    shared = shares.Shared(case(name, seed), spec, count)
    for batch in batches:
        counts = shares.random_counts(random, len(batch["x"]), count)
        shares.assert_equal(shared(batch, counts), plain(batch))
    gathering = [w.op.traced.name for w in shared.work() if not w.is_split and w.cause is w.op]
    assert name in ANY_AXIS or not gathering, gathering
    return {work.call.op.type for work in shared.work() if work.is_split}


def check_table(seed):
    """A sharded table's gradient, written once as a whole table and once row by row."""
    random, count, rows = np.random.RandomState(seed), 3 - seed % 2, 11

    def new_step():
        layer = keras.layers.Embedding(rows, 3, keras.initializers.RandomNormal(0, 1, seed))
        layer.build()
        table = layer.embeddings.value

        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(tf.gather(table, ids)))
            gradient = tape.gradient(loss, table)
            unique, places = tf.unique(gradient.indices)
            by_row = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(unique))
            table.assign_sub(tf.convert_to_tensor(gradient))
            table.scatter_sub(tf.IndexedSlices(by_row / 2, unique))
            return [tf.gather(table, tf.range(rows))]

        return step

    plain = new_step()
    with shares.strategy(count).scope():
        shared = shares.Shared(new_step(), tf.TensorSpec([None], tf.int32), count)
    for size in (7, 1, 20):
        ids = tf.constant(random.randint(rows, size=size), tf.int32)
        shares.assert_equal(shared(ids, shares.random_counts(random, size, count)), plain(ids))


def check_all(names):
    shares.install()
    applied, failures = set(), {}

    def recorded(rule, rewriter, call):
        found = rule(rewriter, call)
        applied.update([(call.op.type, rule.__name__)] if found is not None else [])
        return found

    every = {(kind, rule.__name__) for kind, rules in _exact.RULES.items() for rule in rules}
    for rules in _exact.RULES.values():
        rules[:] = [functools.partial(recorded, rule) for rule in rules]
    for name in names:
        if name == TABLE:
            patch_variables()
            patch_tables("keras", 0)
        for seed in SEEDS if name in ANY_AXIS else SEEDS[: len(SEEDS) * 2 // 3]:
            try:
                if name == TABLE:
                    check_table(seed)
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
