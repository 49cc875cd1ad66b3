import json
import os
import tempfile
import traceback

import numpy as np
import psutil
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import sparktf
from sparktf._training.servers import _worker_data
from sparktf.io._reading._sharding import Piece, plan_batches
from tests.sessions import once, session
from tests.stacks import FLAVOUR, on_both
from tests.training import cases

ROWS, IDS = 1301, 20_000

_scratch = tempfile.TemporaryDirectory()


def build(k):
    given = {
        "item": k.Input([], dtype="int64", name="item"),
        "word": k.Input([], dtype="string", name="word"),
    }
    word = k.layers.Embedding(3, 8)(k.layers.StringLookup(vocabulary=["w0", "w1"])(given["word"]))
    joined = k.layers.Concatenate()([k.layers.Embedding(IDS, 8, name="items")(given["item"]), word])
    return k.Model(given, k.layers.Dense(1, "sigmoid")(joined))


def last_worker():
    """The process of this run's worker 1, which listens on this host."""
    port = int(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"][1].rpartition(":")[2])
    listening = [c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    return psutil.Process(next(c.pid for c in listening if c.laddr.port == port))


def with_a_frozen_worker(k, model, data):
    """It thaws only once the other worker has taken 90 of the 131 steps."""
    worker, states = last_worker(), []

    def after(step, logs):
        if step == 20:
            worker.suspend()
        elif step == 92:
            states.append(worker.status())
            worker.resume()

    freeze = k.callbacks.LambdaCallback(on_train_batch_end=after)
    return states, model.fit(data, callbacks=[freeze], verbose=0).history["total"]


def loop_of_ones_own(k):
    """Each of six steps takes a half from a weight, and counts three rows."""
    strategy = tf.distribute.get_strategy()
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    layer, optimizer, rows = (
        k.layers.Dense(1, None, False, "zeros"),
        k.optimizers.SGD(0.5),
        k.metrics.Sum(),
    )
    layer.build([None, 1])
    optimizer.build(layer.weights)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(x))
        optimizer.apply_gradients(
            zip(tape.gradient(loss, layer.weights), layer.weights, strict=True)
        )
        rows.update_state(x)

    ones = coordinator.create_per_worker_dataset(
        lambda: tf.data.Dataset.from_tensors(tf.ones([3, 1])).repeat()
    )
    run, batches = tf.function(lambda batches: strategy.run(step, (next(batches),))), iter(ones)
    for _ in range(6):
        coordinator.schedule(run, (batches,))
    coordinator.join()
    return [layer.get_weights()[0].item(), float(rows.result())]


def logs_of_a_late_first_step(k):
    """The step that first counts rows answers last. Keras takes such logs as the step gave them."""

    class Counting(k.Model):
        def __init__(self):
            super().__init__()
            self.rows = k.metrics.Sum(name="rows")

        def call(self, x):
            return x

        def test_step(self, x):
            self.rows.update_state(x)
            rows = self.rows.result()
            with tf.control_dependencies([rows]):
                end = tf.timestamp() + tf.cast(rows < 4, tf.float64)
            (late,) = tf.while_loop(lambda now: now < end, lambda _: [tf.timestamp()], [end - 1])
            return {"rows": rows, "late": late}

        train_step = test_step

    model, found = Counting(), []
    model.compile()
    ones = tf.data.Dataset.from_tensors(tf.ones([3, 1]))
    for data, steps in [(ones.repeat(2), None), (ones.repeat(), 2), (ones.repeat(2), 5)]:
        found.append(model.evaluate(data, steps=steps, verbose=0, return_dict=True)["rows"])
        found += model.fit(data, steps_per_epoch=steps, verbose=0).history["rows"]
    return found


def checks(k, table, frame, folder):
    class IdTotal(k.metrics.Sum):
        def update_state(self, y, p, sample_weight=None):
            super().update_state(sample_weight)

    def batches(rows, **options):
        return rows.dataset(10, features=["item", "word"], label="y", weight="w", **options)

    model, found = build(k), {}
    model.compile(
        k.optimizers.Adagrad(0.5),
        "binary_crossentropy",
        metrics=["accuracy", k.metrics.AUC(name="auc")],
        weighted_metrics=[IdTotal(name="total")],
    )
    found["history"] = model.fit(
        batches(table, shuffle=True), validation_data=batches(frame), epochs=2, verbose=0
    ).history
    found["steps"] = int(model.optimizer.iterations.numpy())
    model.fit(batches(frame, shuffle=True).repeat(), steps_per_epoch=7, epochs=2, verbose=0)
    found["more steps"] = int(model.optimizer.iterations.numpy())
    found["frozen"] = with_a_frozen_worker(k, model, batches(table, shuffle=True))
    found["whole reads"] = [cases.whole_reads(k, rows)[1] for rows in (97, IDS)]
    found["evaluate"] = model.evaluate(batches(table), verbose=0, return_dict=True)
    found["taken"] = model.evaluate(batches(table).take(3), verbose=0, return_dict=True)["total"]
    ((x, y, w),) = frame.dataset(ROWS, features=["item", "word"], label="y", weight="w")
    found["arrays"] = model.evaluate(
        x, y, sample_weight=w, batch_size=500, verbose=0, return_dict=True
    )
    found["devices"] = [getattr(w, "value", w) for w in model.get_layer("items").trainable_weights]
    found["devices"] = [(w() if callable(w) else w).device for w in found["devices"]]
    model.save(f"{folder}/{k.__name__}.keras")
    model.load_weights(f"{folder}/{k.__name__}.keras")
    try:
        model.evaluate(
            tf.data.Dataset.from_generator(
                lambda: iter(batches(table)), output_signature=batches(table).element_spec
            )
        )
    except sparktf.DataError as error:
        found["generator"] = str(error)
    found["late"] = logs_of_a_late_first_step(k)
    found["coordinated"] = loop_of_ones_own(k)
    endless, other = tf.data.Dataset.range(3).repeat(), build(k)
    other.compile(loss=lambda y, p: p * endless.take(2).reduce(0.0, lambda total, _: total + 1))
    with pytest.raises(Exception, match="Remove its repeat"):  # Keras wraps a step's errors
        other.evaluate(batches(table), verbose=0)
    return {**found, "model": model}


@once
def trained():
    columns = [
        "id % 50 * 400 item",
        "concat('w', id % 3) word",
        "float(id % 50 < 25) y",
        "float(1 + id % 7) w",
    ]
    df = session("local[6]").range(0, ROWS, 1, 3).selectExpr(*columns)
    table, folder = sparktf.make_spark_converter(df), _scratch.name

    def train(frame):
        found = {"cluster": json.loads(os.environ["TF_CONFIG"]), "role": sparktf.context().role}
        try:
            found["checks"] = checks(__import__(FLAVOUR), table, frame, folder)
        except Exception:
            found["checks"] = traceback.format_exc()
        found["decoded on the chief"] = len(table._source._footers)
        return found

    return sparktf.ParameterServerRunner(num_workers=2, num_ps=2, stall_timeout=30).run(
        train, frame=df
    ), df.toPandas()


def result():
    found = trained()[0]["checks"]
    if isinstance(found, str):
        pytest.fail(found[-4000:], pytrace=False)
    return found


@pytest.mark.slow
def test_roles_and_that_the_chief_reads_no_file():
    found = trained()[0]
    assert {role: len(hosts) for role, hosts in found["cluster"]["cluster"].items()} == {
        "chief": 1,
        "worker": 2,
        "ps": 2,
    }
    assert (found["role"], found["decoded on the chief"]) == ("chief", 0)


@on_both
@pytest.mark.slow
def test_each_row_counts_once_and_no_step_is_lost():
    found, weights = result(), trained()[1].w
    assert found["history"]["total"] == found["history"]["val_total"] == [weights.sum()] * 2
    assert (found["steps"], found["more steps"]) == (2 * 131, 2 * 131 + 14)
    assert found["coordinated"] == [-3, 18]
    assert found["taken"] == weights[:30].sum()
    assert found["history"]["val_accuracy"][-1] > 0.99
    assert "calls Python code of the chief" in found["generator"]


@on_both
@pytest.mark.slow
def test_the_last_logs_count_every_batch_whichever_worker_answers_last():
    assert result()["late"] == [6] * 6


@on_both
@pytest.mark.slow
def test_a_frozen_worker_does_not_hold_up_the_other():
    assert result()["frozen"] == ([psutil.STATUS_STOPPED], [trained()[1].w.sum()])


@on_both
@pytest.mark.slow
def test_a_step_fetches_rows_and_never_a_whole_table():
    assert result()["whole reads"] == [[], []]


@given(st.lists(st.integers(0, 500), min_size=1, max_size=6), st.integers(1, 40))
def test_the_quickest_worker_always_takes_the_next_part(steps, unread):
    assert not _worker_data.would_finish_last(steps, steps.index(max(steps)), unread)


def test_a_slow_worker_leaves_the_last_parts_to_the_others():
    # In the time of one of its parts, the others do 20: the two they hold, and 18 more.
    takes = [
        not _worker_data.would_finish_last([100, 100, 10], 2, unread) for unread in (1, 17, 18)
    ]
    assert takes == [False, False, True]


@on_both
@pytest.mark.slow
def test_a_partitioned_model_returns_plain_and_evaluates_alike():
    found, rows, k = result(), trained()[1], __import__(FLAVOUR)
    assert sorted(device.split("/device")[0][-1] for device in found["devices"]) == ["0", "1"]
    x = {"item": tf.constant(rows.item.to_numpy()), "word": tf.constant(list(rows.word))}
    for model in (
        found["model"],
        k.models.load_model(f"{_scratch.name}/{FLAVOUR}.keras", compile=False),
    ):
        assert [w.shape for w in model.get_layer("items").get_weights()] == [(IDS, 8)]
        p = model(x).numpy()[:, 0].astype("float64")
        loss = -np.mean(rows.w * np.log(np.where(rows.y == 1, p, 1 - p)))
        for name in ("evaluate", "arrays"):
            assert found[name]["loss"] == pytest.approx(loss, abs=1e-4)
            assert found[name]["total"] == rows.w.sum()


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 12), st.integers(1, 9))
def test_parts_hold_every_row_once_in_whole_batches(sizes, batch, parts):
    pieces = [Piece(at, 2, 2 + size) for at, size in enumerate(sizes)]
    runs = plan_batches([sum(sizes)], 0, batch)
    cuts = [_worker_data.cut(pieces, runs, part, parts) for part in range(parts)]

    def rows(some):
        return [(piece.row_group, row) for piece in some for row in range(piece.start, piece.stop)]

    def batches(some):
        return [run.size for run in some for _ in range(run.steps)]

    assert [row for own, _ in cuts for row in rows(own)] == rows(pieces)
    assert [size for _, own in cuts for size in batches(own)] == batches(runs)
    assert all(len(rows(own)) == sum(batches(steps)) for own, steps in cuts)


def test_a_recipe_from_a_stranger_is_not_unpickled():
    signed = _worker_data.DatasetRegistry(b"other key", {})._sign("anything")
    with pytest.raises(PermissionError):
        _worker_data.DatasetRegistry(b"key", {})._open(signed)
