"""Pickles of release 0.1.0 name modules that have moved, and must open all the same."""

import os
import pickle
import shutil
import sys

import keras
import numpy as np
import pytest

import sparktf
from tests.programs import ROOT, run
from tests.runner import resumable
from tests.sessions import session

SAMPLE = ROOT / "tests/formats/pickles-0.1.0"


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((SAMPLE / "objects.pickle").read_bytes())


def assert_reads_its_rows(converter, folder):
    """It holds the place and the time of its file, which a checkout does not keep."""
    shutil.copytree(SAMPLE / "rows", folder / "rows")
    os.utime(folder / "rows/part=7/a.parquet", ns=(0, 0))
    converter._source.url = str(folder / "rows")
    (batch,) = converter.dataset(2).as_numpy_iterator()
    found = {name: values.tolist() for name, values in batch.items()}
    assert found == {"x": [[1, 2], [3, 4]], "y": [5, 6], "part": [7, 7]}


def assert_is_the_sample(vocabulary):
    want = sparktf.Vocabulary.load(ROOT / "tests/formats/vocabulary-1")
    assert vocabulary.counts.tolist() == want.counts.tolist()
    assert vocabulary.layer().get_vocabulary() == want.layer().get_vocabulary()


def test_they_open_in_a_process_that_has_not_imported_sparktf():
    code = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))))"
    assert run("-c", code, SAMPLE / "objects.pickle", cwd=ROOT).startswith("9\n")


def test_names_and_plain_values(stored):
    assert all(getattr(sparktf, name) is value for name, value in stored["names"].items())
    assert stored["context"] == sparktf.WorkerContext(1, 2)
    assert stored["report"].ok and str(stored["report"]).split() == ["Java", "ok", "17"]
    failed, unsent, few = stored["errors"]
    assert (str(failed), failed.rank, failed.host) == ("failed", 1, "host")
    assert isinstance(unsent, TypeError) and isinstance(few, sparktf.ClusterError)


def test_a_converter_a_vocabulary_and_a_checkpoint(stored, tmp_path):
    assert_reads_its_rows(stored["converter"], tmp_path)
    assert_is_the_sample(stored["vocabulary"])
    saved = np.load(ROOT / "tests/formats/checkpoints-1/fit-0000-step-0000000012-batch.npz")
    model = stored["checkpoint"].restore(resumable.build(keras))
    np.testing.assert_array_equal(model.get_weights()[0], saved["weights/0"])


def test_runners_and_a_fitted_stage(stored):
    spark = session("local[1]")
    local, servers = stored["runners"]
    assert local.run(lambda: os.environ["WORD"]) == "stored" and servers.get_num_tasks() == 3
    assert stored["stage"].transform(spark.sql("select array(1d, 10d) features")).first()[1] == 33


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds functions of Python 3.11")
def test_a_saved_estimator_that_holds_our_objects(tmp_path):
    session("local[1]")
    estimator = sparktf.KerasEstimator.load(str(SAMPLE / "estimator"))
    given = estimator.getModelParams()
    assert estimator.getEpochs() == 3 and given["who"] is sparktf.context
    assert_reads_its_rows(given["rows"], tmp_path)
    assert_is_the_sample(given["ids"])
