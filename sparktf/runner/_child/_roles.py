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
from sparktf._checkpoints import CheckpointOptions, WarmStart, follow_checkpoints
from sparktf._compat import Patch, assign, check_library, reading_locally
from sparktf._context import Phase, Role
from sparktf._models import to_bytes, write_result
from sparktf._platform.folders import CACHE_DIR_SETTING
from sparktf._training import TrainingOptions, answer_remaining_requests, install
from sparktf._training.loop import write_curves
from sparktf.errors import DataError
from sparktf.io._reading import Table
from sparktf.runner._child._connection import TaskConnection
from sparktf.runner._child._tracebacks import BadResult
from sparktf.runner._protocol import ChildSetup, Job, StoredResult, accepted_keywords

_LARGEST_IN_SPARK = 128 << 20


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
            options.checkpoint_dir, options.checkpoint_every, job.run_id, scratch
        )
    warm = None
    if options.warm_start is not None and job.warm_entry is not None:
        warm = WarmStart(options.warm_start, job.warm_entry)
    install(
        TrainingOptions(
            checkpoints,
            options.tensorboard,
            scratch,
            options.exact,
            options.shard_tables_above,
            warm,
        )
    )
    with contextlib.nullcontext() if job.custom_strategy else strategy().scope():
        _context.activity.phase = Phase.LOADING
        # One seed for all ranks: an unseeded shuffle or split must give each the same rows.
        random.seed(job.seed)
        np.random.seed(job.seed)
        tf.random.set_seed(job.seed)
        function, kwargs = load("train")
        result = function(**kwargs)
    if setup.rank == 0:
        _write_result(result, scratch / "result")
    answer_remaining_requests()
    if setup.rank == 0:
        _store_if_large(scratch / "result", job)
        if warm is not None and not warm.is_used:
            print(
                "WARNING: warm_start loaded nothing, since train_fn called none of fit, evaluate "
                "and train_on_batch.",
                file=sys.stderr,
            )


def _write_result(result: object, path: Path) -> None:
    try:
        with reading_locally():
            write_result(result, path)
    except Exception as error:
        raise BadResult(
            f"returned a result that cannot be pickled for the driver: {error}\n"
            "Return models, arrays and plain Python values."
        ) from error


def _store_if_large(path: Path, job: Job) -> None:
    size, limit, problem = path.stat().st_size, job.max_result_bytes, ""
    # Spark's driver holds a result several times over, in a heap that is often 1 GB.
    if job.result_folder is not None and size > min(limit // 2 or size, _LARGEST_IN_SPARK):
        try:
            write_result(StoredResult.of(path, job.result_folder), path)
            return
        except (OSError, DataError) as error:
            problem = f" It could not be written to {job.result_folder}: {error}"
    if limit and size > limit:
        raise BadResult(
            f"returned a result of {size / 2**20:.0f} MiB, and spark.driver.maxResultSize allows "
            f"{limit / 2**20:.0f} MiB.{problem}\nSet {CACHE_DIR_SETTING} to a folder on S3, HDFS "
            "or a shared mount, which it then passes through, or return less."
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
