"""Child process: what a call of `fit` trains, so that a checkpoint resumes only the same."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf._checkpoints._model_spec import Facts
from sparktf._checkpoints._settings import Fact, RowFacts, Training, callback_settings
from sparktf._checkpoints._variables import besides, read_rows, read_variable
from sparktf._checkpoints._warm_start import WarmStart
from sparktf._compat._flavour import BatchSource, Examples, KerasFlavour, Model, Tensors
from sparktf._models._pickling import pickle_digest, to_bytes
from sparktf._train_state import shards_of
from sparktf._training.loop._call import Steps
from sparktf._training.loop._inputs import InputData, has_rows, of_arrays
from sparktf._training.loop._pipelines import pipeline_identity
from sparktf._training.step._digest import NotKnown, digest_of_function, digest_of_parts
from sparktf._training.workers._scope import is_total
from sparktf._training.workers._workers import Workers, from_each
from sparktf.io._parquet._source import ParquetSource
from sparktf.io._reading._contents import Digest, digest_of, digest_of_rows, start_digest
from sparktf.io._reading._pipeline import converter_datasets, pipeline_stages
from sparktf.io._reading._reader import WIDE_COLUMNS
from sparktf.io._reading._rows import Rows

_MOST_RATES = 1000
_FRAMEWORKS = ("keras.", "tf_keras.", "tensorflow.")
_LIBRARIES = (*_FRAMEWORKS, "mlflow.")


def inputs(
    keras: KerasFlavour,
    model: Model,
    data: InputData,
    source: BatchSource,
    given: Mapping[str, Any],
) -> list[InputData]:
    """Those of training, and of validation if there is any, which Keras has not looked at yet."""
    if data.arrays is None and has_rows(source.examples.x):  # in whichever order Keras takes them
        data = of_arrays(
            keras, model, source.examples, source.batch_size, data.limit, source.class_weight
        )
    held_out = given["validation_data"]
    if held_out is not None:
        parts = tuple(held_out) if isinstance(held_out, list) else held_out
        valid = Examples(*keras.api.utils.unpack_x_y_sample_weight(parts))
    elif given["validation_split"]:
        examples = Examples(given["x"], given["y"], given["sample_weight"])
        valid = keras.split(examples, given["validation_split"])[1]
    else:
        return [data]
    if has_rows(valid.x):
        size = given["validation_batch_size"] or given["batch_size"]
        return [data, of_arrays(keras, model, valid, size, given["validation_steps"])]
    if isinstance(valid.x, tf.data.Dataset):
        return [data, InputData(valid.x)]
    unread = tf.data.Dataset.from_generator(list, output_signature=tf.TensorSpec([]))
    return [data, InputData(unread)]  # looking at a generator would use up its first batches


def record(
    keras: KerasFlavour,
    model: Model,
    described: Sequence[Fact],
    steps: Steps,
    inputs: Sequence[InputData],
    given: Mapping[str, Any],
    warm_start: WarmStart | None,
) -> Training:
    """`inputs` are those of training, and of validation if there is any."""
    data, workers = inputs[0], steps.workers
    settings = {fact.key: (fact.subject, fact.value) for fact in described}
    settings |= _data_settings(data, given)
    origins = [origin for one in inputs for origin in _origins(one)]
    for origin in origins:
        start_digest(origin.epochs)
    proof, doubts = _proof(steps, inputs)
    callbacks = tf.nest.flatten(getattr(given["callbacks"], "callbacks", given["callbacks"]) or [])
    proof |= {fact.key: (fact.subject, fact.value) for fact in callback_settings(keras, callbacks)}
    proof |= _scheduled_rates(keras, model, callbacks, given["epochs"])
    for name in (
        "shuffle",
        "initial_epoch",
        "steps_per_epoch",
        "validation_steps",
        "validation_freq",
    ):
        proof[name] = name, str(given[name])
    if warm_start is not None:
        proof["warm_start"] = "warm_start", warm_start.identity
    return Training(
        settings,
        from_each(workers, proof, "proof")[0],
        doubts,
        from_each(workers, _of_own_callbacks(callbacks), "callbacks")[0],
        _summaries(workers, [*keras.weights(model), *steps.variables()], keras.other_state(model)),
        functools.cache(functools.partial(_row_facts, workers, inputs)),
        has_fixed_rows=all(isinstance(_source(origin), ParquetSource) for origin in origins)
        and not any(next(_held_in_memory(one), None) for one in inputs),
        is_wide=any(len(_source(origin).schema) > WIDE_COLUMNS for origin in _origins(data)),
        epochs=given["epochs"],
    )


def _origins(data: InputData) -> list[Any]:
    return [origin for origin in converter_datasets(data.dataset) if origin.epochs]


def _source(origin: Any) -> Any:
    return origin.epochs.shares[0].reader.arguments[0]


def _data_settings(data: InputData, given: Mapping[str, Any]) -> Facts:
    weights = given["class_weight"] and {
        int(c): float(w) for c, w in sorted(given["class_weight"].items())
    }
    settings = {"batch_size": data.batch_size, "class_weight": weights}
    if not data.own:
        settings["the number of steps in an epoch"] = given["steps_per_epoch"] or data.length
    facts = {name: (name, str(value)) for name, value in settings.items()}
    for at, origin in enumerate(_origins(data)):
        columns = list(dict.fromkeys(leaf.path[0] for leaf in origin.epochs.leaves))
        facts[f"rows {at}"] = ("the data's number of rows", str(_source(origin).rows))
        facts[f"columns {at}"] = ("the data's columns", str(columns))
        if origin.whole_batch:
            facts[f"batch {at}"] = ("the dataset's batch_size", str(origin.whole_batch))
    return facts


def _proof(steps: Steps, inputs: Sequence[InputData]) -> tuple[Facts, list[str]]:
    """The digests of the step and of the pipelines, and why any of them has none."""
    facts, doubts = {"validation": ("the digest of the validation dataset", "none")}, []
    try:
        if (traced := steps.traced()) is None:
            raise NotKnown("runs eagerly")
        facts["step"] = "the digest of the traced step", digest_of_function(traced.function)
    except NotKnown as error:
        doubts.append(f"the step {error}")
    for name, data in zip(("training", "validation"), inputs, strict=False):
        found = from_each(steps.workers, pipeline_identity(data.dataset), "pipeline")
        doubts += sorted({f"the {name} dataset {doubt}" for _, doubt in found if doubt})
        digest = digest_of_parts(sorted({digest for digest, _ in found}))
        facts[name] = f"the digest of the {name} dataset", digest
    return facts, from_each(steps.workers, doubts, "doubts")[0]


def _of_own_callbacks(callbacks: list[Any]) -> str:
    """A digest of their pickle, in which models, tensors and datasets count only by their kind."""

    def stand_in(value: object) -> str | None:
        if any(value is getattr(callback, "params", callbacks) for callback in callbacks):
            return "params"  # Keras's, which hold the number of epochs
        is_framework = any(k.__module__.startswith(_FRAMEWORKS) for k in type(value).__mro__)
        is_left_out = is_framework and id(value) not in map(id, callbacks)
        return type(value).__name__ if is_left_out or isinstance(value, (Rows, io.IOBase)) else None

    def is_own(kind: type) -> bool:
        return kind.__name__ == "LambdaCallback" or not kind.__module__.startswith(_LIBRARIES)

    try:
        return pickle_digest([c for c in callbacks if is_own(type(c))], stand_in)[:16]
    except Exception:  # what cannot be pickled equals nothing else
        return f"unknown ({uuid.uuid4().hex[:8]})"


def _scheduled_rates(keras: KerasFlavour, model: Model, callbacks: list[Any], epochs: int) -> Facts:
    """What each LearningRateScheduler would set. A copy is asked, since it may keep state."""
    facts = {}
    schedulers = [c for c in callbacks if isinstance(c, keras.api.callbacks.LearningRateScheduler)]
    for at, scheduler in enumerate(schedulers):
        with contextlib.suppress(Exception):  # its first call in training says what is wrong
            schedule = pickle.loads(to_bytes(scheduler.schedule))
            optimizer: Any = model.optimizer
            rate = float(optimizer.learning_rate.numpy())
            for epoch in range(min(epochs, _MOST_RATES)):
                try:
                    rate = float(schedule(epoch, rate))
                except TypeError:  # Keras also takes a function of the epoch alone
                    rate = float(schedule(epoch))
                facts[f"rate {at} {epoch}"] = f"the rate of epoch {epoch + 1}", f"{rate:.6g}"
    return facts


def _summaries(
    workers: Workers, variables: Sequence[tf.Variable], optimizers: Sequence[tf.Variable]
) -> list[list[float]]:
    """Two sums for each variable, which differ only by rounding on another kind of processor."""
    found = []
    for variable in besides(variables, optimizers):
        sums = np.zeros(2)
        is_read = variable.dtype.is_floating and not is_total(variable)
        if is_read and (shards_of(variable) or workers.index == 0):
            runs = read_rows(variable) if variable.shape.rank else [(0, read_variable(variable))]
            for first, rows in runs:
                values = np.nan_to_num(np.atleast_1d(rows), posinf=0, neginf=0).astype(np.float64)
                values = values.reshape(len(values), values[:1].size)
                by_row = values @ np.cos(np.arange(values.shape[1]))
                sums += by_row @ np.cos(first + np.arange(len(values))), np.vdot(values, values)
        found.append(sums)
    return workers.all_reduce(np.reshape(found, (-1, 2)), "first values").tolist()


def _row_facts(workers: Workers, inputs: Sequence[InputData], rounded: bool) -> RowFacts:
    facts, orders = {}, []
    for name, data in zip(("", "validation "), inputs[: 1 if rounded else 2], strict=False):
        found = {
            (f"digest {at}", "rows"): digest_of(origin.epochs, origin.shard_of_table[0], rounded)
            for at, origin in enumerate(_origins(data))
        }
        for at, tensors in enumerate(_held_in_memory(data)):
            found[f"arrays {at}", "arrays"] = digest_of_rows([[one] for one in tensors], rounded)
        for (key, kind), own in found.items():
            rows, order = _joined(workers, own)
            facts[name + key] = f"the digest of the {name}data's {kind}", f"{rows:016x}"
            if not name:
                orders.append(order)
    return RowFacts(facts, orders)


def _joined(workers: Workers, own: Digest) -> Digest:
    """Workers that hold the same rows count once."""
    distinct = set(map(tuple, from_each(workers, own, "digest")))
    return Digest(*(sum(parts) % 2**64 for parts in zip(*distinct, strict=True)))


def _held_in_memory(data: InputData) -> Iterator[list[Any]]:
    """The numbers in arrays and `from_tensor_slices`. Strings may be paths of temporary files."""
    stages = pipeline_stages(data.dataset, into_origins=False)
    sliced = [stage._tensors for stage in stages if type(stage).__name__ == "_TensorSliceDataset"]
    for held in [data.arrays] if data.arrays is not None else sliced:
        if numbers := list(filter(_is_numbers, tf.nest.flatten(held))):
            yield [tensor for tensor in numbers if tensor.shape[0] == numbers[0].shape[0]]


def _is_numbers(tensor: Tensors) -> bool:
    return isinstance(tensor, tf.Tensor) and (tensor.dtype.is_numeric or tensor.dtype.is_bool)
