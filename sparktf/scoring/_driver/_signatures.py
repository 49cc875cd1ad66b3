"""Driver: the SavedModel of an export, whose signatures do what `score` does."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from sparktf._platform import devices, quiet
from sparktf._training.workers._batches import rows_of
from sparktf.errors import DataError
from sparktf.io._schema._columns import Leaf, require_fill
from sparktf.io._schema._features import fills_of, lengths_of
from sparktf.io._schema._names import find_columns
from sparktf.io._schema._tensors import padded
from sparktf.scoring._driver._examples import Examples, require
from sparktf.scoring._serving._binding import Binding
from sparktf.scoring._serving._endpoint import Endpoint, conformed
from sparktf.scoring._serving._feeding import Feed, column_type, leaf_of
from sparktf.scoring._serving._servable import DEFAULT_OUTPUT


@dataclass(frozen=True)
class _Source:
    """A column, or a field of one, as one of the model's inputs reads it."""

    name: str  # in the signatures
    leaf: Leaf
    kind: pa.DataType
    fill: Any
    is_guessed: bool


def _sources(feed: Feed, names: Sequence[str], fill: Any) -> list[_Source]:
    given, found = feed.input, []
    dims = list((None,) if given.dims is None else given.dims)
    while dims and dims[-1] == 1 and len(dims) > (len(lengths_of(feed.pad)) if feed.pad else 0):
        dims.pop()  # Keras adds that axis to a scalar
    levels = 0 if len(feed.columns) > 1 else len(dims)
    for column in (names[at] for at in feed.columns):
        own = fill.get(column) if isinstance(fill, dict) else fill
        for field in feed.fields:
            own = own.get(field) if isinstance(own, dict) else own
        name, kind = ".".join([column, *feed.fields]), column_type(given.dtype, levels, own)
        if isinstance(fill, dict):
            require_fill(name, kind, own)
        else:
            own = fills_of(own, {name: kind}).get(name)
        leaf = leaf_of(replace(feed, fields=()), name, kind)
        found.append(_Source(name, leaf, kind, own, given.guessed))
    return found


def _spec(sources: Sequence[_Source]) -> tf.TensorSpec:
    """Of one name. Where it feeds inputs of several types, it has the most exact one."""
    leaves = sorted((one.leaf for one in sources), key=lambda leaf: "float" in leaf.dtype)
    return tf.TensorSpec([None, *leaves[0].dims], leaves[0].dtype, _op_name(sources[0].name))


def _op_name(name: str) -> str:
    """TensorFlow takes only such a name for a signature's argument."""
    return re.sub(r"^(?=_|$)", "arg_", re.sub(r"[^A-Za-z0-9_]", "_", name))


def _rename_inputs(folder: str, names: Sequence[str]) -> None:
    """A server reads the names from the signature's definition, where they may be any text."""
    path = Path(folder, "saved_model.pb")
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    inputs = saved.meta_graphs[0].signature_def["serving_default"].inputs
    for name in names:
        if name != _op_name(name):
            inputs[name].CopyFrom(inputs[_op_name(name)])
            del inputs[_op_name(name)]
    path.write_bytes(saved.SerializeToString())


class _Scorer:
    def __init__(self, binding: Binding, sources: Sequence[Sequence[_Source]]) -> None:
        servables = filter(None, (binding.preprocess, binding.model))
        self.endpoints = [Endpoint(one.archive, one.endpoint) for one in servables]
        self._binding, self._sources = binding, sources
        outputs = tf.nest.flatten(self.endpoints[-1].function.structured_outputs)
        if any(isinstance(one, (tf.RaggedTensor, tf.RaggedTensorSpec)) for one in outputs):
            raise DataError(
                "The model gives a ragged output, which a signature cannot. Pad it in the model."
            )

    def __call__(self, read: Callable[[_Source], Any]) -> dict[str, tf.Tensor]:
        binding, tensors = self._binding, []
        for own in self._sources:
            parts = [_padded(read(one), one) for one in own]
            tensors.append(tf.stack(parts, 1) if len(parts) > 1 else parts[0])
        differ_in_length = any(
            isinstance(tensor, tf.RaggedTensor) and not isinstance(spec, tf.RaggedTensorSpec)
            for tensor, spec in zip(tensors, self.endpoints[0].specs, strict=True)
        )
        copies = binding.model.fixed_batch or (2 if self.endpoints[-1].has_open_rank else 0)
        if not (copies or differ_in_length or binding.first.fixed_batch):
            return self._outputs(tensors)

        def of_row(at: tf.Tensor) -> dict[str, tf.Tensor]:
            rows = [tf.gather(tensor, tf.fill([copies or 1], at)) for tensor in tensors]
            return {name: output[0] for name, output in self._outputs(rows).items()}

        one = tf.function(of_row, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32)
        )
        types = {name: output.dtype for name, output in one.structured_outputs.items()}
        return tf.map_fn(of_row, tf.range(rows_of(tensors)), fn_output_signature=types)

    def _outputs(self, tensors: Sequence[Any]) -> dict[str, tf.Tensor]:
        tensors = list(map(_as, tensors, self.endpoints[0].specs))
        for endpoint in self.endpoints:
            found = endpoint(tensors)
            tensors = list(found.values())
        outputs = {}
        for name, kind in self._binding.model.outputs:
            output = found[name] if pa.types.is_list(kind) else tf.reshape(found[name], [-1])
            outputs[name or DEFAULT_OUTPUT] = output
        return outputs


def _padded(tensor: Any, source: _Source) -> Any:
    if (pad := source.leaf.pad) is not None and not pad.truncate:
        is_ragged = isinstance(tensor, tf.RaggedTensor)
        longest = tensor.bounding_shape(out_type=tf.int32) if is_ragged else tf.shape(tensor)
        lengths = list(lengths_of(pad))
        require(longest[1:] <= lengths, f"{source.name} is longer than its padding to {lengths}.")
    return padded(tensor, source.leaf)


def _as(tensor: Any, spec: Any) -> Any:
    """The levels that `spec` takes dense must have one length."""
    levels = getattr(spec, "ragged_rank", 0)
    if isinstance(tensor, tf.RaggedTensor) and tensor.ragged_rank > levels:
        splits, inner = tensor.nested_row_splits[:levels], tensor
        for _ in splits:
            inner = inner.values
        sizes = list(spec.shape[levels + 1 :]) if spec.shape.rank == tensor.shape.rank else []
        dense = inner.to_tensor(shape=[None, *sizes] if sizes else None)
        is_whole = tf.size(dense) == tf.size(inner.flat_values)
        require(is_whole, f"An input has arrays of other lengths than {spec.shape}.")
        tensor = tf.RaggedTensor.from_nested_row_splits(dense, splits, validate=False)
    return conformed(tensor, spec)


@devices.sparing_gpu_memory()
@quiet.leaving_logging_unconfigured()
def write_signatures(
    binding: Binding, names: Sequence[str], feeds: Sequence[Feed], folder: str
) -> None:
    fill = binding.features.fill
    if isinstance(fill, dict):
        fill = dict(zip(find_columns(fill, names, ignore_case=True), fill.values(), strict=True))
    sources = [_sources(feed, names, fill) for feed in feeds]
    scorer = _Scorer(binding, sources)
    by_name: dict[str, list[_Source]] = {}
    for source in (source for own in sources for source in own):
        by_name[source.name] = [*by_name.get(source.name, []), source]

    seen: dict[str, str] = {}
    for name in by_name:
        if (other := seen.setdefault(_op_name(name).lower(), name)) != name:
            raise DataError(f"A signature cannot tell {other!r} from {name!r}. Rename one column.")

    def of_tensors(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = dict(zip(by_name, tensors, strict=True))

        def read(source: _Source) -> tf.Tensor:
            tensor = given[source.name]
            if not source.leaf.dims:  # a client may have added an axis of 1
                tensor = tf.reshape(tensor, tf.shape(tensor)[:1])
            return tf.cast(tensor, source.leaf.dtype)

        return scorer(read)

    def of_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        parsed = Examples(examples)
        return scorer(lambda s: parsed.read(s.name, s.leaf, s.kind, s.fill, s.is_guessed))

    specs = {
        "serving_default": (of_tensors, list(map(_spec, by_name.values()))),
        "examples": (of_examples, [tf.TensorSpec([None], tf.string, "examples")]),
    }
    module = tf.Module()
    module.parts = [endpoint.loaded for endpoint in scorer.endpoints]
    signatures = {
        key: tf.function(function, own, autograph=False) for key, (function, own) in specs.items()
    }
    tf.saved_model.save(module, folder, signatures)
    _rename_inputs(folder, list(by_name))
