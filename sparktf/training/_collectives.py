"""Child process: TensorFlow's collectives, among the replicas of a step or among the workers."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

# Far above the keys that tf.distribute hands out.
_WORKERS_KEY, _REPLICAS_KEY, _INSTANCE_KEYS = 1 << 28, 1 << 29, 1 << 30


def _instance_key(site: str, size: Any) -> Any:
    """The same key each step. tf.distribute takes a new one, at the cost of a round trip.

    TensorFlow ties a key to one shape, so the size is part of it.
    """
    mixed = tf.cast(size, tf.int64) * 2654435761 + zlib.crc32(site.encode())
    return tf.cast(mixed % (_INSTANCE_KEYS - 1) + _INSTANCE_KEYS, tf.int32)


@dataclass(frozen=True)
class Workers:
    """Eager collectives with one member for each process."""

    count: int = 1
    index: int = 0

    def sum(self, values: NDArray[Any], site: str) -> NDArray[Any]:
        if self.count == 1 or not values.size:
            return values
        with tf.device("CPU:0"):
            total = tf.raw_ops.CollectiveReduceV2(
                input=values.ravel(), merge_op="Add", final_op="Id", **self._keys(site, values)
            )
        return total.numpy().reshape(values.shape)

    def _keys(self, site: str, values: NDArray[Any]) -> dict[str, Any]:
        return {
            "group_size": self.count,
            "group_key": _WORKERS_KEY,
            "instance_key": _instance_key(f"{site} {values.dtype}", values.size),
            "ordering_token": [],
        }

    def each(self, number: int, site: str) -> list[int]:
        """Every worker's number, by rank."""
        slots = np.zeros(self.count, np.int64)
        slots[self.index] = number
        return self.sum(slots, site).tolist()

    def gather(self, tensors: Sequence[Any], site: str) -> list[list[bytes]]:
        """Every worker's tensors, by rank, for `tf.io.parse_tensor`. Shapes may differ."""
        parts = [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors]
        if self.count == 1:
            return [parts]
        data = struct.pack(f"<{len(parts) + 2}q", self.index, len(parts), *map(len, parts))
        data += b"".join(parts)
        size = 1 << (max(self.each(len(data), site)) - 1).bit_length()
        padded = np.frombuffer(data.ljust(size, b"\0"), np.int64)
        with tf.device("CPU:0"):
            rows = tf.raw_ops.CollectiveGatherV2(input=padded, **self._keys(f"{site} all", padded))
        found = {}
        for row in rows.numpy().reshape(self.count, -1):
            edges = np.cumsum([8 * (row[1] + 2), *row[2 : row[1] + 2]])
            found[row[0]] = [part.tobytes() for part in np.split(row.view(np.uint8), edges)[1:-1]]
        return [found[rank] for rank in range(self.count)]


@dataclass(frozen=True)
class Group:
    """All replicas of a strategy. This worker has `devices`, numbered from `first`."""

    strategy: Any
    workers: Workers
    devices: tuple[str, ...]
    first: int
    size: int


class Channel:
    """One replica's collectives within one traced step, which run in the order of the calls."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name
        self._calls = 0
        with tf.init_scope():  # a resource that the ops share orders them
            self._token = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="")

    def _keys(self, flat: Any) -> dict[str, Any]:
        self._calls += 1
        site = f"{self._name} {self._calls} {flat.dtype.name}"
        return {
            "group_size": self._group.size,
            "group_key": _REPLICAS_KEY + self._group.size,
            "instance_key": _instance_key(site, tf.size(flat)),
            "ordering_token": [self._token],
            "communication_hint": "nccl" if "GPU" in self._group.devices[0] else "ring",
        }

    def sum(self, flat: Any) -> Any:
        return self.sum_and_op(flat)[0]

    def sum_and_op(self, flat: Any) -> tuple[Any, Any]:
        """The sum, and the collective that it comes from."""
        keys = self._keys(flat)
        if self._group.size == 2 and "GPU" not in self._group.devices[0]:
            # Between two, a gather sends the same bytes as a ring's reduce, in half the calls.
            found = tf.raw_ops.CollectiveGatherV2(input=flat, **keys)
            total = tf.ensure_shape(tf.add(*tf.split(found, 2)), flat.shape)
        else:
            found = total = tf.raw_ops.CollectiveReduceV2(
                input=flat, merge_op="Add", final_op="Id", **keys
            )
        return total, found.op

    def gather(self, flat: Any) -> Any:
        """One row for each replica, in an order that is the same everywhere."""
        rows = tf.raw_ops.CollectiveGatherV2(input=flat, **self._keys(flat))
        return tf.reshape(rows, [self._group.size, -1])
