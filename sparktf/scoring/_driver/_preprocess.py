"""Driver: `preprocess=` as a SavedModel of its own, whose outputs are the model's inputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from sparktf._platform import devices, quiet, storage
from sparktf._training.step._row_use import RowUse, row_use
from sparktf._training.workers._batches import rows_of, take_rows
from sparktf.errors import DataError
from sparktf.io._schema._tensors import last_line
from sparktf.scoring._driver import _input_specs, _mapped_function, _tracing
from sparktf.scoring._driver._mapped_function import Form
from sparktf.scoring._serving._endpoint import OWN_ENDPOINT, describe_inputs
from sparktf.scoring._serving._feeding import feeds_by_name
from sparktf.scoring._serving._servable import ModelInput, Servable, zip_files


@devices.sparing_gpu_memory()
@quiet.leaving_logging_unconfigured()
def with_preprocessing(
    fn: Callable[..., Any], choices: Sequence[Sequence[Any]], model: Any
) -> tuple[Servable, Servable, Any]:
    """The model, the function that feeds it, and the specs that this function takes.

    Each of the `choices` of columns has its specs to try, of which the last has the most sizes.
    """
    failures: list[Exception] = []
    forms, for_model = itertools.tee(_forms(fn, choices, failures))
    misfits: list[Exception] = []
    if (first := next(for_model, None)) is not None:
        given = (form.output_specs() for form, _ in itertools.chain([first], for_model))
        servable = _tracing.to_servable(model, lambda built_on: given, is_preprocessed=True)
        for form, sized in forms:
            try:
                feed = _feeding(form, servable)
            except DataError as error:
                misfits.append(error)
                continue
            if (with_sizes := sized()) is not None:  # the first rows may show a misfit now
                _feeding(with_sizes, servable)
            return servable, _exported(fn, form, feed, servable.inputs), form.specs
    if ours := [error for error in misfits + failures if isinstance(error, DataError)]:
        raise ours[0]
    raise DataError(
        "preprocess can be called neither on a batch of these columns nor on one row: "
        f"{last_line(failures[0])}\nPass inputs= the columns that dataset() had as features."
    ) from failures[0]


def _forms(
    fn: Callable[..., Any], choices: Sequence[Sequence[Any]], failures: list[Exception]
) -> Iterator[tuple[Form, Callable[[], Form | None]]]:
    """Each form in which the function traces, and a way to trace it with the most sizes known.

    A converter gives batches, so a function that can take those is taken to. Ragged arrays come
    first, since they mean the same as dense ones where the lengths agree. A function that only
    hands them on ragged is given dense ones, if the model takes those.
    """

    def attempt(make: Callable[..., Form], specs: Any) -> Form | None:
        try:
            form = make(fn, specs)
            shapes = [spec.shape for spec in tf.nest.flatten(form.output_specs())]
            if any(shape.rank is not None and shape[:1].is_fully_defined() for shape in shapes):
                raise ValueError("it does not give one row for each row")
            return form
        except Exception as error:
            failures.append(error)
            return None

    def sized(make: Callable[..., Form], specs: Any, last: Any) -> Form | None:
        kinds = [list(map(type, tf.nest.flatten(one))) for one in (specs, last)]
        return attempt(make, last) if specs != last and kinds[0] == kinds[1] else None

    _mapped_function.build_layers(fn, choices[0][-1])
    for make in (_mapped_function.of_batches, _mapped_function.of_rows):
        for choice in choices:
            later = []
            for specs in {repr(one): one for one in choice}.values():
                if (form := attempt(make, specs)) is not None:
                    found = form, functools.partial(sized, make, specs, choice[-1])
                    outputs = tf.nest.flatten(form.output_specs())
                    if any(isinstance(spec, tf.RaggedTensorSpec) for spec in outputs):
                        later.append(found)
                    else:
                        yield found
            yield from later


def _feeding(form: Form, model: Servable) -> Any:
    def feed(x: Any) -> dict[str, Any]:
        parts, inputs = _picked(form.function(x), model), model.inputs
        return {
            f"{at:06d}": _fitted(*pair) for at, pair in enumerate(zip(parts, inputs, strict=True))
        }

    function = tf.function(feed, [_tracing.with_plain_names(form.specs)], autograph=False)
    function.get_concrete_function()
    return function


def _picked(features: Any, model: Servable) -> list[Any]:
    """The tensor for each input. A dict's keys are matched as a table's columns are."""
    flat = tf.nest.flatten(features)
    if isinstance(features, Mapping) and not len(flat) == len(model.inputs) == 1:
        flat = []
        with contextlib.suppress(DataError):
            names, feeds = feeds_by_name(model, None, list(features), ignore_case=False)
            for feed in feeds:
                part = _input_specs.at(features, (names[feed.columns[0]], *feed.fields))
                flat += [part] if tf.is_tensor(part) else []
    if len(flat) != len(model.inputs):
        found = list(features) if isinstance(features, Mapping) else f"{len(flat)} tensors"
        raise DataError(
            f"The model takes {', '.join(map(str, model.inputs))}, and preprocess gives {found}."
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


def _row_by_row(feed: Any, inputs: Sequence[ModelInput]) -> Any:
    """`feed` on a batch of each row alone. The model's inputs must have fixed shapes."""
    shapes = {f"{at:06d}": tf.TensorSpec(one.dims, one.dtype) for at, one in enumerate(inputs)}

    def looped(x: Any) -> Any:
        def one(at: tf.Tensor) -> Any:
            found = feed.python_function(take_rows(x, at, at + 1))
            return {key: tf.ensure_shape(found[key], [1, *shapes[key].shape])[0] for key in found}

        return tf.map_fn(one, tf.range(rows_of(x)), fn_output_signature=shapes)

    return tf.function(looped, feed.input_signature, autograph=False)


def _exported(
    fn: Callable[..., Any], form: Form, function: Any, inputs: Sequence[ModelInput]
) -> Servable:
    """It gets whole batches only where the step's rules prove that it keeps their rows apart."""
    _tracing.require_no_python(function.get_concrete_function(), "preprocess")
    if form.is_random:
        logging.getLogger("sparktf").warning(
            "preprocess draws random numbers, so the outputs will vary. Leave augmentation out."
        )
    use = RowUse.APART if form.is_per_row else row_use(function.python_function, form.specs)
    if use == RowUse.REDUCED or (
        use == RowUse.UNPROVED and _mapped_function.has_two_meanings(fn, form)
    ):
        raise DataError(
            "What preprocess makes of a row depends on the other rows of its batch.\n"
            "Give its reductions an axis. If it is for one row, wrap it in tf.map_fn."
        )
    batch_size = None
    if use == RowUse.UNPROVED:
        if any(
            one.dims is None or None in one.dims or one.sparse or one.ragged_rank for one in inputs
        ):
            batch_size = 1
        else:
            function = _row_by_row(function, inputs)
    traced, module = function.get_concrete_function(), tf.Module()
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
    return Servable(archive, OWN_ENDPOINT, tuple(describe_inputs(form.specs)), (), batch_size)
