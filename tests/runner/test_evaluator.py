import re
import socket
import time
import urllib.request

import numpy as np
import pytest

import sparktf
from sparktf.runner._driver import _tensorboard
from tests.runner import resumable


@pytest.mark.slow
def test_checkpoints_are_evaluated_beside_training_and_shown(spark, tmp_path, monkeypatch, capfd):
    rows, address = resumable.table(tmp_path / "rows"), _tensorboard._address

    def note(process):
        (tmp_path / "url").write_text(address(process))
        return (tmp_path / "url").read_text()

    def wait_for(condition):
        while not condition():
            time.sleep(0.2)

    def on_step(worker, step):
        if step == 11:
            wait_for((tmp_path / "evaluating").exists)

    def train(held_out):
        found = resumable.train(rows, on_step)
        (tmp_path / "trained").touch()
        page = (tmp_path / "url").read_text() + "data/runs"
        wait_for(lambda: urllib.request.urlopen(page).read().count(b'"') == 4)
        return {**found, "runs": urllib.request.urlopen(page).read().decode()}

    def evaluator(checkpoint, held_out):
        import keras

        (tmp_path / "evaluating").touch()
        wait_for((tmp_path / "trained").exists)  # so training cannot be waiting for this
        model = checkpoint.restore(resumable.build(keras))
        total = float(model.predict(held_out.dataset(4, features="x"), verbose=0).sum())
        return {"step": checkpoint.step, "epoch": checkpoint.epoch, "total": total}

    monkeypatch.setattr(_tensorboard, "_address", note)
    runner = sparktf.MirroredStrategyRunner(
        num_slots=2, evaluator=evaluator, tensorboard=tmp_path / "logs"
    )
    found = runner.run(train, held_out=spark.range(9).selectExpr("array_repeat(id / 9, 4) x"))
    assert [(e["epoch"], e["step"]) for e in runner.evaluations] == [(1, 10), (4, 40)]
    w1, b1, w2, b2 = found["weights"]
    want = np.tanh(np.repeat(np.arange(9)[:, None] / 9, 4, 1) @ w1 + b1) @ w2 + b2
    assert runner.evaluations[-1]["total"] == pytest.approx(want.sum(), abs=1e-4)
    assert "train" in found["runs"] and "evaluator" in found["runs"]
    port = re.search(r"TensorBoard: http://127.0.0.1:(\d+)", capfd.readouterr().out)[1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(port)))
