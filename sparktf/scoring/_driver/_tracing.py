"""Driver: any model as a SavedModel, so that executors need none of the user's classes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from sparktf._compat._checking import check_library
from sparktf._compat._flavour import flavour_name, without_progress
from sparktf._models import _notes
from sparktf._platform import devices, quiet, storage
from sparktf._training.step._range_checks import check_lookups
from sparktf.errors import DataError, SparkTFError
from sparktf.scoring._driver._mapped_function import op_types
from sparktf.scoring._driver._model_files import load
from sparktf.scoring._serving._endpoint import (
    OWN_ENDPOINT,
    describe_archive,
    describe_inputs,
    outputs_by_name,
)
from sparktf.scoring._serving._servable import ModelInput, Servable, zip_files

# Given the shapes that a model was built on, or None: input specs to try, the likeliest first.
Specs = Callable[[Any], Iterable[Any]]
_GUESSES = 32
_lock = threading.RLock()  # two threads may score with one model


@devices.sparing_gpu_memory()
@quiet.leaving_logging_unconfigured()
def opened(
    model: Any,
    signature: str | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    safe_mode: bool = True,
) -> Any:
    """A Servable, or a Keras model."""
    if isinstance(model, (str, os.PathLike)):
        model = load(model, custom_objects, safe_mode)
        if isinstance(model, bytes):
            try:
                return describe_archive(model, signature)
            except (OSError, tf.errors.OpError) as error:
                raise SparkTFError(f"The SavedModel cannot be loaded: {error}") from None
    if isinstance(model, Servable):
        return model
    flavour = flavour_name(model)
    if flavour is None or not hasattr(model, "trainable_weights"):
        raise TypeError(
            f"model must be a Keras model, a path or a URL, not {type(model).__name__}."
        )
    check_library(flavour)
    if signature is not None:
        raise ValueError("signature= picks a function of a SavedModel. A Keras model has only one.")
    return model


@devices.sparing_gpu_memory()
@quiet.leaving_logging_unconfigured()
def to_servable(
    model: Any, from_columns: Specs | None = None, is_preprocessed: bool = False
) -> Servable:
    """`from_columns` supplies the input types of a model that declares none."""
    if isinstance(model := opened(model), Servable):
        return model
    flavour = flavour_name(model) or "keras"
    _require_stock_predict(model, is_preprocessed)
    declared = _declared(model)
    if declared is not None:
        return _export(flavour, model, [declared])
    if not model.built and not model.weights:
        raise SparkTFError("The model has no weights yet. Fit it, or call it once, and then score.")
    found = _export(flavour, model, (from_columns or _guesses)(_built_on(model)))
    if from_columns is not None:
        return found
    return replace(found, inputs=tuple(replace(given, guessed=True) for given in found.inputs))


def _overrider(model: Any, name: str) -> type | None:
    """The class, other than Keras's own, whose method of this name the model has."""
    owner = next((kind for kind in type(model).__mro__ if name in vars(kind)), None)
    is_stock = owner is None or owner.__module__.startswith(("keras.", "tf_keras."))
    return None if is_stock else owner


def _require_stock_predict(model: Any, is_preprocessed: bool) -> None:
    """Python code around the batches cannot go to the executors."""
    for name in ("predict", "make_predict_function"):
        if (owner := _overrider(model, name)) is None:
            continue
        if not owner.__module__.startswith("keras_hub."):
            raise SparkTFError(
                f"{owner.__name__} overrides {name}, which executors cannot run, so the scores "
                "would differ from its predictions. Move that code into predict_step or call."
            )
        if getattr(model, "preprocessor", None) is not None and not is_preprocessed:
            raise SparkTFError(
                "This model's predict applies its preprocessor first. Pass that to score as "
                "preprocess=, or set model.preprocessor to None if the columns are prepared."
            )


def traced_prediction(model: Any) -> Any:
    """The concrete function of a Keras model's prediction."""
    declared = _declared(model)
    candidates = _guesses(_built_on(model)) if declared is None else [declared]
    return _first_trace(model, candidates).get_concrete_function()


def declared_inputs(model: Any) -> tuple[ModelInput, ...]:
    if isinstance(model, Servable):
        return model.inputs
    declared = _declared(model)
    return tuple(describe_inputs(getattr(declared, "specs", declared)))


def _declared(model: Any) -> Any:
    if not getattr(model, "inputs", None):
        return None

    def spec(tensor: Any) -> Any:
        shape, name = [None, *tensor.shape[1:]], tensor._keras_history[0].name
        own = getattr(tensor, "type_spec", None)
        if isinstance(own, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, own.dtype, own.ragged_rank, own.row_splits_dtype)
        if getattr(tensor, "ragged", False):
            return tf.RaggedTensorSpec(shape, tensor.dtype, tensor.ragged_rank)
        if isinstance(own, tf.SparseTensorSpec) or getattr(tensor, "sparse", False):
            return tf.SparseTensorSpec(shape, tensor.dtype)
        return tf.TensorSpec(shape, tensor.dtype, name=name)

    graph = getattr(model, "_functional", None) or model
    given = graph._inputs_struct if hasattr(graph, "_inputs_struct") else model.input
    if isinstance(given, (list, tuple)) and len(given) > 1:
        return _Listed(type(given), {t._keras_history[0].name: spec(t) for t in given})
    specs, (first, *_) = tf.nest.map_structure(spec, given), tf.nest.flatten(given)
    if not isinstance(given, Mapping) and isinstance(spec(first), tf.SparseTensorSpec):
        pack = functools.partial(tf.nest.pack_sequence_as, specs)  # such a spec has no name
        return _Listed(pack, {first._keras_history[0].name: spec(first)})
    return specs


class _Listed:
    """Inputs that a model takes as a list, and that have names all the same."""

    def __init__(self, kind: Callable[[list[Any]], Any], specs: dict[str, Any]) -> None:
        self.kind, self.specs = kind, specs


def _built_on(model: Any) -> Any:
    """The inputs that a subclassed model has seen: specs in tf-keras, and shapes in Keras 3."""
    if hasattr(model, "save_spec"):
        seen = model.save_spec()
        return tf.nest.map_structure(_any_batch, seen[0][0]) if seen and seen[0] else None
    config = model.get_build_config() or {}
    shapes = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), None)

    def convert(shape: Any) -> Any:
        if isinstance(shape, Mapping):
            return {key: convert(part) for key, part in shape.items()}
        if shape and not isinstance(shape[0], (int, type(None))):
            return [convert(part) for part in shape]
        return tf.TensorShape([None, *shape[1:]])

    return None if shapes is None else convert(shapes)


def _any_batch(spec: Any) -> Any:
    shape = [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    kind = tf.SparseTensorSpec if isinstance(spec, tf.SparseTensorSpec) else tf.TensorSpec
    return kind(shape, spec.dtype)


def _guesses(built_on: Any) -> Iterator[Any]:
    shapes = tf.nest.flatten(built_on)
    if built_on is not None and all(isinstance(shape, tf.TypeSpec) for shape in shapes):
        yield built_on
    elif built_on is not None:
        kinds = itertools.product(("float32", "string", "int64"), repeat=len(shapes))
        for dtypes in itertools.islice(kinds, _GUESSES):
            yield tf.nest.pack_sequence_as(built_on, list(map(tf.TensorSpec, shapes, dtypes)))
    raise SparkTFError(
        "This subclassed model does not say what types it takes. Use sparktf.score(), which "
        "takes them from the DataFrame, or wrap it: keras.Model(inputs, model(inputs))."
    )


def _first_trace(model: Any, candidates: Iterable[Any]) -> Any:
    failures = []
    for specs in candidates:
        try:
            with _without_cudnn(model):
                return _trace(model, specs)
        except Exception as error:
            failures.append((specs, error))
    specs, cause = failures[0]
    found = ", ".join(map(str, describe_inputs(getattr(specs, "specs", specs))))
    reason = next((line for line in str(cause).splitlines()[::-1] if "\x1b[1m" in line), cause)
    raise DataError(f"The model cannot be called on {found}: {str(reason)[:600]}") from cause


def _export(flavour: str, model: Any, candidates: Iterable[Any]) -> Servable:
    function = _first_trace(model, candidates)
    require_no_python(function.get_concrete_function(), "The model")
    keras = importlib.import_module(flavour)
    # Saving traces the function once more.
    with tempfile.TemporaryDirectory() as folder, without_progress(keras), _without_cudnn(model):
        archive = keras.export.ExportArchive()
        if model.built:
            archive.track(model)
        archive.add_endpoint(OWN_ENDPOINT, function)
        archive.write_out(folder)
        if (note := _notes.note_of(model)) is not None:
            _notes.write_beside_saved_model(folder, note)
        packed = zip_files(folder, storage.list_files(folder))
    return describe_archive(packed, OWN_ENDPOINT)


def require_no_python(traced: Any, subject: str) -> None:
    if any("PyFunc" in kind for kind in op_types(traced)):
        raise SparkTFError(
            f"{subject} calls back into Python (tf.py_function or tf.numpy_function), so it cannot "
            "be sent to executors. Write that step with TensorFlow's operations, or in Spark."
        )


@contextlib.contextmanager
def _without_cudnn(model: Any) -> Iterator[None]:
    """Beside a GPU, Keras 3 traces an LSTM or GRU to an op that a CPU cannot run.

    tf-keras traces both forms, and TensorFlow picks one where the graph runs.
    """
    with _lock:
        layers = [layer for layer in model._flatten_layers() if hasattr(layer, "use_cudnn")]
        chosen = [layer.use_cudnn for layer in layers]
        try:
            for layer in layers:
                layer.use_cudnn = False
            yield
        finally:
            for layer, before in zip(layers, chosen, strict=True):
                layer.use_cudnn = before


def _trace(model: Any, specs: Any) -> Any:
    listed = specs if isinstance(specs, _Listed) else None
    if listed is not None:
        # A list of dicts keeps both the order and the names.
        specs = [{name: spec} for name, spec in listed.specs.items()]
    names = getattr(model, "output_names", None) if getattr(model, "inputs", None) else None
    has_own_step = _overrider(model, "predict_step") is not None
    keras = importlib.import_module(flavour_name(model) or "keras")

    def serve(inputs: Any) -> Any:
        if listed is not None:
            inputs = listed.kind(tf.nest.flatten(inputs))
        if has_own_step:
            result = model.predict_step(keras.utils.pack_x_y_sample_weight(inputs))
        else:
            result = model(inputs, training=False)
        if isinstance(result, (list, tuple)) and names and len(set(names)) == len(result) > 1:
            result = dict(zip(names, result, strict=True))
        check_lookups()  # an executor or a server may have a GPU
        outputs = outputs_by_name(result)
        return outputs.get("", outputs)

    function = tf.function(serve, input_signature=[with_plain_names(specs)])
    function.get_concrete_function()
    return function


def with_plain_names(specs: Any) -> Any:
    """A SavedModel refuses names that two inputs share, or that hold odd characters."""
    if isinstance(specs, tf.TensorSpec):
        return specs
    flat = [
        tf.TensorSpec(spec.shape, spec.dtype, f"input_{at}")
        if type(spec) is tf.TensorSpec
        else spec
        for at, spec in enumerate(tf.nest.flatten(specs), 1)
    ]
    return tf.nest.pack_sequence_as(specs, flat)
