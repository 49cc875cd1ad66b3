"""Promise 1: N workers compute what one plain process would."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import sparktf
from tests.sessions import session
from tests.training import cases

pytestmark = pytest.mark.timeout(900)
FLAVOURS = ("keras", "tf_keras")
NAMES = tuple(filter(None, os.environ.get("SPARKTF_CASES", "").split(","))) or tuple(cases.CASES)
READ_TABLES = tuple(name for name in NAMES if name.startswith(("converter", "custom_loop")))
FEW = ("metrics_and_validation", "masked_sequences", "synchronized_batch_norm", "custom_loop")
FEW += ("global_clipnorm_accumulation_and_ema",)
# Under parameter servers a loop of one's own needs a ClusterCoordinator, and a worker is a few
# steps ahead of the callback that stops it.
ON_SERVERS = tuple(n for n in NAMES if n not in ("custom_loop", "stopping_between_batches"))
_scratch = tempfile.TemporaryDirectory()


@functools.cache
def tables():
    rows = pd.DataFrame({"x": list(cases.X), "y": list(cases.Y), "word": cases.WORDS})
    rows.to_parquet(f"{_scratch.name}/rows")
    rows[:1].to_parquet(f"{_scratch.name}/tiny")
    return {
        name: sparktf.make_spark_converter(f"{_scratch.name}/{name}") for name in ("rows", "tiny")
    }


def load(root, rank):
    return pickle.loads(Path(root, f"{rank}.pickle").read_bytes())


@functools.cache
def plain(flavour, workers, names):
    root = tempfile.mkdtemp(dir=_scratch.name)
    request = pickle.dumps((cases.Environment(root, tables(), workers), [flavour], names))
    command = [sys.executable, "-m", "tests.training.cases"]
    subprocess.run(command, input=request, check=True, timeout=600, cwd=Path(__file__).parents[2])
    return load(root, None)


def reference(flavour, workers, name):
    """Only the cases that read a table depend on the number of workers."""
    shared = workers == 2 or name not in READ_TABLES
    return plain(flavour, 2, NAMES) if shared else plain(flavour, workers, READ_TABLES)


@functools.cache
def distributed(flavour, devices, names):
    """`devices` holds the number of replicas in each worker."""
    root, converters = tempfile.mkdtemp(dir=_scratch.name), tables()

    def train():
        rank = sparktf.context().rank
        logical = [tf.config.LogicalDeviceConfiguration()] * devices[rank]
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        assert strategy.num_replicas_in_sync == sum(devices)
        with strategy.scope():
            cases.run_all(cases.Environment(root, converters, len(devices), rank), [flavour], names)

    session()
    try:
        sparktf.MirroredStrategyRunner(
            num_slots=len(devices), use_custom_strategy=True, stall_timeout=10
        ).run(train)
    except sparktf.TrainingError as error:
        return error, root
    return [load(root, rank) for rank in range(len(devices))], root


@functools.cache
def on_servers():
    """A single worker leaves nothing to chance."""
    root, converters = tempfile.mkdtemp(dir=_scratch.name), tables()
    session()
    sparktf.ParameterServerRunner(num_workers=1, num_ps=2, stall_timeout=30).run(
        lambda: cases.run_all(cases.Environment(root, converters, 1, 0), FLAVOURS, ON_SERVERS)
    )
    return load(root, 0)


def assert_same(found, want, tolerance, where=""):
    if isinstance(want, dict):
        assert sorted(found) == sorted(want), where
        for key in want:
            if key != "only among workers" or not tolerance:
                assert_same(found[key], want[key], tolerance, f"{where}/{key}")
    elif isinstance(want, list):
        assert len(found) == len(want), where
        for at, (one, other) in enumerate(zip(found, want, strict=True)):
            assert_same(one, other, tolerance, f"{where}/{at}")
    elif isinstance(want, str):
        assert found == want, where
    else:
        np.testing.assert_allclose(found, want, rtol=0, atol=tolerance, err_msg=where)


def check(flavour, devices, names, name):
    ranks, _ = distributed(flavour, devices, names)
    assert isinstance(ranks, list), str(ranks)
    want = reference(flavour, len(devices), name)[flavour, name]
    compare([rank[flavour, name] for rank in ranks], want)


def compare(ranks, want):
    """A case that raised has left its traceback in place of a result."""
    for result in (want, *ranks):
        if isinstance(result, str):
            pytest.fail(result[-3000:], pytrace=False)
    assert_same(ranks[0], want, 1e-4)
    for rank in ranks[1:]:
        assert_same(rank, ranks[0], 0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_two_workers(flavour, name):
    check(flavour, (1, 1), NAMES, name)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_one_good_export_from_all_ranks(flavour):
    ranks, root = distributed(flavour, (1, 1), NAMES)
    folder = Path(root, f"files-{flavour}")
    assert sorted(os.listdir(folder)) == [
        "best.weights.h5",
        "board",
        "exported",
        "log.csv",
        "model.keras",
    ]
    loaded = tf.saved_model.load(folder / "exported")
    served = loaded.serve(cases.X)
    assert_same(served, ranks[0][flavour, "callbacks_and_files"]["predicted"], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_three_workers(flavour, name):
    check(flavour, (1, 1, 1), NAMES, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FEW)
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_several_replicas_in_a_worker_unevenly(flavour, name):
    check(flavour, (2, 1), FEW, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_SERVERS)
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_one_worker_under_parameter_servers(flavour, name):
    compare([on_servers()[flavour, name]], reference(flavour, 1, name)[flavour, name])
