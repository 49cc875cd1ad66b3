"""Child process: how many devices each worker has. TensorFlow assumes that all have as many."""

from __future__ import annotations

import functools
import weakref

import tensorflow as tf
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce
from tensorflow.python.distribute.cross_device_utils import CollectiveKeys
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended
from tensorflow.python.distribute.values import Mirrored

from sparktf._compat import Patch, Stock, replace
from sparktf._training.strategy._collectives import Group, Workers
from sparktf.errors import SparkTFError

_device_counts: weakref.WeakKeyDictionary[MirroredExtended, list[int]] = weakref.WeakKeyDictionary()


def group_of(strategy: tf.distribute.Strategy) -> Group:
    extended = strategy.extended
    if not isinstance(extended, MirroredExtended):
        raise SparkTFError(
            f"Keras cannot be trained under {type(strategy).__name__} here. "
            "Use MultiWorkerMirroredStrategy or MirroredStrategy."
        )
    devices = tuple(extended.worker_devices)
    counts = _device_counts.get(extended, [len(devices)])
    workers = workers_of(extended)
    return Group(strategy, workers, devices, sum(counts[: workers.index]), sum(counts))


def workers_of(extended: tf.distribute.StrategyExtended) -> Workers:
    """Under parameter servers, the chief takes part in no collective."""
    count = len(_device_counts.get(extended, [1]))
    return Workers(count, extended._id_in_cluster if count > 1 else 0)


def all_workers() -> Workers:
    for extended, counts in _device_counts.items():
        return Workers(len(counts), extended._id_in_cluster)
    raise SparkTFError(
        "This dataset is one worker's share, and no strategy joins the workers yet. "
        "Create the MultiWorkerMirroredStrategy first, or pass shard=(0, 1) to read all rows."
    )


def install() -> None:
    @replace(Patch.LOCAL_DEVICES)
    def local_devices(
        stock: Stock, extended: MirroredExtended, resolver: object, worker_device: str
    ) -> tuple[tuple[str, ...], str]:
        devices, kind = stock(extended, resolver, worker_device)
        if kind == "CPU":
            cpu = tf.config.list_physical_devices("CPU")[0]
            count = len(tf.config.get_logical_device_configuration(cpu) or [None])
            devices = tuple(f"{worker_device}/device:CPU:{at}" for at in range(count))
        return devices, kind

    @replace(Patch.JOIN_WORKERS)
    def join(stock: Stock, extended: MirroredExtended, resolver: object) -> None:
        stock(extended, resolver)
        workers = Workers(extended._num_workers, extended._id_in_cluster)
        counts = _device_counts[extended] = workers.each(len(extended.worker_devices), "devices")
        if len(set(counts)) > 1:
            _allow_uneven_workers()
            _regroup(extended, sum(counts))


@functools.cache
def _allow_uneven_workers() -> None:
    @replace(Patch.UNEVEN_COUNT)
    def replicas(stock: Stock, extended: MirroredExtended) -> int:
        return sum(_device_counts[extended]) if extended in _device_counts else stock(extended)

    @replace(Patch.UNEVEN_ID)
    def replica_id(stock: Stock, extended: MirroredExtended, replica_id: int) -> int:
        if extended not in _device_counts:
            return stock(extended, replica_id)
        return sum(_device_counts[extended][: extended._id_in_cluster]) + replica_id

    @replace(Patch.UNEVEN_LOCAL_ID)
    def local_replica_id(stock: Stock, extended: MirroredExtended, replica_id: int) -> int:
        return replica_id - extended._get_replica_id_in_sync_group(0)

    @replace(Patch.UNEVEN_REDUCE)
    def reduce_to(
        stock: Stock,
        extended: MirroredExtended,
        reduce_op: tf.distribute.ReduceOp,
        value: tf.Tensor | tf.distribute.DistributedValues,
        destinations: object,
        options: object,
    ) -> Mirrored:
        is_many = isinstance(value, tf.distribute.DistributedValues)
        parts = list(value.values) if is_many else [value]
        is_even = len(set(_device_counts.get(extended, ()))) < 2
        if is_even or isinstance(value, Mirrored) or isinstance(parts[0], tf.IndexedSlices):
            return stock(extended, reduce_op, value, destinations, options)
        total = tf.add_n([tf.convert_to_tensor(part) for part in parts])
        if reduce_op == tf.distribute.ReduceOp.MEAN:
            total *= len(extended.worker_devices) / len(parts) / sum(_device_counts[extended])
        hosts = extended._host_cross_device_ops
        return hosts.reduce(tf.distribute.ReduceOp.SUM, total, destinations)


def _regroup(extended: MirroredExtended, replicas: int) -> None:
    """For uneven workers, which TensorFlow would give different group sizes and keys."""
    devices, options = extended.worker_devices, extended._communication_options
    extended._collective_keys = CollectiveKeys(1 << 20)
    ops = CollectiveAllReduce(devices, len(devices), options, CollectiveKeys(1 << 21))
    for sized in (ops, *ops._launchers):
        sized._group_size = replicas
    extended._cross_device_ops = ops
    extended._host_cross_device_ops = CollectiveAllReduce(
        [extended._worker_device], extended._num_workers, options, CollectiveKeys(1 << 22)
    )
