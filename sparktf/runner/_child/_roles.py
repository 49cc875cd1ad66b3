"""Child process: what each role does once TensorFlow may be imported."""

from __future__ import annotations

import base64
import contextlib
import functools
import inspect
import pickle
import random
import sys
import tempfile
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf import _context
from sparktf._checkpoints import CheckpointOptions, follow_checkpoints
from sparktf._compat import Patch, assign, check_library, reading_locally
from sparktf._context import Phase, Role
from sparktf._models import Pickler, to_bytes
from sparktf._training import TrainingOptions, install
from sparktf._training.loop import write_curves
from sparktf.io._reading import Table
from sparktf.runner._child._connection import TaskConnection
from sparktf.runner._child._tracebacks import BadResult
from sparktf.runner._protocol import ChildSetup, accepted_keywords


def run_role(setup: ChildSetup, scratch: Path, task: TaskConnection) -> None:
    job = setup.job
    role = job.topology.roles[setup.rank]
    tables = {name: Table(source, "float32") for name, source in setup.frames.items()}
    check_library("tensorflow", training=True)
    _patch_autograph(scratch)
    _warn_of_missing_gpus(job.topology.gpus[setup.rank])

    def load(part: str) -> tuple[Callable[..., Any], dict[str, Any]]:
        function, kwargs = pickle.loads(pickle.loads((scratch / "payload").read_bytes())[part])
        return function, {**kwargs, **tables}

    if role == Role.EVALUATOR:
        _context.activity.phase = Phase.LOADING
        _evaluate(setup, *load("evaluator"), task)
        return
    if Role.PS in job.topology.roles:
        from sparktf._training.servers import WorkersRows, connect, register_datasets, serve

        registry = register_datasets(job.secret, setup.frames)
        if role != Role.CHIEF:
            serve(task.released)
            return
        for name, spilled in setup.frames.items():
            rows = WorkersRows(registry, name, spilled, job.topology.roles.count(Role.WORKER))
            tables[name] = Table(rows, "float32")
        strategy = connect
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy
    options = job.options
    checkpoints = None
    if options.checkpoint_dir is not None:
        checkpoints = CheckpointOptions(
            options.checkpoint_dir, options.checkpoint_every, job.run_id
        )
    install(TrainingOptions(checkpoints, options.tensorboard, scratch, options.exact))
    with contextlib.nullcontext() if job.custom_strategy else strategy().scope():
        _context.activity.phase = Phase.LOADING
        # One seed for all ranks: an unseeded shuffle or split must give each the same rows.
        random.seed(job.seed)
        np.random.seed(job.seed)
        tf.random.set_seed(job.seed)
        function, kwargs = load("train")
        result = function(**kwargs)
    if setup.rank == 0:
        _write_result(result, scratch / "result", job.max_result_bytes)


def _write_result(result: object, path: Path, limit: int) -> None:
    remedy = "Return less, or save it to shared storage inside train_fn and return its path."
    try:
        with reading_locally(), path.open("wb") as file:
            Pickler(file).dump(result)
    except Exception as error:
        raise BadResult(
            f"returned a result that cannot be pickled for the driver: {error}\n"
            "Return models, arrays and plain Python values."
        ) from error
    size = path.stat().st_size
    if limit and size > limit:
        raise BadResult(
            f"returned a result of {size / 2**20:.0f} MiB, and spark.driver.maxResultSize allows "
            f"{limit / 2**20:.0f} MiB.\nRaise that setting. {remedy}"
        )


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
        data = base64.b64encode(to_bytes(result)).decode()
        task.send({"evaluation": data, "summary": f"step {checkpoint.step}: {result}"[:500]})


def _patch_autograph(scratch: Path) -> None:
    in_scratch = functools.partial(tempfile.NamedTemporaryFile, dir=scratch)
    assign(Patch.GENERATED_CODE, types.SimpleNamespace(NamedTemporaryFile=in_scratch))
    lenient = {"getmodule": lambda value: inspect.getmodule(value) or sys.modules["__main__"]}
    assign(Patch.LAMBDA_SOURCE, types.SimpleNamespace(**{**vars(inspect), **lenient}))


def _warn_of_missing_gpus(assigned: int) -> None:
    found = len(tf.config.list_physical_devices("GPU")) if assigned else 0
    if found < assigned:
        print(
            f"WARNING: this worker was given {assigned} GPUs, and TensorFlow finds {found}. "
            "Install tensorflow[and-cuda] on the executors.",
            file=sys.stderr,
        )
