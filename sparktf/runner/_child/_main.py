"""Child process: its life from start to exit."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import linecache
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from pyspark import BarrierTaskContext, BarrierTaskInfo, TaskContext

from sparktf import _context
from sparktf._comm._communicator import Communicator
from sparktf._context import Phase, Role
from sparktf._platform import garbage, hadoop, shipping
from sparktf._timing import stopwatch
from sparktf.runner._child._tracebacks import describe, users_own
from sparktf.runner._protocol._job import ChildSetup, accumulator_values, restore_spark_state
from sparktf.runner._protocol._messages import Accumulated, Heartbeat, Order


class TaskConnection:
    """The child's end of its socket to the task."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lock = threading.Lock()
        self.communicator = Communicator()
        self.trained = threading.Event()
        self.released = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._report_regularly, daemon=True).start()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(len(data).to_bytes(8, "big") + data)

    def send_accumulated(self) -> None:
        self.send(Accumulated(accumulator_values()))

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while order := self._socket.recv(1):
                if Order(order) == Order.EXIT:
                    self.released.set()
                self.trained.set()
        os._exit(1)

    def _report_regularly(self) -> None:
        while True:
            self.report()
            time.sleep(0.5)

    def report(self) -> None:
        # Python 3.11 may collect garbage in the middle of fetching a frame. If the main thread runs
        # on meanwhile, freed memory is read: that ends this thread, or the whole process.
        with garbage.collection_paused():
            walk = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
            stack = [(f.f_code.co_filename, n or 0, f.f_code.co_name) for f, n in walk]
        activity, communicator = _context.activity, self.communicator
        awaited = communicator.waits_for
        waits_for = activity.waits_for if awaited is None else awaited
        own = users_own(reversed(stack))[-5:]
        frames = [(*frame, linecache.getline(*frame[:2]).strip()) for frame in own]
        moved = communicator.bytes_sent + communicator.bytes_received
        position = (activity.steps, moved, hash(tuple(stack)))
        self.send(Heartbeat(activity.phase, waits_for, frames, position, stopwatch.figures()))


class _Context(BarrierTaskContext):
    """It has one entry for each task, which is that of the task's first rank."""

    setup: ChildSetup

    def barrier(self) -> None:
        self.allGather()

    def allGather(self, message: str = "") -> list[str]:
        from sparktf._training.workers._workers import all_workers, from_each

        if not isinstance(message, str):
            raise TypeError(f"allGather takes a string, not {type(message).__name__}.")
        texts, tasks = from_each(all_workers(), message, "allGather"), self.setup.job.topology.tasks
        return [text for rank, text in enumerate(texts) if tasks.index(tasks[rank]) == rank]

    def getTaskInfos(self) -> list[BarrierTaskInfo]:
        job = self.setup.job
        if job.has_barrier:
            return super().getTaskInfos()
        firsts = job.topology.first_ranks()
        return [BarrierTaskInfo(self.setup.places[rank].tf_address) for rank in firsts]


def set_barrier_context(setup: ChildSetup) -> None:
    context = object.__new__(_Context)  # the class itself would give the task's own context
    vars(context).update(vars(TaskContext.get()), setup=setup)
    BarrierTaskContext._setTaskContext(context)
    TaskContext._setTaskContext(context)


def import_for_training() -> None:
    """What every run imports: TensorFlow, and the Keras that it chooses."""
    importlib.import_module("sparktf.runner._child._roles")


def _meet(setup: ChildSetup, listening: int, task: TaskConnection) -> None:
    places = [setup.places[rank] for rank in setup.job.topology.peers_of(setup.rank)]
    task.communicator = Communicator(setup.rank, len(places))
    addresses = [(place.host, place.port) for place in places]
    task.communicator.meet(socket.socket(fileno=listening), addresses, setup.job.key)


def main() -> None:
    scratch, task = Path(sys.argv[1]), TaskConnection(int(sys.argv[2]))
    del sys.argv[1:]
    try:
        setup: ChildSetup = pickle.loads((scratch / "setup").read_bytes())
        shipping.unpack_modules(scratch)
        hadoop.adopt(setup.job.hadoop)
        restore_spark_state(setup.spark)
        if setup.spark.context is not None:
            set_barrier_context(setup)
        topology = setup.job.topology
        if not setup.job.is_plain:
            _context.current = topology.context(setup.rank, setup.job.attempt)
        _context.placement = _context.Placement(
            topology.shares,
            topology.roles.count(Role.WORKER) if topology.has_servers else 0,
            setup.job.has_released_order,
        )
        _context.activity.report = task.send

        from sparktf.runner._child import _roles

        # What the imports made stays for good, so looking among it for garbage only takes time.
        gc.freeze()
        gc.enable()
        if setup.listening is not None:
            _meet(setup, setup.listening, task)
        _roles.run_role(setup, scratch, task)
        task.send_accumulated()
        _context.activity.phase = Phase.DONE
        task.report()
    except BaseException as error:
        task.send(describe(error, task.communicator.failure))
    # A peer that leaves early would look lost to the others, so all ranks leave together.
    task.released.wait()
    with contextlib.suppress(BaseException):
        atexit._run_exitfuncs()
        sys.stdout.flush()
    os._exit(0)
