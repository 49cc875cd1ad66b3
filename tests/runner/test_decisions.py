"""The runner's pure parts, and its channel."""

import itertools
import os
import queue
import socket
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparktf
from sparktf.runner import _gpus, _verdict
from sparktf.runner._channel import Channel, Server
from sparktf.runner._job import Failure, Outcome
from sparktf.runner._output import Lines
from sparktf.runner._verdict import Status, find_stall


@given(st.integers(1, 200), st.integers(1, 16))
def test_slots_spread_evenly_over_the_fewest_tasks(slots, amount):
    tasks = _gpus.spread_slots(slots, amount)
    assert sum(tasks) == slots and max(tasks) <= amount and max(tasks) - min(tasks) <= 1
    assert (len(tasks) - 1) * amount < slots
    assert _gpus.spread_slots(slots, 0.25) == [1] * slots


def test_addresses_map_through_visible_devices():
    assert _gpus.assign_gpus(["3", "5"], 1, None) == ["3"]
    assert _gpus.assign_gpus(["1", "0"], 2, "GPU-a, MIG-b") == ["MIG-b", "GPU-a"]
    assert _gpus.assign_gpus(["MIG-b"], 1, "GPU-a,MIG-b") == ["MIG-b"]
    with pytest.raises(sparktf.ClusterError, match="GPU 2, but CUDA_VISIBLE_DEVICES is '4,5'"):
        _gpus.assign_gpus(["2"], 1, "4,5")


def test_discovery_and_local_mode_ask_nvidia_smi(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1; echo 2\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    found = subprocess.check_output([sparktf.gpu_discovery_script()], text=True)
    assert found.strip() == '{"name": "gpu", "addresses": ["0", "1", "2"]}'
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,1")
    runner = sparktf.MirroredStrategyRunner(num_slots=2, local_mode=True, use_custom_strategy=True)
    assert runner.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"]) == "2,0"
    with pytest.raises(ValueError, match="nvidia-smi report 3"):
        sparktf.MirroredStrategyRunner(num_slots=4, local_mode=True).run(print)


def test_only_idle_waiting_is_a_stall():
    waits = Status(phase="training", waiting=True, idle=99)
    assert find_stall([waits, Status(phase="training", idle=0)], 10) is None
    assert find_stall([waits, Status(phase="loading", idle=20)], 10) is None
    assert find_stall([Status(phase="training", idle=99)] * 2, 10) is None
    assert find_stall([waits, Status(phase="training", idle=20)], 10).rank == 1
    assert find_stall([waits, Status(phase="training", silent=20)], 10).rank == 1
    assert "returned from train_fn" in find_stall([waits, Status(phase="done")], 10).message


@given(
    st.permutations(
        [
            Failure("peer", 0, "", time=0),
            Failure("lost", 1, "", time=1),
            Failure("user", 2, "", time=2),
            Failure("user", 3, "", time=3),
            None,
        ]
    )
)
def test_the_cause_comes_before_what_it_sets_off(failures):
    assert _verdict.first_cause(failures).rank == 2


@given(
    st.sampled_from(_verdict.PRECEDENCE), st.integers(0, 60), st.integers(0, 60), st.integers(0, 60)
)
def test_no_error_is_longer_than_25_lines(kind, frames, lines, tail):
    failure = Failure(kind, 1, "failed:" + "\nline" * lines, [("f.py", 1, "fn", "code")] * frames)
    error = _verdict.to_error(failure, [Outcome(1, "host", log_tail=["said"] * tail)], 0)
    assert str(error).startswith("Rank 1 on host failed") and len(str(error).splitlines()) <= 25


@given(st.lists(st.integers(0, 40), max_size=6))
def test_output_is_the_same_however_it_is_cut(cuts):
    data = "é one\n\r1/2\b\b\b\r\x1b[1m2/2\x1b[0m\r\nlast".encode()
    edges, lines = [0, *sorted(cuts), len(data)], Lines()
    parts = [data[a:b] for a, b in itertools.pairwise(edges) if data[a:b]]
    assert [line for part in [*parts, b""] for line in lines.feed(part)] == ["é one", "2/2", "last"]


def test_the_channel_hears_only_those_who_know_the_secret():
    heard = queue.Queue()
    server = Server("127.0.0.1", b"secret", lambda channel: channel.listen(heard.put))
    address = ("127.0.0.1", server.port)
    with pytest.raises(ConnectionError):
        Channel.connect(address, b"wrong", 5)
    with socket.create_connection(address) as stranger:
        stranger.sendall(b"\xff" * 200)
    friend = Channel.connect(address, b"secret", 5)
    friend.send({"hello": 1})
    assert heard.get(timeout=5) == {"hello": 1} and heard.empty()
    friend.close()
    server.close()
