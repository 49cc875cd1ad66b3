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
from sparktf.io._table import Table
from sparktf.models import _pickling
from sparktf.runner._child import BadResult, Briefing, Link
from sparktf.runner._job import CHIEF, EVALUATOR, PS, WORKER, accepted_keywords
from sparktf.training import _install


def play(briefing: Briefing, scratch: Path, link: Link) -> None:
    job = briefing.job
    role = job.topology.roles[briefing.rank]
    tables = {name: Table(source, "float32") for name, source in briefing.frames.items()}
    _keep_generated_code_in(scratch)
    _find_lambdas_without_their_module()
    _warn_of_missing_gpus(job.topology.gpus[briefing.rank])

    def load(part: str) -> tuple[Callable[..., Any], dict[str, Any]]:
        function, kwargs = pickle.loads(pickle.loads((scratch / "payload").read_bytes())[part])
        return function, {**kwargs, **tables}

    if role == EVALUATOR:
        _context.activity.phase = "loading"
        _evaluate(briefing, *load("evaluator"), link)
        return
    if PS in job.topology.roles:
        from sparktf.training import _parameter_servers, _worker_data

        desk = _worker_data.install(job.secret, briefing.frames)
        if role != CHIEF:
            _parameter_servers.serve(link.released)
            return
        for name, spilled in briefing.frames.items():
            rows = _worker_data.WorkersRows(desk, name, spilled, job.topology.roles.count(WORKER))
            tables[name] = Table(rows, "float32")
        strategy = _parameter_servers.connect
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy
    options = job.options
    _install.install(
        _install.Run(
            job.run_id,
            options.checkpoint_dir,
            options.checkpoint_every,
            options.tensorboard,
            scratch,
            options.exact,
        )
    )
    with contextlib.nullcontext() if job.custom_strategy else strategy().scope():
        _context.activity.phase = "loading"
        # One seed for all ranks: an unseeded shuffle or split must give each the same rows.
        random.seed(job.seed)
        np.random.seed(job.seed)
        tf.random.set_seed(job.seed)
        function, kwargs = load("train")
        result = function(**kwargs)
    if briefing.rank == 0:
        _write_result(result, scratch / "result", job.max_result_bytes)


def _write_result(result: object, path: Path, limit: int) -> None:
    remedy = "Return less, or save it to shared storage inside train_fn and return its path."
    try:
        with _install.reading_locally(), path.open("wb") as file:
            _pickling.Pickler(file).dump(result)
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
    briefing: Briefing, evaluator: Callable[..., Any], kwargs: Mapping[str, Any], link: Link
) -> None:
    from sparktf.training import _evaluator

    options = briefing.job.options
    assert options.checkpoint_dir is not None
    call = functools.partial(
        evaluator, **{k: kwargs[k] for k in accepted_keywords(evaluator, kwargs)}
    )
    for checkpoint, result in _evaluator.follow(
        options.checkpoint_dir, call, link.trained, options.tensorboard
    ):
        data = base64.b64encode(_pickling.dumps(result)).decode()
        link.send({"evaluation": data, "summary": f"step {checkpoint.step}: {result}"[:500]})


def _keep_generated_code_in(scratch: Path) -> None:
    """AutoGraph writes to the temporary folder, and cleans up only after a normal exit."""
    loader = sys.modules.get("tensorflow.python.autograph.pyct.loader")
    if loader is not None:
        named = functools.partial(tempfile.NamedTemporaryFile, dir=scratch)
        vars(loader)["tempfile"] = types.SimpleNamespace(NamedTemporaryFile=named)


def _find_lambdas_without_their_module() -> None:
    """A pickled function's module may never be imported here, and AutoGraph asks for it."""
    parser = sys.modules.get("tensorflow.python.autograph.pyct.parser")
    if parser is not None:
        lenient = {"getmodule": lambda value: inspect.getmodule(value) or sys.modules["__main__"]}
        vars(parser)["inspect"] = types.SimpleNamespace(**{**vars(inspect), **lenient})


def _warn_of_missing_gpus(assigned: int) -> None:
    found = len(tf.config.list_physical_devices("GPU")) if assigned else 0
    if found < assigned:
        print(
            f"WARNING: this worker was given {assigned} GPUs, and TensorFlow finds {found}. "
            "Install tensorflow[and-cuda] on the executors.",
            file=sys.stderr,
        )
