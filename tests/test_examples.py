"""The examples and the README's code, each as a program of its own."""

import os
import re

import pandas as pd
import pytest

from tests.programs import ROOT, run

pytestmark = pytest.mark.timeout(600)


def figure(printed, label):
    return float(re.search(f"{label}[^:]*: (\\S+)", printed)[1])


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


def test_the_readmes_code(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "readme.py").write_text(code)
    run("readme.py", cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)})
    scored = pd.read_parquet(tmp_path / "scored")
    assert (scored.prediction.round() == scored.label).mean() > 0.9
    assert not list(tmp_path.glob("sparktf-*"))
