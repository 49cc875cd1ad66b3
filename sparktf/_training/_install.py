"""Child process: applying the patches that a run's options need."""

from __future__ import annotations

import contextlib
import functools
from types import ModuleType
from typing import Any

import tensorflow as tf
import wrapt

from sparktf import _context
from sparktf._comm._communicator import Communicator
from sparktf._compat._checking import Stock, replace
from sparktf._compat._flavour import Layer, Tensors, load_flavour, without_progress
from sparktf._compat._patches import Patch
from sparktf._options import Options
from sparktf._training import _all_rows, _sparse_updates
from sparktf._training._sharded_tables import create_variable, patch_tables
from sparktf._training.loop._call import LoopOptions, StepsFactory
from sparktf._training.loop._mirrored import MirroredSteps
from sparktf._training.loop._patching import patch_loops
from sparktf._training.loop._randomness import patch_randomness
from sparktf._training.step._program import StepOptions
from sparktf._training.step._tracing import patch_gradients, patch_tracing
from sparktf._training.strategy._replicas import patch_optimizers_of_replicas
from sparktf._training.strategy._strategy import WorkersStrategy, offer_strategy
from sparktf._training.workers._scope import scope
from sparktf._training.workers._workers import all_workers, start_collectives
from sparktf.errors import DataError
from sparktf.io._reading._pipeline import is_share

_for_good = contextlib.ExitStack()


def patch_recommenders(tfrs: ModuleType) -> None:
    @replace(Patch.CANDIDATES)
    def index(stock: Stock, layer: Layer, candidates: tf.data.Dataset) -> Layer:
        is_streamed = stock.__qualname__.startswith("Streaming")
        return stock(layer, _numbered(_whole(candidates)) if is_streamed else _whole(candidates))


def _whole(candidates: tf.data.Dataset) -> tf.data.Dataset:
    if is_share(candidates):
        raise DataError(
            "These candidates are one worker's share, and each worker must search them all.\n"
            "Pass shard=(0, 1) to the dataset() that they come from."
        )
    return candidates


def _numbered(candidates: tf.data.Dataset) -> tf.data.Dataset:
    if not isinstance(getattr(candidates, "element_spec", None), tf.TensorSpec):
        return candidates

    def number(start: tf.Tensor, batch: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        stop = start + tf.shape(batch)[0]
        return stop, (tf.range(start, stop), batch)

    return candidates.scan(tf.constant(0), tf.autograph.experimental.do_not_convert(number))


def install(options: Options, communicator: Communicator, uses_nccl: bool = False) -> LoopOptions:
    """Gives what each `fit` goes by, to which the caller may add."""
    workers = all_workers()
    workers.communicator, workers.uses_nccl = communicator, uses_nccl
    scope.is_required = options.use_custom_strategy
    if uses_nccl:
        start_collectives()
    patch_tracing()
    patch_randomness()
    _sparse_updates.note_owners()
    if not options.exact:
        patch_gradients()
        patch_optimizers_of_replicas()
    steps: StepsFactory = functools.partial(MirroredSteps, options.exact)
    if _context.placement.asynchronous_workers:
        from sparktf._training.servers._asynchronous import AsynchronousSteps
        from sparktf._training.servers._cluster import connect

        strategy, scopes = connect()
        steps = AsynchronousSteps
        _place_variables(scopes)
    else:
        strategy = WorkersStrategy(workers)
        if options.shard_tables_above is not None:
            _place_variables([tf.variable_creator_scope(create_variable)])
    offer_strategy(strategy)
    loop = LoopOptions(steps, StepOptions(options.exact, options.compression), options.tensorboard)
    for name in ("keras", "tf_keras"):  # whichever the user imports, whenever
        wrapt.register_post_import_hook(functools.partial(_into_keras, loop, options), name)
    wrapt.register_post_import_hook(patch_recommenders, "tensorflow_recommenders")
    return loop


def _place_variables(scopes: list[Any]) -> None:
    """From now on these scopes create the variables, some of them in parts."""
    for placing in scopes:
        _for_good.enter_context(placing)
    replace(Patch.RESET_GRAPH)(lambda stock: None)

    def load_metric(stock: Stock, metric: object, store: Any) -> None:
        if len(store.keys()):
            stock(metric, store)

    wrapt.register_post_import_hook(lambda _: replace(Patch.LOAD_METRIC)(load_metric), "tf_keras")


def _into_keras(loop_options: LoopOptions, options: Options, module: ModuleType) -> None:
    name = module.__name__
    patch_loops(load_flavour(name), loop_options)
    _sparse_updates.patch_table_access(module)
    if options.shard_tables_above is not None:
        patch_tables(name, options.shard_tables_above)
    replace(Patch.PREDICT, name)(_all_rows.predict)
    adapting = {Patch.ADAPT: _all_rows.adapt, Patch.ADAPT_FEATURES: _all_rows.adapt_features}
    for patch, adapt in adapting.items():
        is_chief = _context.context().is_chief
        replace(patch, name)(adapt if is_chief else without_progress(module)(adapt))
