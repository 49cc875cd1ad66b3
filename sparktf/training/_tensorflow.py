"""Child process: all that we change in tf.distribute."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.distribute import (
    collective_all_reduce_strategy,
    cross_device_ops,
    cross_device_utils,
    distribute_lib,
    mirrored_strategy,
    values,
    values_util,
)
from tensorflow.python.ops.ragged import segment_id_ops

from sparktf.errors import SparkTFError
from sparktf.io import _pipeline
from sparktf.training import _replica
from sparktf.training._batches import cut, element
from sparktf.training._patching import find, wrap
from sparktf.training.step._collectives import Group, Workers
from sparktf.training.step._graph import note

_BROADCASTABLE = (tf.bool, tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)
_WRITES = ("assign", "assign_add", "assign_sub", "scatter_add", "scatter_sub", "scatter_update")
_SCOPES = ("_distribution_strategy_stack", "_variable_creator_stack", "_resource_creator_stack")
_thread = threading.local()
_replicas: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def group_of(strategy: Any) -> Group:
    extended = strategy.extended
    if not isinstance(extended, mirrored_strategy.MirroredExtended):
        raise SparkTFError(
            f"Keras cannot be trained under {type(strategy).__name__} here. "
            "Use MultiWorkerMirroredStrategy or MirroredStrategy."
        )
    devices = tuple(extended.worker_devices)
    counts = _replicas.get(extended, [len(devices)])
    workers = Workers(len(counts), extended._id_in_cluster if len(counts) > 1 else 0)
    return Group(strategy, workers, devices, sum(counts[: workers.index]), sum(counts))


def all_workers() -> Workers:
    for extended, counts in _replicas.items():
        return Workers(len(counts), extended._id_in_cluster)
    raise SparkTFError(
        "This dataset is one worker's share, and no strategy joins the workers yet. "
        "Create the MultiWorkerMirroredStrategy first, or pass shard=(0, 1) to read all rows."
    )


@contextlib.contextmanager
def reading_locally() -> Iterator[None]:
    """Read variables with no collective, so that one rank can save or predict on its own."""
    before, _thread.local = getattr(_thread, "local", False), True
    try:
        yield
    finally:
        _thread.local = before


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    held = {name: find(graph, name) for name in _SCOPES}
    for name, stack in held.items():
        setattr(graph, name, collections.defaultdict(list) if isinstance(stack, dict) else [])
    before, _thread.outside = is_outside(), True
    try:
        with reading_locally():
            yield
    finally:
        for name, stack in held.items():
            setattr(graph, name, stack)
        _thread.outside = before


def is_outside() -> bool:
    return getattr(_thread, "outside", False)


def install() -> None:
    _count_replicas()
    _act_as_one_process()
    _keep_shares_whole()
    # An ordinary variable has these, and int(optimizer.iterations) is common in callbacks.
    values.DistributedVariable.__int__ = lambda variable: int(variable.numpy())
    values.DistributedVariable.__float__ = lambda variable: float(variable.numpy())


def _act_as_one_process() -> None:
    """While a replica is current, hide the strategy from the code that it runs."""

    @wrap(tf.GradientTape, "gradient", "target sources")
    def gradient(stock: Any, tape: Any, target: Any, sources: Any, *args: Any, **more: Any) -> Any:
        found = stock(tape, target, sources, *args, **more)
        return (_replica.current() or _replica.Alone()).gradients(found, sources)

    @wrap(segment_id_ops, "row_splits_to_segment_ids", "splits")
    def segment_ids(stock: Any, splits: Any, *args: Any, **kwargs: Any) -> Any:
        """The ops that compute these do not show that each value belongs to one row."""
        ids = stock(splits, *args, **kwargs)
        return (
            note("segments", ids, splits)
            if tf.is_symbolic_tensor(splits) and _replica.current()
            else ids
        )

    @wrap(tf.random.Generator, "_preprocess_key", "key")
    def preprocess_key(stock: Any, generator: Any, key: Any) -> Any:
        """It mixes in the replica's number, which one process does not."""
        return key if type(_replica.current()) is _replica.Alone else stock(generator, key)

    @wrap(distribute_lib.StrategyBase, "num_replicas_in_sync")
    def num_replicas_in_sync(stock: Any, strategy: Any) -> int:
        return 1 if _replica.current() else stock(strategy)

    @wrap(distribute_lib.ReplicaContextBase, "all_reduce", "reduce_op value")
    def all_reduce(
        stock: Any, context: Any, reduce_op: Any, value: Any, options: Any = None
    ) -> Any:
        replica = _replica.current()
        if replica is None:
            return stock(context, reduce_op, value, options)
        return replica.all_reduce(getattr(reduce_op, "value", reduce_op).upper(), value)

    collective = collective_all_reduce_strategy.CollectiveAllReduceExtended
    for extended in (mirrored_strategy.MirroredExtended, collective):
        wrap(extended, "_use_merge_call")(
            lambda stock, self: not _replica.current() and stock(self)
        )

        @wrap(extended, "_replica_ctx_all_reduce", "reduce_op value")
        def reduce_in_replica(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
            if _replica.current():
                return tf.distribute.get_replica_context().all_reduce(*args, **kwargs)
            return stock(self, *args, **kwargs)

        @wrap(extended, "_reduce_to", "reduce_op value")
        def reduce_merged(
            stock: Any, self: Any, reduce_op: Any, value: Any, *args: Any, **kwargs: Any
        ) -> Any:
            replica = _replica.current()
            if replica is None:
                return stock(self, reduce_op, value, *args, **kwargs)
            return replica.all_reduce(reduce_op.value, value)

    @wrap(
        mirrored_strategy.MirroredExtended, "_batch_reduce_to", "reduce_op value_destination_pairs"
    )
    def reduce_all_merged(stock: Any, self: Any, reduce_op: Any, pairs: Any, *args: Any) -> Any:
        replica = _replica.current()
        if replica is None:
            return stock(self, reduce_op, pairs, *args)
        return [replica.all_reduce(reduce_op.value, value) for value, _ in pairs]

    wrap(distribute_lib, "in_variable_sync_on_read_context")(
        lambda stock: not _replica.current() and stock()
    )
    for method in _WRITES:
        _write_locally(method)

    @wrap(values_util, "on_read_assign_cross_replica", "var value")
    def assign_total(stock: Any, variable: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        """TensorFlow would give each replica an equal part, which rounds."""
        value = tf.convert_to_tensor(value, variable.dtype)  # tf-keras may pass an h5py dataset
        with reading_locally():  # assign reads the value back, which would take a collective
            if not _is_shared_total(variable):
                return stock(variable, value, *args, **kwargs)
            _give_to_first_replica(variable, value)
            return variable

    @wrap(mirrored_strategy.MirroredExtended, "_create_variable")
    def create(stock: Any, *args: Any, **kwargs: Any) -> Any:
        variable = stock(*args, **kwargs)
        for local in getattr(variable, "values", ()):
            local.handle.sparktf_mirrored = weakref.ref(variable)
        if _is_shared_total(variable):
            _give_to_first_replica(variable, variable._primary.read_value())
        return variable

    for reader in (values.SyncOnReadVariable, values.OnReadPolicy):

        @wrap(reader, "_get_cross_replica")
        def read(stock: Any, *args: Any) -> Any:
            variable = args[-1]
            if getattr(_thread, "local", False) or vars(variable).get("_sparktf_synced"):
                return variable._primary
            return stock(*args)


def mirrored_of(handle: Any) -> Any:
    """The variable that has `handle` on one of its devices, or None."""
    found = getattr(handle, "sparktf_mirrored", None)
    return found and found()


def _is_shared_total(variable: Any) -> bool:
    is_mirrored = isinstance(variable, values.DistributedVariable) and isinstance(
        variable.distribute_strategy.extended, mirrored_strategy.MirroredExtended
    )
    return is_mirrored and _replica.is_total(variable) and tf.executing_eagerly()


def _give_to_first_replica(variable: Any, value: Any) -> None:
    first = group_of(variable.distribute_strategy).first
    for index, local in enumerate(variable.values, first):
        local.assign(tf.zeros_like(value) if index else value)


def converted(function: Any, autograph: bool) -> Any:
    status = ag_ctx.Status.ENABLED if autograph else ag_ctx.Status.DISABLED
    return tf.__internal__.autograph.tf_convert(function, ag_ctx.ControlStatusCtx(status))


def _write_locally(method: str) -> None:
    @wrap(values.DistributedVariable, method)
    def write(stock: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _replica.current() is None:
            return stock(variable, *args, **kwargs)
        local = variable._get_on_device_or_primary()
        if not _replica.is_total(variable):
            vars(variable)["_sparktf_synced"] = True
        return getattr(local, method)(*args, **kwargs)


def _count_replicas() -> None:
    """TensorFlow assumes one CPU device, and as many devices on every worker as on this one."""
    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended

    @wrap(extended, "_initialize_local_devices", "worker_device")
    def local_devices(stock: Any, self: Any, resolver: Any, worker_device: str) -> Any:
        devices, kind = stock(self, resolver, worker_device)
        if kind == "CPU":
            count = len(tf.config.get_logical_device_configuration(_cpu()) or [None])
            devices = tuple(f"{worker_device}/device:CPU:{at}" for at in range(count))
        return devices, kind

    @wrap(extended, "_initialize_multi_worker")
    def initialize(stock: Any, self: Any, resolver: Any) -> None:
        stock(self, resolver)
        workers = Workers(self._num_workers, self._id_in_cluster)
        counts = _replicas[self] = workers.each(len(self.worker_devices), "devices")
        if len(set(counts)) > 1:
            _regroup(self, sum(counts))

    @wrap(extended, "_reduce_to", "reduce_op value destinations options")
    def reduce_to(
        stock: Any, self: Any, reduce_op: Any, value: Any, destinations: Any, options: Any
    ) -> Any:
        """A worker with one device cannot tell a value for each replica from one for each host."""
        parts = (
            list(value.values) if isinstance(value, tf.distribute.DistributedValues) else [value]
        )
        is_even = len(set(_replicas.get(self, ()))) < 2
        if is_even or isinstance(value, values.Mirrored) or isinstance(parts[0], tf.IndexedSlices):
            return stock(self, reduce_op, value, destinations, options)
        total = tf.add_n([tf.convert_to_tensor(part) for part in parts])
        if reduce_op == tf.distribute.ReduceOp.MEAN:
            total *= len(self.worker_devices) / len(parts) / sum(_replicas[self])
        return self._host_cross_device_ops.reduce(tf.distribute.ReduceOp.SUM, total, destinations)

    @wrap(extended, "_num_replicas_in_sync")
    def replicas(stock: Any, self: Any) -> int:
        return sum(_replicas[self]) if self in _replicas else stock(self)

    @wrap(extended, "_get_replica_id_in_sync_group", "replica_id")
    def replica_id(stock: Any, self: Any, replica_id: int) -> int:
        if self not in _replicas:
            return stock(self, replica_id)
        return sum(_replicas[self][: self._id_in_cluster]) + replica_id

    @wrap(extended, "_get_local_replica_id")
    def local_replica_id(stock: Any, self: Any, replica_id: int) -> int:
        return replica_id - self._get_replica_id_in_sync_group(0)

    @wrap(extended, "_get_variable_creator_initial_value", "replica_id")
    def initial_value(stock: Any, self: Any, replica_id: int, *args: Any, **kwargs: Any) -> Any:
        given = kwargs["initial_value"]
        dtype = kwargs.get("dtype") or getattr(given, "dtype", None)
        if replica_id == 0 and dtype is not None and tf.as_dtype(dtype) not in _BROADCASTABLE:
            return given  # such as the string ids of a TFRS index
        return stock(self, replica_id, *args, **kwargs)


def _regroup(extended: Any, replicas: int) -> None:
    """For uneven workers, which TensorFlow would give different group sizes and keys."""
    devices, options = extended.worker_devices, extended._communication_options
    extended._collective_keys = cross_device_utils.CollectiveKeys(1 << 20)
    keys = cross_device_utils.CollectiveKeys(1 << 21)
    ops = cross_device_ops.CollectiveAllReduce(devices, len(devices), options, keys)
    for sized in (ops, *find(ops, "_launchers")):
        sized._group_size = replicas
    extended._cross_device_ops = ops
    hosts = [extended._worker_device], extended._num_workers
    extended._host_cross_device_ops = cross_device_ops.CollectiveAllReduce(
        *hosts, options, cross_device_utils.CollectiveKeys(1 << 22)
    )


def _cpu() -> Any:
    return tf.config.list_physical_devices("CPU")[0]


def _keep_shares_whole() -> None:
    @wrap(distribute_lib.StrategyBase, "experimental_distribute_dataset", "dataset options")
    def distribute(stock: Any, strategy: Any, dataset: Any, options: Any = None) -> Any:
        """A converter's batches are already this worker's part; TensorFlow would cut them again."""
        if is_outside() or not _pipeline.is_share(dataset):
            return stock(strategy, dataset, options)
        count = len(find(strategy, "extended.worker_devices"))
        if count > 1:
            dataset = dataset.flat_map(
                lambda *batch: _one_by_one(*cut(element(batch), 0, count, count))
            )
        return strategy.distribute_datasets_from_function(lambda _: dataset, options)


def _one_by_one(*parts: Any) -> Any:
    result = tf.data.Dataset.from_tensors(parts[0])
    for part in parts[1:]:
        result = result.concatenate(tf.data.Dataset.from_tensors(part))
    return result


def create_eagerly(create: Callable[..., Any], **options: Any) -> Any:
    """A variable's first value is broadcast, which must happen now and not inside the step."""
    given = options.get("initial_value")
    if tf.is_symbolic_tensor(given):
        options["initial_value"] = tf.get_static_value(given)
        if options["initial_value"] is None:
            raise SparkTFError(
                "A variable's first value is computed inside the step. Create it in build(), "
                "or pass a function as its initial value."
            )
    with tf.init_scope():
        return create(**options)
