"""Child process: making sure that all workers have traced the same step.

Every replica computes a whole value for itself, so a constant that differs between workers, such
as a seed that Python drew, would make their weights drift apart. Rank 0's constants are used.
"""

from __future__ import annotations

import json
import random
import zlib
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from sparktf._training.step._graph import Graph, Op, writes_variable
from sparktf._training.strategy import Workers
from sparktf.errors import SparkTFError

_SEEDS = ("seed", "seed2")


def is_same_everywhere(workers: Workers, found: object) -> bool:
    return len(set(workers.each(zlib.crc32(repr(found).encode()), "agree"))) == 1


def agree(workers: Workers, graph: Graph, captured: Sequence[tf.Tensor]) -> dict[int, tf.Tensor]:
    """Number the ops that shape the results, and give them rank 0's constants.

    `captured` holds a tensor or None for each of the graph's last arguments. Returns rank 0's
    tensor for each of those that differs.
    """
    ops = list(_essential(graph))
    if not is_same_everywhere(workers, [(op.type, op.dtypes, op.shapes) for op in ops]):
        raise SparkTFError(
            "The workers' steps differ in their ops or shapes. Build the same model on every "
            "worker: only printing and summaries may depend on the rank."
        )
    for number, op in enumerate(ops):
        op.number = number
        if op.is_stateful and all(name in op.attrs and not op.attr(name) for name in _SEEDS):
            op.attrs = {**op.attrs, "seed": AttrValue(i=random.SystemRandom().getrandbits(31) + 1)}
    places = [(op, name) for op in ops for name in ("value", *_SEEDS) if name in op.attrs]
    given = dict(zip(graph.arguments[::-1], reversed(range(len(captured))), strict=False))
    tensors = [given[op] for op in ops if op in given and captured[given[op]] is not None]
    own = [op.attrs[name].SerializeToString(deterministic=True) for op, name in places]
    own += [tf.io.serialize_tensor(captured[at]).numpy() for at in tensors]
    replaced = {}
    for at, data in _from_first(workers, own).items():
        if at < len(places):
            op, name = places[at]
            op.attrs = {**op.attrs, name: AttrValue.FromString(data)}
        else:
            which = tensors[at - len(places)]
            replaced[which] = tf.io.parse_tensor(data, captured[which].dtype)
    return replaced


def _from_first(workers: Workers, own: Sequence[bytes]) -> dict[int, bytes]:
    """Rank 0's entries, where some worker has another."""

    def each(data: Sequence[bytes]) -> list[list[bytes]]:
        parts = workers.gather([tf.constant(list(data), tf.string)], "agree")
        return [tf.io.parse_tensor(part, tf.string).numpy().tolist() for (part,) in parts]

    sums = [json.loads(text) for (text,) in each([json.dumps(list(map(zlib.crc32, own))).encode()])]
    differing = [at for at, found in enumerate(zip(*sums, strict=True)) if len(set(found)) > 1]
    if not differing:
        return {}
    first = each([own[at] for at in differing if workers.index == 0])[0]
    return dict(zip(differing, first, strict=True))


def _essential(graph: Graph) -> Iterator[Op]:
    """The ops that the outputs and the variables depend on, in an order set by that alone."""
    roots = [*(output.op for output in graph.outputs), *filter(writes_variable, graph.ops)]
    seen: set[Op] = set()
    while roots:
        if (op := roots.pop()) not in seen:
            seen.add(op)
            yield op
            roots += [source.op for source in op.inputs]
            for body in op.bodies:
                yield from _essential(body)
