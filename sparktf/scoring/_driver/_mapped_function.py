"""Driver: a function that was mapped over a training dataset, as a graph of its features alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf._training.workers._batches import rows_of
from sparktf.errors import DataError
from sparktf.io._schema import _tensors

_LABEL_TYPES = (tf.int64, tf.float32, tf.string, tf.int32)


@dataclass(frozen=True)
class Form:
    """`function` takes a structure of `specs`, which has only the columns that it uses."""

    function: Callable[[Any], Any]
    specs: Any
    is_random: bool
    is_per_row: bool = False

    def output_specs(self) -> Any:
        return _specs_of(self.function, self.specs)


def of_batches(fn: Callable[..., Any], specs: Any) -> Form:
    """The label's type is not known, so each is tried. What is computed from it is cut away."""
    errors = []
    for dtype in _LABEL_TYPES:
        labels: list[tuple[str, tf.Tensor]] = []
        try:
            return _trace(fn, specs, dtype, labels)
        except DataError:
            raise
        except Exception as error:
            errors.append(error)
            if not labels:
                break
    raise errors[0]


def of_rows(fn: Callable[..., Any], specs: Any) -> Form:
    """For a function that was mapped after `unbatch`."""
    first = _specs_of(lambda x: tf.nest.map_structure(lambda tensor: tensor[0], x), specs)
    one = of_batches(fn, first)
    outputs = one.output_specs()
    used = {name: specs[name] for name in one.specs} if isinstance(specs, Mapping) else specs

    def function(x: Any) -> Any:
        return tf.map_fn(one.function, x, fn_output_signature=outputs)

    return Form(function, used, one.is_random, is_per_row=True)


def has_two_meanings(fn: Callable[..., Any], form: Form) -> bool:
    """Whether `fn` gives a made-up row another result than it gives a batch of that row."""
    try:
        row = tf.nest.map_structure(lambda spec: _tensors.made_up(spec)[:1], form.specs)
        found = [_components(one.function(row)) for one in (form, of_rows(fn, form.specs))]
    except Exception:  # it takes only batches, or only real rows
        return False
    return not form.is_random and any(
        one.shape == other.shape and not _are_close(one.numpy(), other.numpy())
        for one, other in zip(*found, strict=False)
    )


def _are_close(one: Any, other: Any) -> bool:
    if one.dtype.kind != "f":
        return np.array_equal(one, other)
    return np.allclose(one, other, rtol=1e-3, atol=1e-5, equal_nan=True)


def build_layers(fn: Callable[..., Any], specs: Any) -> None:
    def call(x: Any) -> None:
        _call(getattr(fn, "python_function", fn), x, lambda name: tf.zeros([rows_of(x)], tf.int64))

    _tensors.build_layers(call, [specs])


def _call(fn: Callable[..., Any], x: Any, label: Callable[[str], tf.Tensor]) -> Any:
    if isinstance(x, Mapping):
        x = _Columns(tf.nest.map_structure(lambda tensor: tensor, x))
        x.label = label
    others = [label("the label") for _ in range(_tensors.required_arguments(fn) - 1)]
    result = _tensors.converted(fn)(x, *others)
    # As `fit` takes a tuple: the features, the label and the weight.
    return _plain(result[0] if type(result) is tuple else result)


def _specs_of(function: Callable[[Any], Any], specs: Any) -> Any:
    traced = tf.function(function, autograph=False).get_concrete_function(specs)
    return tf.nest.map_structure(tf.type_spec_from_value, traced.structured_outputs)


class _Columns(dict[str, Any]):
    """A column that the scored rows lack is taken for a label."""

    label: Callable[[str], tf.Tensor]

    def __missing__(self, name: str) -> tf.Tensor:
        return self.label(f"the column {name!r}")

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(name, *default) if default or name in self else self[name]


def _trace(
    fn: Callable[..., Any], specs: Any, dtype: tf.DType, labels: list[tuple[str, tf.Tensor]]
) -> Form:
    fn = getattr(fn, "python_function", fn)
    found = {}

    def label(name: str) -> tf.Tensor:
        labels.append((name, tf.compat.v1.placeholder(dtype)))
        return labels[-1][1]

    def call(*components: tf.Tensor) -> list[tf.Tensor]:
        x = found["x"] = tf.nest.pack_sequence_as(specs, components, expand_composites=True)
        found["features"] = _call(fn, x, label)
        return _components(found["features"])

    whole = tf.compat.v1.wrap_function(call, _components(specs))
    x, features = found["x"], found["features"]
    needed = _needed_ops(tensor.op for tensor in _components(features))
    for name, tensor in labels:
        if tensor.op in needed:
            raise DataError(f"preprocess makes the features from {name}, which score() lacks.")
    if isinstance(x, Mapping):
        x = {
            name: part for name, part in x.items() if any(t.op in needed for t in _components(part))
        }
        specs = {name: specs[name] for name in x}
    pruned = whole.prune(_components(x), _components(features))
    structure = tf.nest.map_structure(tf.type_spec_from_value, features)

    def function(given: Any) -> Any:
        outputs = pruned(*_components(given))
        return tf.nest.pack_sequence_as(structure, outputs, expand_composites=True)

    return Form(function, specs, _draws_random_numbers(pruned))


def _components(structure: Any) -> list[Any]:
    return tf.nest.flatten(structure, expand_composites=True)


def _plain(features: Any) -> Any:
    if isinstance(features, Mapping):
        return {name: _plain(part) for name, part in features.items()}
    return features


def _needed_ops(last: Iterable[tf.Operation]) -> set[tf.Operation]:
    needed, stack = set(), list(last)
    while stack:
        if (op := stack.pop()) not in needed:
            needed.add(op)
            stack += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return needed


def op_types(function: Any) -> set[str]:
    graph = function.graph.as_graph_def()
    inner = (node for called in graph.library.function for node in called.node_def)
    return {node.op for node in (*graph.node, *inner)}


def _draws_random_numbers(function: Any) -> bool:
    return any("Random" in kind for kind in op_types(function))
