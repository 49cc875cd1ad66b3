"""Child process: what each role does once TensorFlow may be imported."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from sparktf import _context
from sparktf._checkpoints._fit import CheckpointOptions
from sparktf._checkpoints._following import follow_checkpoints
from sparktf._checkpoints._warm_start import WarmStart
from sparktf._compat._checking import check_library
from sparktf._compat._patches import Feature
from sparktf._context import Phase, Role
from sparktf._models._pickling import to_bytes
from sparktf._timing import stopwatch
from sparktf._tracking._runs import MlflowRuns
from sparktf._training._install import install
from sparktf._training._saving import call_and_compare, call_keeping_locals
from sparktf._training.loop._randomness import share_seed
from sparktf._training.loop._reporting import write_curves
from sparktf._training.workers._shards import answer_remaining_requests
from sparktf.errors import SparkTFError
from sparktf.io._reading._rows import Rows
from sparktf.runner._child import _files
from sparktf.runner._child._files import OpenedFiles, direct_files
from sparktf.runner._child._main import TaskConnection
from sparktf.runner._child._tf_server import guard_when_started
from sparktf.runner._child._tracebacks import RETURNED
from sparktf.runner._child._work import EpochReports, PoolClient, Trial, note_float_types
from sparktf.runner._protocol._job import ChildSetup, accepted_keywords
from sparktf.runner._protocol._messages import Evaluated, WorkItem


def run_role(setup: ChildSetup, scratch: Path, task: TaskConnection) -> None:
    job = setup.job
    role = job.topology.role_of(setup.rank)
    check_library("tensorflow", Feature.TRAINING)
    has_result = role != Role.EVALUATOR and not job.is_plain
    direct_files(scratch, is_remote=job.has_executors, has_result=has_result)
    guard_when_started(setup)
    has_gpu = _choose_gpu(setup)
    has_nccl = has_gpu and setup.uses_nccl
    if has_gpu and setup.rank == 0 and len(setup.job.topology.peers_of(0)) > 1:
        way = "NCCL" if has_nccl else "TCP, since workers share a card"
        print(f"sparktf: gradients travel through {way}.", file=sys.stderr)
    functions = _Functions(setup, scratch)
    if role == Role.EVALUATOR:
        _context.activity.phase = Phase.LOADING
        stopwatch.start(job.launched)
        with MlflowRuns(job.tracking, has_trials=False).around():
            _evaluate(setup, *functions.load("evaluator"), task)
    elif job.is_plain:
        _work_plainly(setup, functions, scratch / "result", task)
    elif job.topology.has_servers and role != Role.CHIEF:
        from sparktf._training.servers._cluster import serve
        from sparktf._training.servers._worker_data import register_datasets

        register_datasets(job.key.secret, setup.frames)
        stopwatch.start(job.launched)
        serve(task.released)
    else:
        if job.topology.has_servers:
            functions.read_on_workers()
        _Trainer(setup, functions, scratch, task, has_nccl).run()


class _Functions:
    """Each load unpickles anew, so no work item sees what another has changed."""

    def __init__(self, setup: ChildSetup, scratch: Path) -> None:
        self._setup, self._file = setup, scratch / "payload"
        self._frames = {name: Rows(source, "float32") for name, source in setup.frames.items()}

    def read_on_workers(self) -> None:
        """Under parameter servers the chief holds no rows."""
        from sparktf._training.servers._worker_data import WorkersRows, register_datasets

        job, frames = self._setup.job, self._setup.frames
        registry = register_datasets(job.key.secret, frames)
        for name, spilled in frames.items():
            rows = WorkersRows(registry, name, spilled, job.topology.roles.count(Role.WORKER))
            self._frames[name] = Rows(rows, "float32")

    def load(self, part: str) -> tuple[Callable[..., Any], dict[str, Any]]:
        function, kwargs = pickle.loads(pickle.loads(self._file.read_bytes())[part])
        return function, {**kwargs, **self._frames}


class _Trainer:
    """Calls the function once, or once for each work item."""

    def __init__(
        self,
        setup: ChildSetup,
        functions: _Functions,
        scratch: Path,
        task: TaskConnection,
        has_nccl: bool,
    ) -> None:
        job, options = setup.job, setup.job.options
        self._setup, self._job, self._functions, self._task = setup, job, functions, task
        self._loop = install(options, task.communicator, has_nccl)
        self._loop.has_other_bar = job.in_notebook
        if options.checkpoint_dir is not None:
            self._loop.checkpoints = CheckpointOptions(
                options.checkpoint_dir, options.checkpoint_every, job.run_id, job.call_id, scratch
            )
        self._runs = MlflowRuns(job.tracking, job.work is not None)
        self._result = scratch / "result" if setup.rank == 0 else None
        self._opened = OpenedFiles(scratch) if job.work and job.work.is_stored else None

    def run(self) -> None:
        stopwatch.start(self._job.launched)
        if self._job.work is None:
            self._call(self._job.seed, None, self._train)
        else:
            pool = PoolClient(self._setup, self._task)
            pool.serve(functools.partial(self._call_for, pool), self._result)

    def _train(self) -> object:
        function, kwargs = self._functions.load("train")
        return call_keeping_locals(function, **kwargs)

    def _call_for(self, pool: PoolClient, item: WorkItem) -> None:
        curves = self._job.options.tensorboard
        self._loop.curves = curves and f"{curves}/trial-{item.number}"
        seed = (self._job.seed + item.number) % 2**31
        self._call(seed, item.label, functools.partial(self._trial, pool, item))

    def _trial(self, pool: PoolClient, item: WorkItem) -> object:
        function, data = self._functions.load("train")
        note_float_types()
        if item.keywords is not None:
            return call_keeping_locals(function, **pickle.loads(item.keywords), **data)
        assert self._job.work is not None
        reports = EpochReports(pool.ask, self._job.work.pruning)
        self._loop.hooks = reports.hooks
        value = call_keeping_locals(function, Trial(pool.ask, reports.leave_to_user), **data)
        reports.flush()
        return value

    def _call(self, seed: int, label: str | None, function: Callable[[], object]) -> None:
        url, entry = self._job.options.warm_start, self._job.warm_entry
        start = self._loop.warm_start = WarmStart(url, entry) if url and entry else None
        with self._runs.around(label):
            _context.activity.phase = Phase.LOADING
            share_seed(seed)
            value = call_and_compare(function, RETURNED)
        if self._result is not None:
            read = self._opened.checksums() if self._opened else {}
            _files.write(value, self._result, self._job, read)
        answer_remaining_requests()
        if self._result is not None and start is not None and not start.is_used:
            raise SparkTFError(
                "warm_start loaded nothing, since train_fn called none of fit, evaluate and "
                "train_on_batch.\nCall evaluate() before a loop of your own, or drop warm_start."
            )


def _work_plainly(
    setup: ChildSetup, functions: _Functions, result: Path, task: TaskConnection
) -> None:
    runs = MlflowRuns(setup.job.tracking, has_trials=True)

    def call(item: WorkItem) -> None:
        assert item.keywords is not None
        function, data = functions.load("train")
        note_float_types()
        with runs.around(item.label):
            result.write_bytes(pickle.dumps(function(**pickle.loads(item.keywords), **data)))

    _context.activity.phase = Phase.LOADING
    PoolClient(setup, task).serve(call, result)


def _evaluate(
    setup: ChildSetup,
    evaluator: Callable[..., Any],
    kwargs: Mapping[str, Any],
    task: TaskConnection,
) -> None:
    options = setup.job.options
    assert options.checkpoint_dir is not None
    call = functools.partial(
        evaluator, **{k: kwargs[k] for k in accepted_keywords(evaluator, kwargs)}
    )
    for checkpoint, result in follow_checkpoints(options.checkpoint_dir, call, task.trained):
        if options.tensorboard is not None and isinstance(result, Mapping):
            write_curves(options.tensorboard, "evaluator", checkpoint.step, result)
        task.send(Evaluated(to_bytes(result), f"step {checkpoint.step}: {result}"[:500]))


def _choose_gpu(setup: ChildSetup) -> bool:
    """Of the task's GPUs, which all its ranks see, leave TensorFlow this rank's."""
    topology = setup.job.topology
    task = topology.tasks[setup.rank]
    assigned, own = topology.gpus[task], topology.ranks_of(task).index(setup.rank)
    found = tf.config.list_physical_devices("GPU") if assigned else []
    if len(found) < assigned:
        print(
            f"WARNING: this worker's task was given {assigned} GPUs, and TensorFlow finds "
            f"{len(found)}. Install tensorflow[and-cuda] on the executors.",
            file=sys.stderr,
        )
    if found:
        tf.config.set_visible_devices(found[own : own + 1], "GPU")
    return own < len(found)
