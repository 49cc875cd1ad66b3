"""The examples and the README's code, each as a program of its own."""

import os
import re

import numpy as np
import pandas as pd
import pytest

from tests.programs import ROOT, run

pytestmark = pytest.mark.timeout(600)


def figure(printed, label):
    return float(re.search(f"{label}[^:]*: ([\\d.e+-]+)", printed)[1])


@pytest.mark.slow
def test_mnist(data):
    printed = run(ROOT / "examples/mnist.py", data / "mnist")
    assert figure(printed, "Test accuracy") >= 0.97
    assert figure(printed, "Largest difference") <= 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("way", [[], ["servers"], ["pipeline"]], ids=str)
def test_wine_quality(data, way):
    printed = run(ROOT / "examples/wine_quality.py", data / "wine-quality", *way)
    assert figure(printed, "Validation error") < 0.9 * figure(printed, "Error of always")
    if way == ["servers"]:
        assert "TensorBoard: http://127.0.0.1" in printed and "[rank 7 evaluator] step " in printed


@pytest.mark.slow
def test_recommender(data, tmp_path):
    printed = run(ROOT / "examples/recommender.py", data / "ml-latest-small", tmp_path / "top")
    assert figure(printed, "Share of test pairs") >= 0.30
    assert pd.read_parquet(tmp_path / "top").groupby("userId").size().tolist() == [100] * 610


@pytest.mark.slow
def test_retrieval(data, tmp_path):
    printed = run(ROOT / "examples/retrieval.py", data / "ml-latest-small", tmp_path)
    assert min(figure(printed, f"{night} night: recall") for night in ("first", "second")) >= 0.2
    assert "grew: movieId_table/embeddings" in printed
    assert pd.read_parquet(tmp_path / "lists").groupby("userId").size().tolist() == [100] * 610


@pytest.mark.slow
def test_ranking(data):
    printed = run(ROOT / "examples/ranking.py", data / "ml-latest-small")
    assert figure(printed, "Rows with a null") > 610
    assert figure(printed, "AUC of the model") > figure(printed, "AUC of the user") + 0.05


def as_a_newcomers(folder):
    env = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    return {**env, "TMPDIR": str(folder)}


@pytest.mark.slow
def test_a_second_run_logs_alike_and_the_users_warnings_arrive(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    code += """
import logging, warnings
warnings.warn("on the driver", FutureWarning)
runner = sparktf.MirroredStrategyRunner(num_slots=1)
runner.run(lambda: warnings.warn("on a worker", FutureWarning))
print("root handlers:", logging.getLogger().handlers)
"""
    (tmp_path / "twice.py").write_text(code)
    printed = run("twice.py", cwd=tmp_path, env=as_a_newcomers(tmp_path))
    assert printed.count("sparktf: training on CPUs") == 2 and "root handlers: []" in printed
    assert "FutureWarning: on the driver" in printed and "FutureWarning: on a worker" in printed


def test_the_readmes_code(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "readme.py").write_text(code)
    printed = run("readme.py", cwd=tmp_path, env=as_a_newcomers(tmp_path))
    assert not re.search(r"oneDNN|cuInit|absl|Warning|INFO:", printed), printed
    assert "[Stage" not in printed[printed.index("Epoch 1/3") : printed.rindex("[rank 0]")]
    scored = pd.read_parquet(tmp_path / "scored")
    assert (scored.prediction.round() == scored.label).mean() > 0.9
    assert not list(tmp_path.glob("sparktf-*"))


@pytest.mark.slow
def test_images(data, tmp_path):
    import tensorflow as tf

    from examples.mnist import read_idx

    pixels, digits = read_idx(data / "mnist", "t10k")
    for at in np.flatnonzero(digits < 4)[:400]:
        image = (pixels[at] * 255).astype("uint8").reshape(28, 28, 1)
        tf.io.write_file(f"{tmp_path}/{digits[at]}/{at}.jpg", tf.io.encode_jpeg(image))
    assert figure(run(ROOT / "examples/images.py", tmp_path), "Accuracy on held-out") >= 0.85


@pytest.mark.slow
def test_text(data):
    assert figure(run(ROOT / "examples/text.py", data / "ml-latest-small"), "AUC on held") >= 0.8


@pytest.mark.slow
def test_next_item(data):
    printed = run(ROOT / "examples/next_item.py", data / "ml-latest-small")
    popularity, als, ours = (figure(printed, f"10 of {n}") for n in ("popularity", "ALS", "GRU"))
    assert popularity < als and ours >= 1.2 * als


@pytest.mark.slow
def test_forecast(data):
    printed = run(ROOT / "examples/forecast.py", data / "ml-latest-small")
    assert figure(printed, "of the model") < 0.9 * figure(printed, "of the last value")
