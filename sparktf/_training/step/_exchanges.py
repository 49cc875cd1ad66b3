"""Child process: what replicas send each other in a step, in as few collectives as can be.

A rule asks for an exchange wherever it needs one. Once the function is written, the exchanges that
do not depend on each other form a round, and share a collective.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from sparktf import _context
from sparktf._training.step import _sizes
from sparktf._training.step._function import Definition, Function, Node, Ref, describe
from sparktf._training.step._graph import Graph, Op
from sparktf._training.step._sizes import Dims, Size
from sparktf._training.strategy import REPLICAS_KEY, instance_key_terms

BUCKET_BYTES = 32 << 20
# So that the last layers' gradients travel while the first layers' are computed.
_BUCKETS_WANTED, _SMALL_BUCKET_BYTES = 4, 4 << 20
_FEWEST_COMPRESSED = 1024  # entries of one gradient
_SMALL = 1 << 14  # words that are cheaper to send by the wrong kind of collective than by their own
_SUM, _GATHER = "AllSum", "AllGather"


@dataclass(frozen=True)
class _Request:
    words: Size  # the same on all replicas

    @property
    def usual(self) -> int:
        return _sizes.usual(self.words)


def stack(f: Function, ref: Ref, dims: Dims) -> Ref:
    """Every replica's tensor, in their order, along a new first axis."""
    # A gather only copies bytes, and float32 is the type that every device can send.
    dtype = ref.dtype
    wide = dtype if dtype.size >= 4 else tf.float32 if dtype.is_floating else tf.int32
    width = wide.size // 4
    words = f.reshape(_bitcast(f, f.cast(ref, wide), tf.float32), [-1])
    request = _Request(_sizes.product([*dims, width]))
    rows = Ref(f.add(_GATHER, [words, f.size(request.words)], {}, [tf.float32], facts=request), 0)
    shaped = f.reshape(rows, [f.replica.count, *dims, *[width] * (width > 1)])
    return f.cast(_bitcast(f, shaped, wide), dtype)


def combine(f: Function, ref: Ref, dims: Dims, reduction: str) -> Ref:
    """The reduction of every replica's tensor. `reduction` is an op such as Sum or Max."""
    count = _sizes.product(dims)
    is_double = ref.dtype == tf.float64
    if reduction != "Sum" or not ref.dtype.is_floating or (is_double and _sizes.usual(count) < 64):
        return f.op(reduction, stack(f, ref, dims), 0)
    flat = f.reshape(ref if is_double else f.cast(ref, tf.float32), [-1])
    total = Ref(f.add(_SUM, [flat, f.size(count)], {}, [flat.dtype], facts=_Request(count)), 0)
    return f.cast(f.reshape(total, dims), ref.dtype)


def _bitcast(f: Function, ref: Ref, dtype: tf.DType) -> Ref:
    return ref if ref.dtype == dtype else f.op("Bitcast", ref, type=dtype)


def is_exchange(node: Node) -> bool:
    return node.type in (_SUM, _GATHER)


def collectives(definition: Definition) -> list[Node]:
    nodes = [node for called in definition.with_called() for node in called.nodes]
    return [node for node in nodes if node.type.startswith("Collective")]


def plan_buckets(sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Indices by bucket, in order. A small one, such as a bias, never starts a bucket."""
    buckets: list[list[int]] = []
    filled, most = 0, limit + max(sizes, default=0)
    for index, size in enumerate(sizes):
        is_full = filled + size > limit and min(filled, size) > limit // 16
        if not buckets or is_full or filled > most:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += size
    return buckets


def plan_rounds(nodes: Iterable[Node]) -> list[list[Node]]:
    """Each exchange in the first round that its inputs are ready for.

    A branch that has collectives of its own takes a place in a round too.
    """
    depth: dict[Node, int] = {}
    rounds: dict[int, list[Node]] = {}
    for node in nodes:
        before = [*(ref.node for ref in node.inputs), *node.after]
        depth[node] = max((depth.get(other, 0) for other in before), default=0)
        if is_exchange(node) or any(map(collectives, node.calls)):
            depth[node] += 1
            rounds.setdefault(depth[node], []).append(node)
    return [sorted(rounds[at], key=lambda node: node.stage) for at in sorted(rounds)]


class StepFacts:
    """What a schedule needs to know of a traced step. Its ops go by their numbers."""

    def __init__(self, graph: Graph, compression: str | None) -> None:
        self.compression = compression and tf.as_dtype(compression)
        depths = dict.fromkeys(graph.arguments, 0)
        for op in graph.ops:
            depths[op] = 1 + max((depths[source.op] for source in op.inputs), default=0)
        #: How many ops must run, one after another, before each has its result.
        self.depths = {op.number: depth for op, depth in depths.items()}
        for_optimizer: dict[Op, bool] = {}
        for op in reversed(graph.ops):
            is_own = op.updates_weights and (op.is_optimizers or for_optimizer.get(op, False))
            for source in op.inputs if op.number >= 0 else ():
                for_optimizer[source.op] = is_own and for_optimizer.get(source.op, True)
        #: Those whose results go to the optimizer, and nowhere else.
        self.gradients = {op.number for op, only in for_optimizer.items() if only} - {-1}


class Schedule:
    """One replica's collectives. They run one after another, in the same order on all replicas.

    With `step`, the outermost function's last output is the seconds that it waited for them.
    """

    def __init__(self, name: str, step: StepFacts | None = None) -> None:
        self._name, self._step = name, step
        self._seconds: list[Ref] = []
        self._sites = 0
        self._last: Node | None = None
        self._sent: list[Node] = []  # in this round
        #: What is sent, which all replicas must agree on.
        self.summary: list[tuple[int, float, str, int]] = []

    def finish(self, f: Function, outputs: Sequence[Ref], effects: Sequence[Node]) -> Definition:
        """Keep the needed nodes of `f`, and replace its exchanges by collectives."""
        roots = [*(ref.node for ref in outputs), *effects]
        self._f, self._last = f, None
        for members in plan_rounds(f.needed(roots)):
            self._round([node for node in members if is_exchange(node)])
            for branch in (node for node in members if node.calls):
                self._run_next(branch)
        if self._step and f.parent is None:
            outputs = [*outputs, f.op("AddN", [f.constant(0, tf.float64), *self._seconds])]
            roots.append(outputs[-1].node)
        # The others wait for a collective, even where nothing reads this replica's outputs.
        return Definition(f, f.needed(roots), outputs, [*effects, *filter(None, [self._last])])

    def _run_next(self, node: Node) -> None:
        node.after, self._last = [*node.after, *filter(None, [self._last])], node

    def _round(self, requests: Sequence[Node]) -> None:
        inputs, self._sent = [node.inputs[0].node for node in requests], []
        gathers = [node for node in requests if node.type == _GATHER]
        sums = [node for node in requests if node.type == _SUM]
        buckets, depths = [], self._step.depths if self._step else {}
        for dtype in (tf.float64, tf.bfloat16, tf.float32):
            alike = [node for node in sums if self._type_sent(node) == dtype]
            buckets += [(bucket, dtype) for bucket in _buckets(alike, dtype, depths)]
        ordered = [*(node for bucket, _ in buckets for node in bucket), *gathers]
        self.summary += [(self._sites, n.stage, n.type, n.facts.usual) for n in ordered]
        last = buckets.pop()[0] if buckets and buckets[-1][1] == tf.float32 else []
        for bucket, dtype in buckets:
            self._reduce(bucket, [], dtype)
        self._send_last(last, gathers)
        if self._sent and self._step and self._f.parent is None:
            self._time(self._sent[-1], inputs)

    def _type_sent(self, request: Node) -> tf.DType:
        """Losses, metrics and batch statistics are never compressed."""
        step, dtype = self._step, request.dtypes[0]
        if step is None or not step.compression or int(request.stage) not in step.gradients:
            return dtype
        is_large = request.facts.usual >= _FEWEST_COMPRESSED
        return step.compression if is_large and dtype == tf.float32 else dtype

    def _time(self, received: Node, inputs: Sequence[Node]) -> None:
        """From when all is computed that a round sends, until its last collective has ended."""
        f, collective = self._f, received.inputs[0].node
        if _has_clock(f.replica.device):
            began, ended = f.op("Timestamp"), f.op("Timestamp")
            began.node.after, ended.node.after = [*inputs, collective.inputs[0].node], [collective]
            collective.after, received.after = [*collective.after, began.node], [ended.node]
            self._seconds.append(f.op("Sub", ended, began))

    def _send_last(self, last: Sequence[Node], gathers: Sequence[Node]) -> None:
        replica, words = self._f.replica, _words(gathers)
        # Between two, a gather sends the same bytes as a ring's reduce, in half the calls.
        is_pair = replica.count == 2 and "GPU" not in replica.device
        if last and not is_pair and isinstance(words, int) and words * replica.count <= _SMALL:
            self._reduce(last, gathers)
        elif is_pair or _sizes.usual(_words(last)) <= _SMALL:
            self._gather(last, gathers)
        else:
            self._reduce(last, [])
            self._gather([], gathers)

    def _reduce(
        self, sums: Sequence[Node], gathers: Sequence[Node], dtype: tf.DType = tf.float32
    ) -> None:
        """A replica's part of a gather goes byte by byte in its own row, with zeros around it."""
        f, replica = self._f, self._f.replica
        parts, width = [f.cast(node.inputs[0], dtype) for node in sums], _words(gathers)
        if gathers:
            data = _bitcast(f, f.concat([node.inputs[0] for node in gathers]), tf.uint8)
            row = f.reshape(f.cast(data, tf.float32), [1, -1])
            rows = f.pad(row, [replica.index, 0], [replica.count - replica.index - 1, 0])
            parts.append(f.reshape(rows, [-1]))
        total = self._send("CollectiveReduceV2", f.concat(parts), merge_op="Add", final_op="Id")
        rest = self._deliver(sums, total, 0)
        if gathers:
            data = f.cast(f.reshape(rest, [replica.count, width, 4]), tf.uint8)
            self._deliver(gathers, _bitcast(f, data, tf.float32), 1)

    def _gather(self, sums: Sequence[Node], gathers: Sequence[Node]) -> None:
        if not sums and not gathers:
            return
        f, replica = self._f, self._f.replica
        label = f.constant([replica.index], tf.float32)
        parts, words = [node.inputs[0] for node in [*sums, *gathers]], _words(gathers)
        if not isinstance(words, int):
            spare = f.op("Sub", rounded_up(f, f.size(words)), f.size(words))
            parts.append(f.op("Fill", f.reshape(spare, [1]), f.constant(0, tf.float32)))
        sent = self._send("CollectiveGatherV2", f.concat([*parts, label]))
        rows = f.reshape(sent, [replica.count, -1])
        sizes = f.shape([_words(sums), -1, 1])
        terms, rest, labels = f.op("SplitV", rows, sizes, 1, num_split=3).node.outputs
        self._deliver(sums, f.op("Sum", terms, 0), 0)
        # TensorFlow orders the rows by the devices' names, where task 10 precedes task 2.
        order = f.op("InvertPermutation", f.cast(f.reshape(labels, [-1]), tf.int32))
        self._deliver(gathers, f.take(rest, order), 1)

    def _deliver(self, requests: Sequence[Node], joined: Ref, axis: int) -> Ref:
        """Turn each request into its stretch of `joined`. Gives what is left over."""
        f = self._f
        sizes = f.shape([*(node.facts.words for node in requests), -1])
        *parts, rest = f.op("SplitV", joined, sizes, axis, num_split=len(requests) + 1).node.outputs
        for node, part in zip(requests, parts, strict=True):
            ref = f.cast(part, node.dtypes[0])
            node.type, node.inputs = "Identity", [ref]
            node.attrs, _ = describe("Identity", [ref.dtype], {})
        return rest

    def _send(self, kind: str, flat: Ref, **attrs: str) -> Ref:
        f, replica = self._f, self._f.replica
        self._sites += 1
        site = f"{self._name} {self._sites} {kind} {flat.dtype.name} {replica.count}"
        factor, offset, modulus, base = (f.constant(n, tf.int64) for n in instance_key_terms(site))
        mixed = f.op("AddV2", f.op("Mul", f.op("Size", flat, out_type=tf.int64), factor), offset)
        key = f.cast(f.op("AddV2", f.op("FloorMod", mixed, modulus), base), tf.int32)
        inputs = [flat, f.constant(replica.count), f.constant(REPLICAS_KEY + replica.count), key]
        hint = communication_hint(replica.device, _context.placement.shares_gpu)
        types: list[object] = [*(ref.dtype for ref in inputs), []]
        node = f.add(kind, inputs, *describe(kind, types, {"communication_hint": hint, **attrs}))
        self._run_next(node)
        received = f.op("Identity", Ref(node, 0))
        self._sent.append(received.node)
        return received


def _buckets(sums: list[Node], dtype: tf.DType, depths: Mapping[int, int]) -> list[list[Node]]:
    """In the order in which they are computed. A sum's stage is that of the op that gives it."""
    total = sum(node.facts.usual for node in sums) * dtype.size
    limit = min(max(total // _BUCKETS_WANTED, _SMALL_BUCKET_BYTES), BUCKET_BYTES)
    if total > limit:
        sums = sorted(sums, key=lambda node: depths.get(int(node.stage), 0))
    sizes = [node.facts.usual * dtype.size for node in sums]
    return [[sums[at] for at in bucket] for bucket in plan_buckets(sizes, limit)]


def _has_clock(device: str) -> bool:
    """A GPU runs behind the host, whose clock therefore says nothing about its collectives."""
    return "GPU" not in device


def communication_hint(device: str, shares_gpu: bool) -> str:
    """NCCL refuses two ranks on one card."""
    return "nccl" if "GPU" in device and not shares_gpu else "ring"


def _words(requests: Iterable[Node]) -> Size:
    return sum(node.facts.words for node in requests)


def rounded_up(f: Function, count: Ref) -> Ref:
    """Within a 64th above `count`: each size that occurs takes a collective key for good."""
    logarithm = f.op("Log1p", f.cast(count, tf.float64))
    octave = f.cast(f.op("Mul", logarithm, f.constant(1.001 / math.log(2), tf.float64)), tf.int32)
    step = f.op("LeftShift", 1, f.op("Maximum", f.op("Sub", octave, 6), 0))
    return f.op("AddV2", count, f.op("FloorMod", f.op("Neg", count), step))
