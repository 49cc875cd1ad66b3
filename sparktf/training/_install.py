"""Child process: putting our `fit`, `evaluate`, `predict`, `adapt` and saving in Keras's place."""

from __future__ import annotations

import functools
import inspect
import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf
import wrapt

from sparktf.io import _pipeline
from sparktf.models import _pickling
from sparktf.training import (
    _all_rows,
    _batches,
    _keras,
    _lookups,
    _recommenders,
    _saving,
    _tensorflow,
)
from sparktf.training._checkpoints import Checkpoints
from sparktf.training._loops import Loops
from sparktf.training._patching import unexpected, wrap
from sparktf.training._tensorflow import reading_locally

__all__ = ["Run", "install", "reading_locally"]

_DATA = "x y sample_weight"
_FIT = (
    f"{_DATA} batch_size epochs verbose callbacks validation_split validation_data shuffle "
    "class_weight initial_epoch steps_per_epoch validation_steps validation_batch_size "
    "validation_freq"
)
_EVALUATE = f"{_DATA} batch_size verbose steps callbacks return_dict kwargs"
_HARMLESS = {"self", "max_queue_size", "workers", "use_multiprocessing"}


@dataclass(frozen=True)
class Run:
    id: str
    checkpoint_dir: str | None
    checkpoint_every: int | None
    curves: str | None
    scratch: Path
    exact: bool
    _fits: itertools.count[int] = field(default_factory=itertools.count)

    def new_checkpoints(self) -> Checkpoints | None:
        if self.checkpoint_dir is None:
            return None
        return Checkpoints(self.checkpoint_dir, self.checkpoint_every, self.id, next(self._fits))


def install(run: Run) -> None:
    _tensorflow.install()
    _lookups.install()
    _save_privately(tf.saved_model, "save", "export_dir", run.scratch)
    for name in ("keras", "tf_keras"):  # whichever the user imports, whenever
        wrapt.register_post_import_hook(functools.partial(_install_keras, run), name)
    wrapt.register_post_import_hook(_recommenders.install, "tensorflow_recommenders")


def _arguments(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    bound = inspect.signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def _is_distributed(model: Any) -> bool:
    return not _tensorflow.is_outside() and not type(model.distribute_strategy).__name__.startswith(
        "_Default"
    )


def _install_keras(run: Run, module: Any) -> None:
    keras = _keras.flavour_of(module)
    keras.install()
    loops = Loops(keras, run.new_checkpoints, run.curves, run.exact)

    def replace(name: str, parameters: str, loop: Callable[..., Any], strict: bool = False) -> None:
        taken = set(inspect.signature(getattr(module.Model, name)).parameters)
        if strict and (new := taken - set(parameters.split()) - _HARMLESS):
            raise unexpected(f"{name} also takes {sorted(new)}")

        @wrap(module.Model, name, parameters)
        def method(stock: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _is_distributed(model):
                return stock(model, *args, **kwargs)
            with model.distribute_strategy.scope():
                return loop(model, _arguments(stock, model, *args, **kwargs).arguments)

    replace("fit", _FIT, loops.fit, strict=True)
    replace("evaluate", _EVALUATE, loops.evaluate, strict=True)
    replace("train_on_batch", _DATA, functools.partial(loops.on_batch, training=True))
    replace("test_on_batch", _DATA, functools.partial(loops.on_batch, training=False))
    for name in ("predict", "predict_on_batch"):
        wrap(module.Model, name, "x")(_predict)
    for layer in keras.adaptable():
        wrap(layer, "adapt", "data")(_adapt)
    for name in ("save", "save_weights", "export"):
        _save_privately(module.Model, name, "filepath", run.scratch)
    for owner in (module.saving, module.models):
        _save_privately(owner, "save_model", "filepath", run.scratch)


def _predict(stock: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each rank predicts on its own, so one may do so without the others."""
    if not _is_distributed(model):
        return stock(model, *args, **kwargs)
    call, strategy = _arguments(stock, model, *args, **kwargs), model.distribute_strategy
    x = call.arguments["x"]
    if not model.built:  # its variables belong in the strategy's scope
        sample = next(iter(x)) if isinstance(x, tf.data.Dataset) else _batches.take_rows(x, 0, 1)
        with strategy.scope():
            model(sample[0] if isinstance(x, tf.data.Dataset) and type(sample) is tuple else sample)
    if not _pipeline.is_share(x):
        with _tensorflow.outside_strategy():
            return stock(*call.args, **call.kwargs)
    workers = _tensorflow.group_of(strategy).workers
    shares = [origin.epochs for origin in _pipeline.origins(x)]
    has_rows = any(share is None or any(run.size for run in share.runs) for share in shares)
    if has_rows and call.arguments["steps"] is None:  # with no batch at all, Keras would raise
        call.arguments["x"] = _all_rows.without_empty_batches(x)
    with _tensorflow.outside_strategy():
        if workers.index:
            call.arguments["verbose"] = 0
        mine = stock(*call.args, **call.kwargs)
    return _all_rows.everyones_predictions(workers, mine)


def _adapt(stock: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _arguments(stock, layer, *args, **kwargs)
    data = call.arguments["data"]
    if _pipeline.is_share(data):
        if call.arguments.get("steps"):
            data, call.arguments["steps"] = data.take(call.arguments["steps"]), None
        call.arguments["data"] = _all_rows.everyones_batches(_tensorflow.all_workers(), data)
    return stock(*call.args, **call.kwargs)


def _save_privately(owner: Any, name: str, parameter: str, scratch: Path) -> None:
    @wrap(owner, name, parameter)
    def save(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = _arguments(stock, *args, **kwargs)
        target = call.arguments[parameter]
        on_servers = isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)

        def write(path: Any) -> Any:
            call.arguments[parameter] = path
            first = next(iter(call.arguments))
            if on_servers and hasattr(call.arguments[first], "compile"):
                # A plain copy has whole tables, and nothing that points at other processes.
                call.arguments[first] = pickle.loads(_pickling.dumps(call.arguments[first]))
            return stock(*call.args, **call.kwargs)

        if not call.arguments.get("overwrite", True) and tf.io.gfile.exists(target):
            raise FileExistsError(f"{target} exists, and overwrite=False.")
        return _saving.save(write, target, scratch)
