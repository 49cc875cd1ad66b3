"""Barrier task: one rank's child process, from its preparation to how it ended."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparktf._context import EpochProgress, Phase, Role
from sparktf._platform import addresses, storage
from sparktf.errors import ClusterError
from sparktf.io._reading._spill import SpillSource
from sparktf.runner._protocol._coordinator import Address, Coordinator
from sparktf.runner._protocol._job import (
    ChildSetup,
    Job,
    Place,
    add_to_accumulators,
    capture_spark_state,
)
from sparktf.runner._protocol._messages import (
    Accumulated,
    Evaluated,
    Failure,
    FailureKind,
    Heartbeat,
    Order,
    Outcome,
    OutputOf,
    Printed,
    Report,
    Status,
    first_cause,
)
from sparktf.runner._task import _environment, _rows
from sparktf.runner._task._output import Forwarder
from sparktf.runner._task._process import Child, cause_of_death
from sparktf.runner._task._stalls import BUSY_SHARE, StatusClient, Statuses, spins

_NO_ROOM = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Introduction:
    """What the other ranks must know of one."""

    host: str
    place: Place
    cards: Sequence[str]  # as `card_ids` names them
    rows: _rows.Summary
    status_port: int  # of rank 0 alone


class Supervisor(contextlib.ExitStack):
    """Use as a context manager, and call `prepare`, `start` and `watch` in that order."""

    def __init__(self, job: Job, rank: int, host: str) -> None:
        super().__init__()
        self._job, self._rank, self.outcome = job, rank, Outcome(rank, host)
        self._status = Status(job.topology.role_of(rank))
        self._output = Forwarder(job, OutputOf(rank, host))
        self.callback(self._leave)
        self._heard = self._moved = self._sampled = time.monotonic()
        self._cpu = 0.0
        self._position: Any = None

    def _leave(self) -> None:
        self._output.close()
        self.outcome.log_tail, self.outcome.heard = list(self._output.tail), self._output.heard

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """An error of the system inside it becomes this rank's failure."""
        try:
            yield
        except (OSError, ClusterError) as error:
            problem = f"cannot start: {error}"
            if getattr(error, "errno", None) in _NO_ROOM:
                problem += (
                    "\nFree some disk space there, or point spark.local.dir at a larger disk."
                )
            self._fail(Failure(FailureKind.SETUP, self._rank, problem))

    def prepare(
        self, gpus: Sequence[str], frames: Mapping[str, SpillSource], spill: int
    ) -> Introduction:
        """It is given the task's GPUs and rows."""
        job, rank, topology = self._job, self._rank, self._job.topology
        self._gpus, self._descriptors = gpus, [spill]
        self._frames = _rows.of_rank(frames, topology.shares_of(rank) or range(1))
        is_alone = job.is_on_one_host or len(topology.roles) == 1
        default = addresses.LOOPBACK if is_alone else self.outcome.host
        host = addresses.announced(default, {**os.environ, **job.options.env})
        self._child = self.enter_context(Child(storage.local_folder()))
        assert job.payload and job.modules
        (self._child.scratch / "payload").write_bytes(job.payload.get())
        (self._child.scratch / "modules.zip").write_bytes(job.modules.get())
        # Bound but not listening: the system gives this port to nobody else, yet TensorFlow
        # can bind it too.
        reserved = self.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("", 0))
        port = 0
        if len(topology.peers_of(rank)) > 1:
            listening = self.enter_context(addresses.listen(host))
            port, self._descriptors = listening.getsockname()[1], [spill, listening.fileno()]
        status_port = 0
        if rank == 0:
            roles = [topology.roles[task] for task in topology.tasks]
            statuses = Statuses(roles, job.options.stall_timeout)
            coordinator = Coordinator(host, job.key, {Report: statuses.serve})
            self.callback(coordinator.close, linger=3.0)
            status_port = coordinator.address.port
        return Introduction(
            self.outcome.host,
            Place(host, port, reserved.getsockname()[1]),
            _environment.card_ids(
                self.outcome.host, gpus[rank - topology.ranks_of(topology.tasks[rank])[0] :][:1]
            ),
            _rows.summary(self._frames.values()),
            status_port,
        )

    def start(self, everyone: Sequence[Introduction]) -> None:
        job, rank, scratch = self._job, self._rank, self._child.scratch
        places = [theirs.place for theirs in everyone]
        _rows.agree(self._frames.values(), job.topology, rank, [one.rows for one in everyone])
        if not self._join(Address(places[0].host, everyone[0].status_port, job.key)):
            return
        neighbours = sum(theirs.host == self.outcome.host for theirs in everyone)
        threads = _environment.thread_count(_environment.host_cores(), neighbours, job.task_cpus)
        cards = [card for theirs in everyone for card in theirs.cards]
        shares_card = any(cards.count(card) > 1 for card in everyone[rank].cards)
        tf_config = job.topology.tf_config(rank, [place.tf_address for place in places])
        env = _environment.for_child(job, os.environ, tf_config, self._gpus, threads, shares_card)
        env.setdefault("SPARKTF_LOCAL_DIR", str(scratch))
        key = job.key.derived("child")
        setup = ChildSetup(
            replace(job, payload=None, modules=None, broadcasts=(), accumulators=(), key=key),
            rank,
            self._frames,
            capture_spark_state(job.broadcasts),
            places,
            self._descriptors[1] if places[rank].port else None,
            uses_nccl=job.topology.uses_nccl and len(set(cards)) == len(cards),
        )
        (scratch / "setup").write_bytes(pickle.dumps(setup))
        self._child.start(env, job.driver_path, self._descriptors)
        self._heard = self._moved = self._sampled = time.monotonic()

    def _join(self, address: Address) -> bool:
        job, rank = self._job, self._rank
        try:
            self._status_client = StatusClient(address, rank, job.options.stall_timeout)
        except OSError as error:
            problem = (
                f"cannot reach rank 0 at {address}: {error}\n"
                "Executors must be able to connect to each other on any port. Check the firewall. "
                f"If that is the wrong address, set {addresses.VARIABLE} (docs/clusters.md)."
            )
            self.outcome.failure = Failure(FailureKind.SETUP, rank, problem)
            return False
        self.callback(self._status_client.close)
        return True

    def watch(self) -> None:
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
                self._fail(Failure(FailureKind.KILLED, self._rank, cause_of_death(code)))
            timeout = self._job.options.startup_timeout
            if self._status.phase == Phase.STARTING and now - began > timeout:
                problem = (
                    f"could not start TensorFlow and meet the other ranks in {timeout:g} s.\n"
                    "Check that executors can reach each other, or raise startup_timeout."
                )
                self._fail(Failure(FailureKind.SETUP, self._rank, problem))
            silent = 0.0 if settled else now - self._heard
            if self._status.role == Role.EVALUATOR and silent > self._job.options.stall_timeout:
                self._fail(
                    Failure(FailureKind.STALL, self._rank, "is frozen.", self._status.frames)
                )
            status = replace(self._status, silent=silent, idle=now - self._moved)
            reply = self._status_client.report(status, self.outcome.failure)
            if reply.is_trained and not told:
                child.send(Order.TRAINED)
                told = True
            if reply.must_stop:
                break
        cause = reply.cause
        if self._status.phase != Phase.STARTING or child.exit_code is not None:
            child.stop(self._output.feed, 10.0 if self._status.phase == Phase.DONE else 0.0)
        if cause is not None:
            # Only rank 0 has heard every rank, so what another concludes alone comes last.
            own = self.outcome.failure
            own = replace(own, time=float("inf")) if own and own.kind != FailureKind.PEER else None
            self.outcome.failure = first_cause([cause, own])
        elif self._rank == 0 and self._job.work is None:
            self.outcome.result = (child.scratch / "result").read_bytes()

    def _sample(self, now: float) -> None:
        if now - self._sampled < 1.0 or self._status.phase == Phase.FAILED:
            return
        cpu = self._child.cpu_seconds()
        if cpu is None:
            self._moved = now
        elif cpu - self._cpu > BUSY_SHARE * (now - self._sampled):
            self._heard = now
            self._moved = self._moved if spins(self._status, bool(self._gpus)) else now
        self._cpu, self._sampled = cpu or 0.0, now

    def _fail(self, failure: Failure) -> None:
        kind = FailureKind.EVALUATOR if self._status.role == Role.EVALUATOR else failure.kind
        self._status = replace(self._status, phase=Phase.FAILED)
        hinted = replace(failure, kind=kind, message=_environment.with_memory_hint(failure))
        self.outcome.failure = self.outcome.failure or hinted.redacted(self._output.redact)
        if kind == FailureKind.EVALUATOR:
            self._output.post(self.outcome.failure)

    def _note(self, message: Heartbeat | Failure | EpochProgress | Evaluated | Accumulated) -> None:
        self._heard = time.monotonic()
        match message:
            case Failure():
                self._fail(replace(message, rank=self._rank) if message.rank is None else message)
            case EpochProgress():
                self._output.post(message)
                if message.epoch_ended and self._job.in_notebook and self._job.work is None:
                    self.outcome.losses.append((int(message.epoch), message.losses))
            case Evaluated():
                self.outcome.evaluations.append(message.result)
                self._output.post(Printed([message.summary]))
            case Accumulated():
                add_to_accumulators(self._job.accumulators, message.added)
            case Heartbeat() if not self._status.has_ended:
                if message.position != self._position:
                    self._position, self._moved = message.position, self._heard
                self.outcome.times, frames = message.times, self._redacted(message.frames)
                self._status = replace(
                    self._status, phase=message.phase, waits_for=message.waits_for, frames=frames
                )

    def _redacted(self, frames: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        return [(*frame[:3], self._output.redact(frame[3])) for frame in frames]
