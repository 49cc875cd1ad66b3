"""Barrier task: set up one child, watch it, and report how it ended."""

from __future__ import annotations

import base64
import contextlib
import copy
import hmac
import json
import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from sparktf._context import Phase, Role
from sparktf._platform import addresses, storage
from sparktf.errors import ClusterError
from sparktf.runner._protocol import (
    ChildSetup,
    Failure,
    FailureKind,
    Job,
    MeetingFailed,
    Message,
    Outcome,
    add_to_accumulators,
    capture_spark_state,
    first_cause,
)
from sparktf.runner._task import _environment, _gpus, _rows
from sparktf.runner._task._output import Forwarder
from sparktf.runner._task._process import Child, cause_of_death
from sparktf.runner._task._stalls import Status, spins
from sparktf.runner._task._status_link import StatusClient, StatusServer

_BUSY_SHARE = 0.04  # of a core; TensorFlow's idle threads use less


@dataclass(frozen=True)
class TaskPlace:
    """A task's place in the stage, or the driver's in local mode."""

    rank: int
    host: str
    gpus: Sequence[str]
    gather: Callable[[str], list[str]]


def run_task(job: Job, place: TaskPlace, batches: Iterable[pa.RecordBatch]) -> Outcome:
    outcome = Outcome(place.rank, place.host)
    role = job.topology.roles[place.rank]
    hello = {"rank": place.rank, "host": place.host, "role": role, "tasks": len(job.topology.roles)}
    output = Forwarder(job, hello)
    with contextlib.ExitStack() as held:
        held.callback(output.close)
        try:
            outcome.failure = _Task(job, place, output, outcome, held).run(batches)
        except MeetingFailed as error:
            outcome.failure = error.failure
        except (OSError, ClusterError) as error:
            outcome.failure = _cannot_start(place.rank, error)
        output.post({"left": True})
    for _ in batches:  # Spark reuses a Python worker only once its input is used up
        pass
    outcome.log_tail, outcome.heard = list(output.tail), output.heard
    return outcome


def _cannot_start(rank: int, error: Exception) -> Failure:
    remedy = ""
    if isinstance(error, OSError):
        remedy = "\nFree some disk space there, or point spark.local.dir at a larger disk."
        remedy = remedy if error.errno in (27, 28, 122) else ""
    return Failure(FailureKind.SETUP, rank, f"cannot start: {error}{remedy}")


class _Task:
    def __init__(
        self,
        job: Job,
        place: TaskPlace,
        output: Forwarder,
        outcome: Outcome,
        held: contextlib.ExitStack,
    ) -> None:
        self._job, self._place, self._output, self._outcome = job, place, output, outcome
        self._held = held
        self._frames = copy.deepcopy(dict(job.frames))
        self._status = Status(job.topology.roles[place.rank])
        self._failure: Failure | None = None
        self._heard = self._moved = self._sampled = time.monotonic()
        self._cpu = 0.0
        self._position: Any = None

    def run(self, batches: Iterable[pa.RecordBatch]) -> Failure | None:
        job, place = self._job, self._place
        mine: dict[str, Any] = {"host": place.host}
        try:
            mine.update(self._prepare(batches))
        except (OSError, ClusterError) as error:  # the others wait at the barrier, so go there
            self._failure = _cannot_start(place.rank, error)
        # A barrier call can take a second, so this first of two carries all that the others need.
        everyone = [json.loads(text) for text in place.gather(json.dumps(mine))]
        if not all("port" in theirs for theirs in everyone):
            return self._failure
        shares = [theirs["rows"] for theirs in everyone]
        _rows.agree(list(self._frames.values()), job.topology, place.rank, shares)
        status_client = self._join(everyone[0]["address"], everyone[0]["status_server"])
        if status_client is not None:
            try:
                self._start(everyone)  # it starts during the second barrier
            except (OSError, ClusterError) as error:
                self._fail(_cannot_start(place.rank, error))
        is_ready = status_client is not None and self._failure is None
        if any(place.gather("" if is_ready else "failed")) or status_client is None:
            return self._failure
        return self._watch(status_client)

    def _join(self, host: str, port: int) -> StatusClient | None:
        job, rank = self._job, self._place.rank
        try:
            status_client = StatusClient((host, port), job.secret, rank, job.options.stall_timeout)
        except OSError as error:
            problem = (
                f"cannot reach rank 0 at {host}:{port}: {error}\n"
                "Executors must be able to connect to each other on any port. Check the firewall. "
                f"If that is the wrong address, set {addresses.VARIABLE} (docs/clusters.md)."
            )
            self._failure = Failure(FailureKind.SETUP, rank, problem)
            return None
        self._held.callback(status_client.close)
        return status_client

    def _prepare(self, batches: Iterable[pa.RecordBatch]) -> Message:
        job, place, folder = self._job, self._place, storage.local_folder()
        address = addresses.announced(place.host, {**os.environ, **job.options.env})
        count = job.topology.gpus[place.rank]
        self._gpus = _gpus.assign_gpus(place.gpus, count, os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._spill = self._held.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))  # noqa: SIM115
        _rows.receive(batches, list(self._frames.values()), self._spill)
        self._child = self._held.enter_context(Child(folder))
        assert job.payload and job.modules
        (self._child.scratch / "payload").write_bytes(job.payload.get())
        (self._child.scratch / "modules.zip").write_bytes(job.modules.get())
        # Bound but not listening: the system gives this port to nobody else, yet TensorFlow
        # can bind it too.
        self._port = self._held.enter_context(socket.socket())
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("", 0))
        mine = {
            "address": address,
            "port": self._port.getsockname()[1],
            "gpus": self._gpus,
            "rows": _rows.summary(self._frames.values(), job.topology.shares_of(place.rank)),
        }
        if place.rank == 0:
            status_server = StatusServer(
                address, job.secret, job.topology.roles, job.options.stall_timeout
            )
            self._held.callback(status_server.close)
            mine["status_server"] = status_server.port
        return mine

    def _start(self, everyone: Sequence[Message]) -> None:
        job, place, scratch = self._job, self._place, self._child.scratch
        peers = [f"{theirs['address']}:{theirs['port']}" for theirs in everyone]
        neighbours = sum(theirs["host"] == place.host for theirs in everyone)
        threads = _environment.thread_count(_environment.host_cores(), neighbours, job.task_cpus)
        cards = [(theirs["host"], gpu) for theirs in everyone for gpu in theirs["gpus"]]
        tf_config = job.topology.tf_config(place.rank, peers)
        env = _environment.for_child(job, os.environ, tf_config, self._gpus, threads)
        env.setdefault("SPARKTF_LOCAL_DIR", str(scratch))
        derived = hmac.digest(job.secret, b"child", "sha256")
        setup = ChildSetup(
            replace(
                job, payload=None, modules=None, broadcasts=(), accumulators=(), secret=derived
            ),
            place.rank,
            self._frames,
            capture_spark_state(job.broadcasts),
            peers,
            shares_gpu=job.topology.share_gpu or len(set(cards)) < len(cards),
        )
        (scratch / "setup").write_bytes(pickle.dumps(setup))
        if sys.platform != "linux":  # elsewhere two sockets cannot share the port
            self._port.close()
        self._child.start(env, job.driver_path, [self._spill.fileno()])
        self._heard = self._moved = self._sampled = time.monotonic()

    def _watch(self, status_client: StatusClient) -> Failure | None:
        child, began, told = self._child, time.monotonic(), False
        while True:
            settled = self._status.has_ended
            code = child.exit_code
            for message in child.poll(0.05 if settled else 0.25, self._output.feed):
                self._note(message)
            now = time.monotonic()
            self._heard = now if child.is_awaited else self._heard
            self._sample(now)
            if code is not None and not settled and not self._status.has_ended:
                self._fail(Failure(FailureKind.KILLED, self._place.rank, cause_of_death(code)))
            timeout = self._job.options.startup_timeout
            if self._status.phase == Phase.STARTING and now - began > timeout:
                problem = (
                    f"could not start TensorFlow and meet the other ranks in {timeout:g} s.\n"
                    "Check that executors can reach each other, or raise startup_timeout."
                )
                self._fail(Failure(FailureKind.SETUP, self._place.rank, problem))
            silent = 0.0 if settled else now - self._heard
            if self._status.role == Role.EVALUATOR and silent > self._job.options.stall_timeout:
                self._fail(
                    Failure(FailureKind.STALL, self._place.rank, "is frozen.", self._status.frames)
                )
            status = replace(self._status, silent=silent, idle=now - self._moved)
            reply = status_client.report(status, self._failure)
            if reply.get("trained") and not told:
                child.send("trained")
                told = True
            if reply.get("stop"):
                break
        cause = Failure(**reply["cause"]) if "cause" in reply else None
        if self._status.phase != Phase.STARTING or child.exit_code is not None:
            child.stop(self._output.feed, 10.0 if self._status.phase == Phase.DONE else 0.0)
        if cause is not None:
            # Only task 0 has heard every rank, so what another task concludes alone comes last.
            own = (
                self._failure if self._failure and self._failure.kind != FailureKind.PEER else None
            )
            return first_cause([cause, own and replace(own, time=float("inf"))])
        if self._place.rank == 0:
            self._outcome.result = (child.scratch / "result").read_bytes()
        return self._failure

    def _sample(self, now: float) -> None:
        if now - self._sampled < 1.0 or self._status.phase == Phase.FAILED:
            return
        cpu = self._child.cpu_seconds()
        if cpu is None:
            self._moved = now
        elif cpu - self._cpu > _BUSY_SHARE * (now - self._sampled):
            self._heard = now
            self._moved = self._moved if spins(self._status, bool(self._gpus)) else now
        self._cpu, self._sampled = cpu or 0.0, now

    def _fail(self, failure: Failure) -> None:
        kind = FailureKind.EVALUATOR if self._status.role == Role.EVALUATOR else failure.kind
        self._status = replace(self._status, phase=Phase.FAILED)
        hinted = replace(failure, kind=kind, message=_environment.with_memory_hint(failure))
        self._failure = self._failure or hinted.redacted(self._output.redact)
        self._output.post({"failed": kind, "message": self._failure.message})

    def _note(self, message: Message) -> None:
        self._heard = time.monotonic()
        if "failure" in message:
            self._fail(Failure(rank=self._place.rank, **message["failure"]))
        elif "progress" in message:
            self._output.post(message)
            if message["epoch_ended"] and self._job.in_notebook and self._job.trials is None:
                self._outcome.losses.append((message["epoch"], message["losses"]))
        elif "evaluation" in message:
            self._outcome.evaluations.append(base64.b64decode(message["evaluation"]))
            self._output.post({"evaluated": message["summary"]})
        elif "accumulators" in message:
            add_to_accumulators(self._job.accumulators, base64.b64decode(message["accumulators"]))
        elif not self._status.has_ended:
            if message["position"] != self._position:
                self._position, self._moved = message["position"], self._heard
            status, self._outcome.times = message["status"], message["times"]
            self._status = replace(
                self._status, **{**status, "frames": self._redacted(status["frames"])}
            )

    def _redacted(self, frames: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        return [(*frame[:3], self._output.redact(frame[3])) for frame in frames]
