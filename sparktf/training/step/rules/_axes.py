"""Child process: which axes of an op's inputs become which of its outputs.

These rules are pure. Each labels the axes as an einsum would: the entries at one place along a
label are computed from the inputs' entries at that place alone. An axis without a label is needed
whole. A label that the outputs lack is reduced over, and the outputs are then partial.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from sparktf.training.step._entries import NotKnown, dims, numbers, rank, sizes, slices
from sparktf.training.step._placements import Call, Value, replaced
from sparktf.training.step._sizes import Size

# An axis of an output may give its size in place of a label.
Labels = Sequence[str | Size | None]


@dataclass(frozen=True)
class Axes:
    inputs: Sequence[Labels]  # may stop short: the other inputs are needed whole
    outputs: Sequence[Labels]
    combine: str | None = None
    shapes: Mapping[int, Labels] = field(default_factory=dict)  # inputs that hold an output's dims
    broadcasts: bool = False  # so two axes with one label need not be of one size
    needs_a_row: bool = False  # oneDNN's kernels get the shape of an empty result wrong


Rule = Callable[[Call], Axes]
RULES: dict[str, Rule] = {}


def _rule(kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds.split(), rule))
        return rule

    return register


def _labels(count: int, name: str = "x") -> tuple[str, ...]:
    return tuple(f"{name}{at}" for at in range(count))


def _own(value: Value, *without: int) -> tuple[str | None, ...]:
    count = rank(value)
    skipped = {axis % count for axis in without} if count else set()
    return tuple(None if at in skipped else label for at, label in enumerate(_labels(count)))


def _aligned(shape: Sequence[Size], out: Labels) -> Labels:
    """The labels of an operand that is broadcast to `out`."""
    if len(shape) > len(out):
        raise NotKnown
    ends = zip(shape, out[len(out) - len(shape) :], strict=True)
    return [None if size == 1 else label for size, label in ends]


def _broadcast(shapes: Sequence[Sequence[Size]]) -> tuple[list[Labels], list[str | int]]:
    every = _labels(max(map(len, shapes)))
    inputs = [_aligned(shape, every) for shape in shapes]
    return inputs, [label if any(label in own for own in inputs) else 1 for label in every]


UNARY = """Abs Acos Acosh AsString Asin Asinh Atan Atanh Bucketize Cast Ceil CheckNumerics Cos Cosh
Digamma Elu Erf Erfc Exp Expm1 Floor Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p
LogicalNot Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign
Sqrt Square StaticRegexFullMatch StaticRegexReplace StringLength StringLower StringStrip
StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Tan Tanh"""
BINARY = """Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Div DivNoNan Equal FloorDiv FloorMod
Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mul MulNoNan NotEqual Pow
Polygamma RealDiv SquaredDifference Sub Xdivy Xlog1py Xlogy"""
_SAME_SHAPES = """AddN EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad
SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad"""
REDUCTIONS = "Sum Mean Max Min Prod All Any"


@_rule(f"{UNARY} {_SAME_SHAPES}")
def _entry_by_entry(call: Call) -> Axes:
    labels = _own(call.inputs[0])
    if any(rank(value) != len(labels) for value in call.inputs):
        raise NotKnown
    return Axes([labels] * len(call.inputs), [labels])


@_rule(f"{BINARY} SelectV2 StringJoin")
def _broadcasting(call: Call) -> Axes:
    inputs, out = _broadcast([dims(value) for value in call.inputs])
    return Axes(inputs, [out], broadcasts=True)


@_rule("Bitcast")
def _same_bits(call: Call) -> Axes:
    if call.inputs[0].dtype.size != call.op.dtypes[0].size:
        raise NotKnown
    return _entry_by_entry(call)


@_rule("Select")
def _select(call: Call) -> Axes:
    labels = _own(call.inputs[1])
    return Axes([labels[: rank(call.inputs[0])], labels, _own(call.inputs[2])], [labels])


@_rule("LookupTableFindV2")
def _look_up(call: Call) -> Axes:
    _, keys, default = call.inputs
    found = call.op.shapes[0]  # a table may have vectors for keys or for values
    if rank(default) or (found is not None and len(found) != rank(keys)):
        raise NotKnown
    return Axes([(), _own(keys)], [_own(keys)])


def _channels(call: Call) -> int:
    return 1 if call.op.attr("data_format").startswith("NC") else -1


@_rule("BiasAdd")
def _add_bias(call: Call) -> Axes:
    labels = _own(call.inputs[0])
    return Axes([labels, [labels[_channels(call)]]], [labels])


@_rule("BiasAddGrad")
def _bias_gradient(call: Call) -> Axes:
    labels = _own(call.inputs[0])
    return Axes([labels], [[labels[_channels(call)]]], "Sum")


@_rule(f"{REDUCTIONS} ArgMax ArgMin")
def _reduce(call: Call) -> Axes:
    x, kind = call.inputs[0], call.op.type
    labels = _own(x, *numbers(call.inputs[1]))
    keeps = "keep_dims" in call.op.attrs and call.op.attr("keep_dims")
    out = [label or 1 for label in labels if label or keeps]
    if kind in ("Mean", "ArgMax", "ArgMin"):
        return Axes([labels], [out])
    return Axes([_own(x)], [out], kind)


@_rule("L2Loss")
def _sum_of_squares(call: Call) -> Axes:
    return Axes([_own(call.inputs[0])], [()], "Sum")


def _unchanged(x: Value, *along: int) -> Axes:
    """For an op that keeps the shape, and mixes the entries along some axes."""
    labels = _own(x, *along)
    return Axes([labels], [[label or size for label, size in zip(labels, dims(x), strict=True)]])


@_rule("Softmax LogSoftmax")
def _softmax(call: Call) -> Axes:
    return _unchanged(call.inputs[0], -1)


@_rule("Cumsum Cumprod ReverseV2 Roll")
def _along_axes(call: Call) -> Axes:
    return _unchanged(call.inputs[0], *numbers(call.inputs[-1]))


@_rule("MatrixBandPart")
def _band(call: Call) -> Axes:
    return _unchanged(call.inputs[0], -2, -1)


@_rule("TopKV2")
def _top_k(call: Call) -> Axes:
    labels = _own(call.inputs[0], -1)
    return Axes([labels], [(*labels[:-1], *sizes(call.inputs[1]))] * 2)


@_rule("InTopKV2")
def _in_top_k(call: Call) -> Axes:
    return Axes([("row", None), ("row",)], [("row",)])


@_rule("SparseSoftmaxCrossEntropyWithLogits SoftmaxCrossEntropyWithLogits")
def _cross_entropy(call: Call) -> Axes:
    logits, labels = map(dims, call.inputs)
    is_dense = not call.op.type.startswith("Sparse")
    if len(logits) != 2 or len(labels) != 1 + is_dense:
        raise NotKnown
    classes = logits[1] if logits[1:] == labels[1:] or not is_dense else None
    inputs = [("row", None), ("row", None)[: len(labels)]]
    return Axes(inputs, [("row",), ("row", classes)], broadcasts=is_dense)


@_rule("MatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(call: Call) -> Axes:
    names = ("transpose_a", "transpose_b") if call.op.type == "MatMul" else ("adj_x", "adj_y")
    (a, b), out = _broadcast([dims(value)[:-2] for value in call.inputs])
    left, right = (
        pair[::-1] if call.op.attr(name) else pair
        for name, pair in zip(names, ("mk", "kn"), strict=True)
    )
    return Axes([(*a, *left), (*b, *right)], [(*out, "m", "n")], "Sum", broadcasts=bool(out))


@_rule("Einsum")
def _einsum(call: Call) -> Axes:
    given, out = call.op.attr("equation").replace("...", ".").split("->")
    terms = given.split(",")
    if any(len(set(term)) < len(term) for term in (*terms, out)):  # a diagonal
        raise NotKnown
    spans = [
        dims(value)[term.index(".") :][: rank(value) - len(term) + 1] if "." in term else ()
        for term, value in zip(terms, call.inputs, strict=True)
    ]
    dots, out_dots = _broadcast(spans)

    def written(term: str, middle: Labels) -> Labels:
        before, _, behind = term.partition(".")
        return (*before, *middle, *behind)

    inputs = [written(*pair) for pair in zip(terms, dots, strict=True)]
    return Axes(inputs, [written(out, out_dots)], "Sum", broadcasts=bool(out_dots))


def _rows_first(count: int) -> Labels:
    return ("row", *[None] * (count - 1))


def _spatial_rank(call: Call) -> int:
    return 5 if "3D" in call.op.type else 4


@_rule("Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D")
def _window(call: Call) -> Axes:
    rows = _rows_first(_spatial_rank(call))
    if rank(call.inputs[0]) != len(rows):
        raise NotKnown
    return Axes([rows], [rows], needs_a_row=True)


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
@_rule("AvgPoolGrad AvgPool3DGrad")
def _window_gradient(call: Call) -> Axes:
    rows, shape = _rows_first(_spatial_rank(call)), sizes(call.inputs[0])
    if len(shape) != len(rows):
        raise NotKnown
    inputs = [*[()] * (len(call.inputs) - 1), rows]
    return Axes(inputs, [("row", *shape[1:])], shapes={0: rows}, needs_a_row=True)


@_rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(call: Call) -> Axes:
    rows = _rows_first(_spatial_rank(call))
    return Axes([rows, (), rows], [sizes(call.inputs[1])], "Sum", needs_a_row=True)


@_rule("MaxPoolGrad MaxPool3DGrad")
def _max_pool_gradient(call: Call) -> Axes:
    rows, out = _rows_first(_spatial_rank(call)), ("row", *dims(call.inputs[0])[1:])
    return Axes([rows] * 3, [out], needs_a_row=True)


@_rule("ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad")
def _resize(call: Call) -> Axes:
    return Axes([_rows_first(4)], [("row", *sizes(call.inputs[1]), dims(call.inputs[0])[3])])


@_rule("ResizeBilinearGrad")
def _resize_gradient(call: Call) -> Axes:
    return Axes([_rows_first(4)] * 2, [("row", *dims(call.inputs[1])[1:])])


@_rule("ImageProjectiveTransformV3")
def _transform_images(call: Call) -> Axes:
    images, transforms = call.inputs[:2]
    out = ("row", *sizes(call.inputs[2]), dims(images)[3])
    return Axes([_rows_first(4), _aligned(dims(transforms), ("row", None))], [out], broadcasts=True)


@_rule("Transpose")
def _transpose(call: Call) -> Axes:
    labels = _own(call.inputs[0])
    return Axes([labels], [[labels[axis] for axis in numbers(call.inputs[1])]])


def _inserted(labels: Labels, axis: int, size: Size) -> Labels:
    axis %= len(labels) + 1
    return (*labels[:axis], size, *labels[axis:])


@_rule("ExpandDims")
def _expand(call: Call) -> Axes:
    labels = _own(call.inputs[0])
    return Axes([labels], [_inserted(labels, numbers(call.inputs[1])[0], 1)])


@_rule("Squeeze")
def _squeeze(call: Call) -> Axes:
    # Without axes it drops whichever have one entry, and a replica may have one row.
    if not call.op.attr("squeeze_dims"):
        raise NotKnown
    labels = _own(call.inputs[0], *call.op.attr("squeeze_dims"))
    return Axes([labels], [[label for label in labels if label]])


@_rule("Pack")
def _stack(call: Call) -> Axes:
    inputs = _entry_by_entry(call).inputs
    return Axes(inputs, [_inserted(inputs[0], call.op.attr("axis"), len(inputs))])


@_rule("Unpack")
def _unstack(call: Call) -> Axes:
    labels = _own(call.inputs[0], call.op.attr("axis"))
    return Axes([labels], [[label for label in labels if label]] * len(call.op.dtypes))


@_rule("ConcatV2")
def _concatenate(call: Call) -> Axes:
    *parts, axis = call.inputs
    at, total = numbers(axis)[0], sum(dims(part)[numbers(axis)[0]] for part in parts)
    labels = _own(parts[0], at)
    return Axes([_own(part, at) for part in parts], [[label or total for label in labels]])


@_rule("Split SplitV")
def _split(call: Call) -> Axes:
    x, axis = call.inputs[::-1] if call.op.type == "Split" else call.inputs[::2]
    labels = _own(x, *numbers(axis))
    return Axes(
        [(), labels] if call.op.type == "Split" else [labels], [labels] * len(call.op.dtypes)
    )


def _subscripted(call: Call, shape: Sequence[Size]) -> tuple[Labels, Labels]:
    """The labels of a tensor of `shape`, and those of its strided slice."""
    items = slices(call.op, *map(sizes, call.inputs[1:4]))
    taken = sum(item is not None and item is not ... for item in items)
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None, None, 1)] * (len(shape) - taken)
    before: list[str | None] = []
    behind: list[str | Size | None] = []
    for item in items:
        if item is None:
            behind.append(1)
            continue
        size, is_stretch = shape[len(before)], isinstance(item, slice)
        is_all = is_stretch and item.start in (None, 0) and item.stop in (None, size)
        before.append(f"x{len(before)}" if is_all and item.step == 1 else None)
        behind += [before[-1] or (size if item == slice(None, None, -1) else None)] * is_stretch
    return before, behind


@_rule("StridedSlice")
def _strided_slice(call: Call) -> Axes:
    before, behind = _subscripted(call, dims(call.inputs[0]))
    return Axes([before], [behind])


@_rule("StridedSliceGrad")
def _strided_slice_gradient(call: Call) -> Axes:
    shape = sizes(call.inputs[0])
    before, behind = _subscripted(call, shape)
    out = [label or size for label, size in zip(before, shape, strict=True)]
    return Axes([(), (), (), (), behind], [out], shapes={0: before})


@_rule("Slice")
def _slice(call: Call) -> Axes:
    x, begin, size = call.inputs
    bounds = list(zip(_own(x), dims(x), sizes(begin), sizes(size), strict=True))
    labels = [label if at == 0 and n in (-1, full) else None for label, full, at, n in bounds]
    counts = [None if n == -1 else label for label, n in zip(labels, sizes(size), strict=True)]
    # A count that is not known now may turn out to be -1.
    out = [
        label or (full - at if n == -1 else n if isinstance(n, int) else None)
        for label, (_, full, at, n) in zip(labels, bounds, strict=True)
    ]
    return Axes([labels], [out], shapes={2: counts})


@_rule("Pad PadV2 MirrorPad")
def _pad(call: Call) -> Axes:
    x, amounts = call.inputs[0], sizes(call.inputs[1])
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    labels = [label if pair == (0, 0) else None for label, pair in zip(_own(x), pairs, strict=True)]
    out = [
        label or size + a + b for label, size, (a, b) in zip(labels, dims(x), pairs, strict=True)
    ]
    return Axes([labels], [out])


@_rule("Tile")
def _tile(call: Call) -> Axes:
    x, times = call.inputs[0], sizes(call.inputs[1])
    axes = list(zip(_own(x), dims(x), times, strict=True))
    kept = [label if n == 1 else None for label, _, n in axes]
    made = [label if size == 1 and n != 1 else None for label, size, n in axes]
    out = [a or b or size * n for a, b, (_, size, n) in zip(kept, made, axes, strict=True)]
    return Axes([kept], [out], shapes={1: made})


@_rule("BroadcastTo")
def _broadcast_to(call: Call) -> Axes:
    out = _labels(len(sizes(call.inputs[1])))
    return Axes([_aligned(dims(call.inputs[0]), out)], [out], shapes={1: out}, broadcasts=True)


@_rule("Fill")
def _fill(call: Call) -> Axes:
    out = _labels(len(sizes(call.inputs[0])))
    return Axes([], [out], shapes={0: out})


@_rule("OneHot")
def _one_hot(call: Call) -> Axes:
    labels = _own(call.inputs[0])
    return Axes([labels], [_inserted(labels, call.op.attr("axis"), sizes(call.inputs[1])[0])])


@_rule("GatherV2 ResourceGather")
def _gather(call: Call) -> Axes:
    table, indices = call.inputs[:2]
    shared, picks = call.op.attr("batch_dims"), _labels(rank(indices), "i")
    if call.op.type == "ResourceGather":
        found = call.op.shapes[0]
        if shared or found is None:
            raise NotKnown
        return Axes([(), picks], [(*picks, *found[len(picks) :])])
    axis = numbers(call.inputs[2])[0] % rank(table)
    shared += len(picks) * (shared < 0)
    labels = replaced((*picks[:shared], *_own(table)[shared:]), axis, None)
    return Axes([labels, picks], [(*labels[:axis], *picks[shared:], *labels[axis + 1 :])])


@_rule("GatherNd")
def _gather_points(call: Call) -> Axes:
    table, indices = call.inputs
    depth, picks = dims(indices)[-1], _labels(rank(indices) - 1, "i")
    if not isinstance(depth, int):
        raise NotKnown
    return Axes([(), (*picks, None)], [(*picks, *dims(table)[depth:])])


@_rule("UnsortedSegmentSum")
def _segment_sum(call: Call) -> Axes:
    data, ids, count = call.inputs
    labels = _own(data)
    return Axes([labels, labels[: rank(ids)]], [(*sizes(count), *labels[rank(ids) :])], "Sum")


@_rule("ScatterNd")
def _scatter_points(call: Call) -> Axes:
    indices, updates, shape = call.inputs
    picks = _labels(rank(indices) - 1, "i")
    if not picks:
        raise NotKnown
    inputs = [(*picks, None), (*picks, *[None] * (rank(updates) - len(picks)))]
    return Axes(inputs, [sizes(shape)], "Sum")


@_rule("DenseBincount Bincount")
def _count(call: Call) -> Axes:
    x, bins, weights = call.inputs
    is_dense = call.op.type == "DenseBincount"
    by_row = is_dense and rank(x) == 2
    labels = ("row", None) if by_row else _own(x)
    if dims(weights) not in (dims(x), (0,)) or (
        is_dense and call.op.attr("binary_output") > by_row
    ):
        raise NotKnown
    inputs = [labels, (), labels if dims(weights) == dims(x) else ()]
    return Axes(inputs, [(*["row"] * by_row, *sizes(bins))], "Sum")


@_rule("FusedBatchNormV3 FusedBatchNormGradV3")
def _normalize_channels(call: Call) -> Axes:
    """tf-keras's layer norm makes each row a channel."""
    x = call.inputs[0]
    labels = replaced([None] * rank(x), _channels(call) % rank(x), "c")
    out = [label or size for label, size in zip(labels, dims(x), strict=True)]
    if call.op.type == "FusedBatchNormGradV3":
        return Axes([labels, labels, ["c"], ["c"], ["c"]], [out, ["c"], ["c"]])
    vectors = [() if dims(value) == (0,) else ["c"] for value in call.inputs[1:]]
    return Axes([labels, *vectors], [out, *[["c"]] * 4])
