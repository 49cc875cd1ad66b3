"""The task's pure parts."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparktf
from sparktf._context import ANY_RANK, DRIVER
from sparktf.runner._protocol._messages import Status
from sparktf.runner._task import _environment
from sparktf.runner._task._environment import assign_gpus, host_cores, thread_count
from sparktf.runner._task._output import Lines
from sparktf.runner._task._stalls import find_stall, spins


def test_addresses_map_through_visible_devices():
    assert assign_gpus(["3", "5"], 1, None) == ["3"]
    assert assign_gpus(["1", "0"], 2, "GPU-a, MIG-b") == ["MIG-b", "GPU-a"]
    assert assign_gpus(["MIG-b"], 1, "GPU-a,MIG-b") == ["MIG-b"]
    with pytest.raises(sparktf.ClusterError, match="GPU 2, but CUDA_VISIBLE_DEVICES is '4,5'"):
        assign_gpus(["2"], 1, "4,5")


def blamed(*statuses):
    stall = find_stall([Status(**{"phase": "training", **status}) for status in statuses], 10)
    return stall and stall.rank


def test_a_stall_is_judged_from_who_waits_for_whom():
    def waits(rank, idle=99):
        return {"waits_for": rank, "idle": idle}

    assert blamed(waits(1), {"idle": 0}) is None
    assert blamed(waits(1), {"idle": 20}) == blamed(waits(1), {"silent": 20}) == 1
    assert blamed(waits(1, idle=5), {"idle": 20}) is None  # it has hardly kept anybody waiting
    assert blamed(waits(1), waits(2), {"idle": 20}, {"idle": 25}) == 2
    assert blamed(waits(ANY_RANK), {"idle": 0}, {"idle": 20}) == 2
    assert blamed(waits(1), {"idle": 20, "phase": "loading"}) is None
    assert blamed(waits(1), {"idle": 40, "phase": "loading"}) == 1
    assert blamed({"idle": 20}, {"phase": "done", "idle": 99}) is None  # a slow last write


def test_a_run_in_which_nothing_moves_ends():
    assert blamed({"idle": 20}) is blamed({"idle": 40}, {"idle": 0}) is None
    assert blamed({"idle": 40}) == blamed({"idle": 40}, {"idle": 40}) == 0
    assert blamed({"idle": 40, "waits_for": 1}, {"idle": 40, "waits_for": 0}) == 0
    assert blamed({"idle": 99, "waits_for": DRIVER}) is None
    assert blamed({"role": "chief", "idle": 99}, {"role": "ps", "idle": 0}) is None
    assert blamed({"role": "chief", "idle": 99}, {"role": "ps", "idle": 99}) == 0


@given(st.lists(st.integers(0, 40), max_size=6))
def test_output_is_the_same_however_it_is_cut(cuts):
    data = "é one\n\r1/2\b\b\b\r\x1b[1m2/2\x1b[0m\r\nlast".encode()
    edges, lines = [0, *sorted(cuts), len(data)], Lines()
    parts = [data[a:b] for a, b in itertools.pairwise(edges) if data[a:b]]
    assert [line for part in [*parts, b""] for line in lines.feed(part)] == ["é one", "2/2", "last"]


def test_threads_keep_to_the_task_and_the_container(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    for file, text, cores in [
        ("cpu/cpu.cfs_quota_us", "-1\n", 64),
        ("cpu.max", "max 100000\n", 64),
        ("cpu/cpu.cfs_quota_us", "250000\n", 3),
        ("cpu.max", "200000 100000\n", 2),
    ]:
        (tmp_path / file).write_text(text)
        assert host_cores(tmp_path) == cores
    assert [thread_count(64, 2, cpus) for cpus in (4, 40, None)] == [4, 32, 32]
    assert thread_count(2, 3, 4) == 1


def test_a_busy_core_is_no_progress_while_a_rank_waits_on_a_gpu():
    waits = Status(phase="training", waits_for=ANY_RANK)
    assert spins(waits, on_gpu=True) and not spins(waits, on_gpu=False)
    assert not spins(Status(phase="training"), True) and not spins(Status(waits_for=ANY_RANK), True)


def test_cards_are_told_apart_by_their_uuids(tmp_path, monkeypatch):
    def first_card(uuid):
        (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '0, {uuid}'\n")
        tool.chmod(0o755)
        return _environment.card_ids("host", ["0"])

    monkeypatch.setenv("PATH", str(tmp_path))
    assert first_card("GPU-a") == _environment.card_ids("host", ["GPU-a"]) != first_card("GPU-b")
