"""Child process: summing one replica's gradients with the others', in few collectives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from sparktf.training._collectives import Channel

BUCKET_BYTES = 32 << 20


def plan_buckets(sizes: Sequence[int], limit: int = BUCKET_BYTES) -> list[list[int]]:
    """Indices by bucket, last layers first: their gradients are ready first."""
    buckets: list[list[int]] = []
    filled = limit + 1
    for index in reversed(range(len(sizes))):
        if filled + sizes[index] > limit:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += sizes[index]
    return buckets


def pack(tensors: Sequence[Any], dtype: Any = tf.float32) -> Any:
    flat = [tf.cast(tf.reshape(tensor, [-1]), dtype) for tensor in tensors]
    return tf.concat(flat, 0) if flat else tf.zeros([0], dtype)


def unpack(flat: Any, like: Sequence[Any]) -> list[Any]:
    parts = tf.split(flat, [math.prod(tensor.shape) for tensor in like]) if like else []
    return [tf.cast(tf.reshape(p, t.shape), t.dtype) for p, t in zip(parts, like, strict=True)]


class Exchange:
    """The last dense bucket has a spare seat, for values that the step computes only later."""

    def __init__(self, channel: Channel, index: int, replicas: int, live: Any) -> None:
        self._channel, self._index, self._replicas, self._live = channel, index, replicas, live
        self._seat: tuple[Any, Any, Any] | None = None  # its input, the collective, its output

    def if_live(self, tensor: Any) -> Any:
        """Zeros on a replica that has no rows of its own in this step."""
        return tf.raw_ops.Select(condition=self._live, x=tensor, y=tf.zeros_like(tensor))

    def all_reduce(self, tensor: Any) -> Any:
        """A differentiable sum over replicas."""

        def total(value: Any) -> Any:
            wide = value.dtype if value.dtype in (tf.float64, tf.int64) else tf.float32
            flat = self.if_live(pack([value], tf.int64 if value.dtype.is_integer else wide))
            summed = tf.reshape(self._channel.sum(flat), tf.shape(value))
            return tf.ensure_shape(tf.cast(summed, value.dtype), value.shape)

        return tf.custom_gradient(lambda value: (total(value), total))(tensor)

    def gradients(self, dense: Sequence[Any], sparse: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Dense gradients summed, and the slices of sparse ones side by side."""
        lengths = [self.if_live(tf.size(slices.indices)) for slices in sparse]
        # Every replica must learn the longest, and a float32 holds only 24 bits.
        mine = tf.stack([[n // 4096, n % 4096] for n in lengths])
        counters = (
            [tf.one_hot(self._index, self._replicas)[:, None, None] * tf.cast(mine, tf.float32)]
            if sparse
            else []
        )
        summed = self._sum([*counters, *dense])
        if not sparse:
            return summed, []
        counts = tf.cast(summed[0], tf.int32)
        longest = tf.reduce_max(counts[..., 0] * 4096 + counts[..., 1], axis=0)
        return summed[1:], self._gather(sparse, lengths, tf.unstack(longest))

    def _sum(self, tensors: Sequence[Any]) -> list[Any]:
        results = list(tensors)
        for dtype in (tf.float64, tf.float32):
            chosen = [
                i for i, t in enumerate(tensors) if (t.dtype == tf.float64) == (dtype == tf.float64)
            ]
            sizes = [math.prod(tensors[i].shape) * dtype.size for i in chosen]
            buckets = plan_buckets(sizes)
            for bucket in buckets:
                members = [tensors[chosen[at]] for at in bucket]
                flat = self.if_live(pack(members, dtype))
                if dtype == tf.float32 and bucket is buckets[-1]:
                    total = self._sum_with_seat(flat)
                else:
                    total = self._channel.sum(flat)
                for at, part in zip(bucket, unpack(total, members), strict=True):
                    results[chosen[at]] = part
        return results

    def _sum_with_seat(self, flat: Any) -> Any:
        seat = tf.identity(tf.compat.v1.placeholder_with_default(tf.zeros([0]), [None]))
        total, collective = self._channel.sum_and_op(tf.concat([flat, seat], 0))
        head, tail = tf.split(total, [flat.shape[0], -1])
        self._seat = seat, collective, tail
        return head

    def ride(self, flat: Any) -> Any:
        """Sum `flat` in the gradients' collective, unless it depends on their result."""
        if self._seat is None or _follows(flat.op, self._seat[1]):
            return self._channel.sum(flat)
        seat, _, tail = self._seat
        seat.op._update_input(0, flat)
        return tf.ensure_shape(tail, flat.shape)

    def _gather(
        self, sparse: Sequence[Any], lengths: Sequence[Any], longest: Sequence[Any]
    ) -> list[Any]:
        """One all-gather for all tables. It only copies bytes, so indices travel as floats."""
        parts, rooms, widths = [], [], []
        for slices, length, most in zip(sparse, lengths, longest, strict=True):
            row = math.prod(slices.values.shape[1:])
            values = tf.reshape(slices.values[:length], [length, row])
            values = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
            # Indices count from 1 here, so that padding is 0.
            indices = tf.bitcast(tf.cast(slices.indices[:length], tf.int64) + 1, tf.float32)
            words = row * values.dtype.size // 4
            block = tf.concat(
                [indices, tf.reshape(tf.bitcast(values, tf.float32), [length, words])], 1
            )
            rooms.append(_rounded_up(most))
            widths.append(words + 2)
            parts.append(tf.reshape(tf.pad(block, [[0, rooms[-1] - length], [0, 0]]), [-1]))
        rows = self._channel.gather(tf.concat(parts, 0))
        sizes = tf.stack([room * width for room, width in zip(rooms, widths, strict=True)])
        results = []
        for slices, width, part in zip(
            sparse, widths, tf.split(rows, sizes, 1, len(parts)), strict=True
        ):
            block = tf.reshape(part, [-1, width])
            indices = tf.bitcast(block[:, :2], tf.int64) - 1
            used = tf.where(indices >= 0)[:, 0]
            values = tf.gather(block, used)[:, 2:]
            if slices.dtype == tf.float64:
                values = tf.bitcast(tf.reshape(values, [-1, 2]), tf.float64)
            values = tf.reshape(tf.cast(values, slices.dtype), [-1, *slices.values.shape[1:]])
            indices = tf.cast(tf.gather(indices, used), slices.indices.dtype)
            results.append(tf.IndexedSlices(values, indices, slices.dense_shape))
        return results


def _rounded_up(count: Any) -> Any:
    """Within an eighth above `count`: each size that occurs takes a collective key for good."""
    octave = tf.cast(tf.math.log(tf.cast(count + 1, tf.float32)) / math.log(2) + 0.01, tf.int32)
    step = tf.bitwise.left_shift(1, tf.maximum(octave - 3, 0))
    return tf.maximum((count + step - 1) // step * step, 1)


def _follows(op: Any, earlier: Any) -> bool:
    """Whether `op` must run after `earlier`, by data or by the order that tf.function adds."""
    ops = op.graph.get_operations()
    after, resources = {earlier}, _resources(earlier)
    for other in ops[ops.index(earlier) + 1 :]:
        used = _resources(other)
        before = [*(source.op for source in other.inputs), *other.control_inputs]
        if used & resources or not after.isdisjoint(before):
            after.add(other)
            resources |= used
    return op in after


def _resources(op: Any) -> set[str]:
    used = {source.name for source in op.inputs if source.dtype == tf.resource}
    return used or ({""} if op.op_def.is_stateful else set())
