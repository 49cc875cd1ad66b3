"""Any process with TensorFlow: one function of a SavedModel, from flat tensors to Arrow."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import pyarrow as pa
import tensorflow as tf

from sparktf._models._notes import IN_SAVED_MODEL
from sparktf.errors import DataError, SparkTFError
from sparktf.io._schema._feature_specs import from_json
from sparktf.io._schema._from_tensors import arrow_type
from sparktf.scoring._serving import _servable
from sparktf.scoring._serving._servable import ModelInput, Servable

# The endpoint of the models that we export. Saved pipeline stages hold this name.
OWN_ENDPOINT = "sparktf_serve"


class Endpoint:
    def __init__(
        self, archive: bytes | memoryview, name: str | None, scratch: str | None = None
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="sparktf-model-", dir=scratch)
        try:
            _servable.unzip_files(archive, self._folder.name)
            self.loaded = _load(self._folder.name)
        finally:
            if not tf.io.gfile.glob(f"{self._folder.name}/assets/*"):  # a call may read those
                self._folder.cleanup()
        self.name, self.function, self._is_signature = self._choose(name)
        self._structure = self.function.structured_input_signature
        self.specs = [spec for spec in tf.nest.flatten(self._structure) if _is_spec(spec)]
        outputs = tf.nest.flatten(self.function.structured_outputs)
        #: As after a squeeze, which would also drop the axis of a batch of one row.
        self.has_open_rank = any(o is not None and o.shape.rank is None for o in outputs)

    def _choose(self, name: str | None) -> tuple[str, Any, bool]:
        signatures = self.loaded.signatures
        if name is None:
            known = [OWN_ENDPOINT] if hasattr(self.loaded, OWN_ENDPOINT) else list(signatures)
            name = known[0] if len(known) == 1 else "serving_default"
            if _has_parts(self._traced("serve")):  # a signature splits those into their parts
                name = "serve"
        traced = self._traced(name)
        if name in signatures and name != OWN_ENDPOINT and not _has_parts(traced):
            return name, signatures[name], True
        if traced is None:
            raise ValueError(
                f"The SavedModel has no signature {name!r}. It has {sorted(signatures)}. "
                "Pass one as signature=, or export the model with one."
            )
        return name, traced, False

    def _traced(self, name: str) -> Any:
        traces: Any = getattr(getattr(self.loaded, name, None), "concrete_functions", ())
        return traces[0] if len(traces) == 1 else None

    def __call__(self, tensors: Sequence[Any]) -> dict[str, Any]:
        stream = iter(tensors)
        args, kwargs = tf.nest.map_structure(
            lambda spec: next(stream) if _is_spec(spec) else spec, self._structure
        )
        return self._by_name(self.function(*args, **kwargs))

    def _by_name(self, result: Any) -> dict[str, Any]:
        outputs = outputs_by_name(result)
        return (
            {"": next(iter(outputs.values()))}
            if self._is_signature and len(outputs) == 1
            else outputs
        )

    @property
    def arguments(self) -> Any:
        """The specs of all inputs, in the structure that the model takes."""
        args, kwargs = self._structure
        return args[0] if len(args) == 1 and not kwargs else [*args, kwargs] if args else kwargs

    def outputs(self) -> Iterator[tuple[str, pa.DataType]]:
        specs = self._by_name(self.function.structured_outputs)
        if any(spec.shape.rank is None or None in spec.shape[1:2] for spec in specs.values()):
            specs = {**specs, **self._probed(specs)}
        for name, spec in specs.items():
            kind = arrow_type(spec, name or "The model's output")
            is_dense = not isinstance(spec, (tf.RaggedTensorSpec, tf.RaggedTensor))
            yield name, _as_text(kind.value_type if is_dense and spec.shape[1:] == [1] else kind)

    def _probed(self, specs: Mapping[str, Any]) -> dict[str, Any]:
        """The ranks that the graph leaves open, from a call on made-up rows."""
        unknown = [name for name, spec in specs.items() if spec.shape.rank is None]
        if not unknown:
            return {}

        def blank(spec: Any) -> Any:
            zeros = tf.zeros([size or 2 for size in spec.shape], spec.dtype)
            rank = getattr(spec, "ragged_rank", 0)
            if not rank:
                return (
                    tf.sparse.from_dense(zeros) if isinstance(spec, tf.SparseTensorSpec) else zeros
                )
            splits = spec.row_splits_dtype
            return tf.RaggedTensor.from_tensor(zeros, ragged_rank=rank, row_splits_dtype=splits)

        try:
            found = self([blank(spec) for spec in self.specs])
        except (tf.errors.OpError, ValueError):
            return {}
        return {n: tf.TensorSpec([None] * found[n].shape.rank, found[n].dtype) for n in unknown}


def _load(folder: str) -> Any:
    """Tokenizers use ops that TensorFlow knows only once TensorFlow Text is imported."""
    try:
        return tf.saved_model.load(folder)
    except (OSError, RuntimeError, tf.errors.NotFoundError) as error:
        if "Op type not registered" not in str(error) or not find_spec("tensorflow_text"):
            raise
    importlib.import_module("tensorflow_text")
    return tf.saved_model.load(folder)


def conformed(tensor: Any, spec: Any) -> Any:
    """`tensor` with the type of `spec`. A dense one also gets its form, and its axes of 1."""
    tensor = tensor if tensor.dtype == spec.dtype else tf.cast(tensor, spec.dtype)
    if isinstance(tensor, tf.RaggedTensor) and isinstance(spec, tf.RaggedTensorSpec):
        return tensor.with_row_splits_dtype(spec.row_splits_dtype)
    if not isinstance(tensor, tf.Tensor):
        return tensor
    if spec.shape.rank not in (None, tensor.shape.rank):
        open_sizes = iter(tf.unstack(tf.shape(tensor)[1:]))
        is_fixed = spec.shape[1:].is_fully_defined()
        sizes = [n if is_fixed or n == 1 else next(open_sizes) for n in spec.shape[1:]]
        tensor = tf.reshape(tensor, [tf.shape(tensor)[0], *sizes])
    if isinstance(spec, tf.RaggedTensorSpec):
        splits = spec.row_splits_dtype
        return tf.RaggedTensor.from_tensor(
            tensor, ragged_rank=spec.ragged_rank, row_splits_dtype=splits
        )
    return tf.sparse.from_dense(tensor) if isinstance(spec, tf.SparseTensorSpec) else tensor


def describe_archive(archive: bytes, name: str | None) -> Servable:
    return describe_endpoint(Endpoint(archive, name), archive)


def describe_endpoint(endpoint: Endpoint, archive: bytes) -> Servable:
    sizes = [spec.shape[0] for spec in endpoint.specs if spec.shape.rank]
    inputs, outputs = tuple(describe_inputs(endpoint.arguments)), tuple(endpoint.outputs())
    if not inputs or not outputs:
        raise SparkTFError(
            f"The signature {endpoint.name!r} lacks inputs or outputs. Pick another."
        )
    fixed = next(filter(None, sizes), None)
    note = _servable.member_of(archive, IN_SAVED_MODEL)
    specs = None if note is None else from_json(note)
    is_ordered = _is_ordered(endpoint.arguments)
    return Servable(archive, endpoint.name, inputs, outputs, fixed, is_ordered, specs)


def _is_ordered(structure: Any) -> bool:
    if isinstance(structure, (list, tuple)):
        return all(map(_is_ordered, structure))
    return not isinstance(structure, Mapping) or len(structure) < 2


def describe_inputs(structure: Any, keys: tuple[str, ...] = ()) -> Iterator[ModelInput]:
    """In the order of tf.nest.flatten."""
    if isinstance(structure, Mapping):
        for key in sorted(structure):
            yield from describe_inputs(structure[key], (*keys, str(key)))
    elif isinstance(structure, (list, tuple)):
        for at, part in enumerate(structure):
            for found in describe_inputs(part, keys):
                unnamed = found.keys == ("input",) and len(structure) > 1
                yield replace(found, keys=(f"input_{at + 1}",)) if unnamed else found
    elif _is_spec(structure):
        keys = keys or (getattr(structure, "name", None) or "input",)
        if structure.shape.rank == 0:
            raise DataError(
                f"The model's input {keys[0]!r} is {structure}. Scoring needs inputs "
                "whose first dimension is the batch. Wrap the model in one that has them."
            )
        dims = None if structure.shape.rank is None else tuple(structure.shape[1:])
        yield ModelInput(
            keys,
            structure.dtype.name,
            dims,
            getattr(structure, "ragged_rank", 0),
            sparse=isinstance(structure, tf.SparseTensorSpec),
        )


def outputs_by_name(result: Any, name: str = "") -> dict[str, Any]:
    """A model's outputs, flat. A lone output has the name ""."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, (list, tuple)):
        if len(result) == 1:
            return outputs_by_name(result[0], name)
        result = {(str(at) if name else f"output_{at}"): part for at, part in enumerate(result, 1)}
    if not isinstance(result, Mapping):
        return {name: result}
    found: dict[str, Any] = {}
    for key in sorted(result):
        found.update(outputs_by_name(result[key], f"{name}_{key}" if name else str(key)))
    return found


def _is_spec(value: Any) -> bool:
    return isinstance(value, tf.TypeSpec)


def _has_parts(traced: Any) -> bool:
    if traced is None:
        return False
    parts = tf.nest.flatten([traced.structured_input_signature, traced.structured_outputs])
    return any(
        isinstance(part, (tf.RaggedTensorSpec, tf.RaggedTensor, tf.SparseTensorSpec))
        for part in parts
    )


def _as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_as_text(kind.value_type))
    return pa.string() if pa.types.is_binary(kind) else kind
