"""Child process: from a value computed on one replica's rows to its value on the whole batch.

Losses and metrics are ordinary graph code: means, sums, ratios, square roots. `estimate` re-emits
the few ops between the reductions over rows and such a value, so that the average of the result
over the replicas, weighted by their shares of the rows, is what one process would have computed.

- A mean over rows is already such an estimate, and so is whatever the rows do not affect.
- A sum or a count is divided by the replica's share.
- A linear function of estimates is an estimate.
- Any other function needs the true values, which costs a small all-reduce for each.
"""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from sparktf.errors import SparkTFError


class Kind(enum.IntEnum):
    SAME = 0  # on every replica
    COUNT = 1  # of rows, so known without asking the others
    STATISTIC = 2  # of this replica's rows
    ROWS = 3  # one value for each row, or a fixed number of them
    ITEMS = 4  # any number of values for each row: ragged, or filtered


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LINEAR = _words(
    "Add AddV2 AddN Sub Neg Identity IdentityN Cast Pack Unpack Sum Mean Reshape Squeeze "
    "ExpandDims ConcatV2 StridedSlice Slice StopGradient BroadcastTo EnsureShape CheckNumerics "
    "Transpose Cumsum"
)
_PRODUCTS = _words("Mul MulNoNan")
_QUOTIENTS = _words("RealDiv DivNoNan")
_CHOICES = _words("Select SelectV2")
_SUMS = _words("Sum L2Loss MatMul Einsum UnsortedSegmentSum Bincount DenseBincount ScatterNd")
_ELEMENTWISE = _PRODUCTS | _QUOTIENTS | _CHOICES
_ELEMENTWISE |= _words(
    "AddV2 Sub Neg Identity Cast Squeeze ExpandDims Reshape Square SquaredDifference Abs Sum Mean"
)
_MAKE_ITEMS = _words("Where Unique UniqueV2 DynamicPartition RaggedRange StringSplitV2")
_MAKE_ROWS = _words("UnsortedSegmentSum UnsortedSegmentMax RaggedTensorToTensor SparseToDense")


class WholeBatch:
    """The analysis of one replica's traced step."""

    def __init__(self, batch: Any, share: Any, all_reduce: Callable[[Any], Any]) -> None:
        self._share, self._all_reduce = share, all_reduce
        self._scale = tf.math.divide_no_nan(1.0, share)
        self._kinds: dict[Any, Kind] = {}
        self._estimates: dict[Any, Any] = {}
        for tensor in tf.nest.flatten(batch):
            for part in tf.nest.flatten(tensor, expand_composites=True):
                if part is not None:
                    self._kinds[part.ref()] = Kind.ROWS
            if isinstance(tensor, (tf.RaggedTensor, tf.SparseTensor)):
                values = getattr(tensor, "flat_values", tensor.values)
                self._kinds[values.ref()] = Kind.ITEMS

    def same(self, tensor: Any) -> Any:
        """Declare that every replica has this same value."""
        self._kinds[tensor.ref()] = Kind.SAME
        return tensor

    def kind(self, tensor: Any) -> Kind:
        if not tf.is_symbolic_tensor(tensor):
            return Kind.SAME
        for pending in _inputs_first(tensor, self._kinds):
            self._kinds[pending.ref()] = self._classify(pending)
        return self._kinds[tensor.ref()]

    def _classify(self, tensor: Any) -> Kind:
        op = tensor.op
        widest = max((self._kinds[source.ref()] for source in _sources(tensor)), default=Kind.SAME)
        if widest == Kind.SAME or op.type == "Rank":
            return Kind.SAME
        if op.type in ("Shape", "ShapeN", "Size"):
            return {Kind.ROWS: Kind.COUNT, Kind.ITEMS: Kind.STATISTIC}.get(widest, Kind.SAME)
        if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape":
            begin, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape[0]
            if begin is not None and begin[0] != 0 and -begin[0] != rank:
                return Kind.SAME
        over_all = op.type in ("Sum", "Mean") and op.inputs[1].op.type == "Range"
        if tensor.shape.is_fully_defined() or over_all or (not tensor.shape and widest < Kind.ROWS):
            return min(widest, Kind.STATISTIC)
        if op.type in _MAKE_ITEMS:
            return Kind.ITEMS
        return Kind.ROWS if op.type in _MAKE_ROWS else max(widest, Kind.ROWS)

    def estimate(self, tensor: Any, fresh: bool = False, exact: bool = True) -> Any:
        """`fresh` emits all ops anew, for a tape to record. Without `exact`, no all-reduce."""
        return _Rewrite(self, {} if fresh or not exact else self._estimates, exact).estimate(tensor)

    def contribution(self, tensor: Any) -> Any:
        """This replica's part of a sum over replicas that gives the whole batch's value."""
        if self.kind(tensor) >= Kind.ROWS:
            return tensor
        return self.estimate(tensor) * tf.cast(self._share, tensor.dtype)


class _Rewrite:
    def __init__(self, batch: WholeBatch, done: dict[Any, Any], exact: bool) -> None:
        self._batch, self._done, self._exact = batch, done, exact
        self._kind = batch.kind

    def estimate(self, tensor: Any) -> Any:
        if self._kind(tensor) == Kind.SAME or not tensor.dtype.is_floating:
            return tensor
        if tensor.ref() not in self._done:
            of_rows = self._kind(tensor) >= Kind.ROWS
            self._done[tensor.ref()] = self._rows(tensor) if of_rows else self._value(tensor)
        return self._done[tensor.ref()]

    def _true(self, tensor: Any) -> Any:
        local = self.estimate(tensor)
        if self._kind(local) != Kind.STATISTIC or not (self._exact and local.dtype.is_floating):
            return local
        key = ("true", tensor.ref())
        if key not in self._done:
            self._done[key] = self._batch._all_reduce(
                local * tf.cast(self._batch._share, local.dtype)
            )
        return self._done[key]

    def _scaled(self, tensor: Any) -> Any:
        return tensor * tf.cast(self._batch._scale, tensor.dtype)

    def _rows(self, tensor: Any) -> Any:
        """Rows may be weighted by a statistic on their way to the loss, as Keras does for masks."""
        if tensor.op.type not in _ELEMENTWISE:
            return tensor

        def operand(source: Any) -> Any:
            if self._kind(source) >= Kind.ROWS:
                return self.estimate(source)
            return source if source.shape.rank else self._true(source)

        return _emit(tensor, map(operand, tensor.op.inputs))

    def _value(self, tensor: Any) -> Any:
        op = tensor.op
        kinds = [self._kind(source) for source in op.inputs]
        if op.type == "Cast" and not op.inputs[0].dtype.is_floating:
            return tensor if op.inputs[0].dtype.is_bool else self._scaled(tensor)
        if max(kinds, default=Kind.SAME) >= Kind.ROWS:
            return self._reduction(tensor, kinds[0])
        statistics = [kind == Kind.STATISTIC for kind in kinds]
        linear = (
            op.type in _LINEAR
            or (op.type in _PRODUCTS and sum(statistics) < 2)
            or (op.type in _QUOTIENTS and not statistics[1])
            or (op.type in _CHOICES and not statistics[0])
        )
        if op.type in _CHOICES and statistics[0]:
            condition = op.inputs[0]
            if condition.op.inputs and condition.op.inputs[0].dtype.is_floating:
                condition = _emit(condition, map(self._true, condition.op.inputs))
            return _emit(tensor, [condition, *map(self.estimate, op.inputs[1:])])
        return _emit(tensor, map(self.estimate if linear else self._true, op.inputs))

    def _reduction(self, tensor: Any, over: Kind) -> Any:
        op = tensor.op
        if op.type == "Mean" and over == Kind.ITEMS and self._exact:
            total = tf.reduce_sum(op.inputs[0], op.inputs[1], op.get_attr("keep_dims"))
            count = tf.cast(tf.size(op.inputs[0]) // tf.size(total), total.dtype)
            return self._true(total) / self._true(count)
        if op.type == "Mean" or op.type in _SUMS:
            local = _emit(tensor, map(self.estimate, op.inputs))
            return local if op.type == "Mean" else self._scaled(local)
        if self._exact and op.type in ("Max", "Min", "Prod"):
            raise SparkTFError(
                f"A loss or metric takes the {op.type.lower()} over the rows of a batch "
                f"({op.name}), which workers cannot combine. Use sums and means, or one slot."
            )
        if self._exact:
            warnings.warn(
                f"sparktf cannot see how {op.name} ({op.type}) combines the rows of a batch, and "
                "takes it for a mean. If it is not one, several workers will differ from one.",
                stacklevel=1,
            )
        return tensor


def _sources(tensor: Any) -> list[Any]:
    """An op's inputs; for a value captured by a branch or a loop, the one outside."""
    if tensor.op.type != "Placeholder":
        return list(tensor.op.inputs)
    captures = getattr(tensor.graph, "captures", ())
    return [outer for outer, inner in captures if inner is tensor and tf.is_symbolic_tensor(outer)]


def _inputs_first(tensor: Any, known: Mapping[Any, Any]) -> Iterable[Any]:
    """All that `tensor` needs and `known` lacks. The caller adds each to `known` as it comes."""
    stack = [tensor]
    while stack:
        if stack[-1].ref() in known:
            stack.pop()
        elif missing := [s for s in _sources(stack[-1]) if s.ref() not in known]:
            stack += missing
        else:
            yield stack.pop()


def _emit(tensor: Any, inputs: Iterable[Any]) -> Any:
    """`tensor`'s op again on other inputs, or `tensor` itself if they are the same."""
    op, inputs = tensor.op, list(inputs)
    if all(new is old for new, old in zip(inputs, op.inputs, strict=True)):
        return tensor
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    copy = tf.compat.v1.get_default_graph().create_op(op.type, inputs, attrs=attrs)
    for new, old in zip(copy.outputs, op.outputs, strict=True):
        new.set_shape(old.shape)
    values = tuple(part for name in attrs for part in (name, copy.get_attr(name)))
    tf.__internal__.record_gradient(op.type, copy.inputs, values, copy.outputs)
    return copy.outputs[tensor.value_index]


def substitute(tensor: Any, replacement: Callable[[Any], Any], done: dict[Any, Any]) -> Any:
    """`tensor` computed anew from whatever `replacement` gives in place of a value upstream."""
    for pending in _inputs_first(tensor, done):
        new = replacement(pending)
        if new is None:
            inputs = [done[source.ref()] for source in pending.op.inputs]
            new = _emit(pending, inputs)
        done[pending.ref()] = new
    return done[tensor.ref()]
