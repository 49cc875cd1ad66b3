"""Driver: `preprocess=` as a SavedModel of its own, whose outputs are the model's inputs."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf._platform import devices, quiet, storage
from sparktf.errors import DataError
from sparktf.scoring._driver import _export, _mapped_function
from sparktf.scoring._driver._mapped_function import MADE_UP_ROWS, Features, made_up
from sparktf.scoring._serving import OWN_ENDPOINT, ModelInput, Servable, describe_inputs, zip_files


@devices.sparing_gpu_memory()
@quiet.leaving_logging_unconfigured()
def with_preprocessing(
    fn: Callable[..., Any], candidates: Iterable[Any], model: Any, **loading: Any
) -> tuple[Servable, Servable, Any]:
    """The model, the function that feeds it, and the one of the `candidates` specs that fits."""
    failures: list[Exception] = []
    forms = list(_forms(fn, list(candidates), failures))
    if forms:
        given = [form.output_specs() for form in forms]
        servable = _export.to_servable(model, from_columns=lambda built_on: given, **loading)
        traced, failures = failures, []
        for form in forms:
            try:
                feed = _feeding(form, servable.inputs)
            except DataError as error:
                failures.append(error)
                continue
            _require_same_alone(form)
            return servable, _exported(feed, form.specs), form.specs
        failures += traced
    if ours := [error for error in failures if isinstance(error, DataError)]:
        raise ours[0]
    raise DataError(
        "preprocess can be called neither on a batch of these columns nor on one row: "
        f"{_last_line(failures[0])}\nPass inputs= the columns that dataset() had as features."
    ) from failures[0]


def _last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{lines[-1].strip() if 'in user code' in lines[0] else repr(error)}"[:400]


def _forms(
    fn: Callable[..., Any], candidates: Sequence[Any], failures: list[Exception]
) -> Iterator[Features]:
    """A converter gives batches, so a function that can take those is taken to."""
    _mapped_function.build_layers(fn, candidates[0])
    for make in (_mapped_function.of_batches, _mapped_function.of_rows):
        for specs in candidates:
            try:
                form = make(fn, specs)
                _require_batches(form)
            except Exception as error:
                failures.append(error)
            else:
                yield form


def _tried(form: Features, rows: slice) -> list[Any]:
    """The dense outputs for some made-up rows. None are known where those fail, as images do."""

    def part(spec: Any) -> Any:
        return made_up(spec)[rows]

    try:
        found = tf.nest.flatten(form.function(tf.nest.map_structure(part, form.specs)))
    except (tf.errors.OpError, ValueError, TypeError):
        return []
    return [tensor.numpy() for tensor in found if isinstance(tensor, tf.Tensor)]


def _require_batches(form: Features) -> None:
    shapes = [spec.shape for spec in tf.nest.flatten(form.output_specs())]
    is_fixed = any(shape.rank is not None and shape[:1].is_fully_defined() for shape in shapes)
    if is_fixed or any(found.shape[:1] != (MADE_UP_ROWS,) for found in _tried(form, slice(None))):
        raise ValueError("it does not give one row for each row")


def _require_same_alone(form: Features) -> None:
    if form.is_random:
        logging.getLogger("sparktf").warning(
            "preprocess draws random numbers, so the outputs will vary. Leave augmentation out."
        )
    elif not form.is_per_row:
        for together, alone in zip(_tried(form, slice(None)), _tried(form, slice(1)), strict=False):
            if together[:1].shape == alone.shape and not _is_close(together[:1], alone):
                raise DataError(
                    "What preprocess makes of a row depends on the other rows of its batch.\n"
                    "Give its reductions an axis. If it is for one row, wrap it in tf.map_fn."
                )


def _is_close(one: Any, other: Any) -> bool:
    if one.dtype.kind != "f":
        return np.array_equal(one, other)
    return np.allclose(one, other, rtol=1e-2, atol=1e-5, equal_nan=True)


def _feeding(form: Features, inputs: Sequence[ModelInput]) -> Any:
    def feed(x: Any) -> dict[str, Any]:
        parts = _picked(form.function(x), inputs)
        return {
            f"{at:06d}": _fitted(*pair) for at, pair in enumerate(zip(parts, inputs, strict=True))
        }

    function = tf.function(feed, [_export.with_plain_names(form.specs)], autograph=False)
    function.get_concrete_function()
    return function


def _picked(features: Any, inputs: Sequence[ModelInput]) -> list[Any]:
    flat = tf.nest.flatten(features)
    if isinstance(features, Mapping) and not len(flat) == len(inputs) == 1:
        flat = []
        for given in inputs:
            part: Any = features
            for key in given.keys:
                part = part.get(key) if isinstance(part, Mapping) else None
            flat += [part] * tf.is_tensor(part)
    if len(flat) != len(inputs):
        found = list(features) if isinstance(features, Mapping) else f"{len(flat)} tensors"
        raise DataError(
            f"The model takes {', '.join(map(str, inputs))}, and preprocess gives {found}."
        )
    return flat


def _fitted(tensor: Any, given: ModelInput) -> Any:
    """With the type and the last axis of 1 that Keras would give it in training."""
    shape = tf.TensorShape(None if given.dims is None else [None, *given.dims])
    is_dense, rank = isinstance(tensor, tf.Tensor), tensor.shape.rank
    if is_dense and None not in (rank, shape.rank):
        if shape.rank == rank + 1 and shape[-1] == 1:
            tensor = tensor[..., None]
        elif rank == shape.rank + 1 and tensor.shape[-1] == 1:
            tensor = tensor[..., 0]
    form = (getattr(tensor, "ragged_rank", 0), isinstance(tensor, tf.SparseTensor))
    if (
        form != (given.ragged_rank, given.sparse)
        or (tensor.dtype == tf.string) != (given.dtype == "string")
        or not shape.is_compatible_with(tensor.shape)
    ):
        raise DataError(
            f"The model expects {given}, and preprocess gives {tf.type_spec_from_value(tensor)}."
        )
    tensor = tf.cast(tensor, given.dtype)
    return tf.ensure_shape(tensor, shape) if is_dense else tensor


def _exported(function: Any, specs: Any) -> Servable:
    traced, module = function.get_concrete_function(), tf.Module()
    _export.require_no_python(traced, "preprocess")
    setattr(module, OWN_ENDPOINT, function)
    owners = [getattr(handle, "_parent_trackable", None) for handle in traced.captured_inputs]
    module.used = [*traced.variables, *(owner() for owner in owners if owner is not None)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            tf.saved_model.save(module, folder, signatures={})
        except (AssertionError, ValueError) as error:
            raise DataError(
                f"preprocess cannot be saved for the executors: {str(error)[:400]}\n"
                "Create and call its layers once outside the function, before you map it."
            ) from error
        archive = zip_files(folder, storage.list_files(folder))
    return Servable(archive, OWN_ENDPOINT, tuple(describe_inputs(specs)), ())
