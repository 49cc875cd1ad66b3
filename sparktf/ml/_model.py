"""Driver and child process: `KerasModel`, and what its output means."""

from __future__ import annotations

import importlib
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf._platform import dataframes
from sparktf.errors import DataError
from sparktf.io._schema._features import Features, column_names
from sparktf.io._schema._names import columns_of, has_column
from sparktf.ml import _bindings, _stages
from sparktf.ml._stages import INVALID, TASKS, ModelParams, with_accessors
from sparktf.scoring import score
from sparktf.scoring._serving._binding import Binding
from sparktf.scoring._serving._servable import Servable

_KEEP_VALUES = ("Reshape", "Squeeze", "ExpandDims", "Cast", "EnsureShape")
_LINEAR = ("BiasAdd", "MatMul", "BatchMatMulV2", "Einsum")

_NO_PROBABILITY = (
    "The model's output is not between 0 and 1, so it is no probability. End the model in a "
    'sigmoid or a softmax, give the loss from_logits=True, or set task to "raw".'
)


@dataclass(frozen=True)
class Meaning:
    classifies: bool  # what task="auto" takes it for
    from_logits: bool
    is_multi_label: bool = False  # each entry of a vector is a class of its own, with its own odds


def describe_loss(model: Any) -> dict[str, Any]:
    """In the child. Only one of Keras's own losses says what the output is."""
    from sparktf._compat._flavour import flavour_name

    keras = importlib.import_module(flavour_name(model) or "keras")
    loss = model.loss
    while isinstance(loss, (list, tuple, dict)) and len(loss) == 1:
        (loss,) = loss.values() if isinstance(loss, dict) else loss
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    kind = loss if hasattr(loss, "__name__") else type(loss)
    is_stock = kind.__module__.startswith(f"{keras.__name__}.")
    name = kind.__name__.lower() if is_stock else ""
    from_logits = getattr(loss, "from_logits", None)
    if from_logits is None and is_stock and hasattr(loss, "get_config"):
        from_logits = loss.get_config().get("from_logits")
    return {"name": name, "from_logits": bool(from_logits)}


def _meaning(model: Servable, loss: dict[str, Any], df: DataFrame, label: str) -> Meaning:
    last = _last_op(model)
    is_probability = last in ("Softmax", "Sigmoid")
    if "crossentropy" in loss["name"]:
        is_multi_label = loss["name"].startswith("binary") and last != "Softmax"
        return Meaning(True, loss["from_logits"] and not is_probability, is_multi_label)
    are_classes = are_several = False
    if (last == "Sigmoid" and not loss["name"]) or not isinstance(
        df.schema[label].dataType, T.AtomicType
    ):
        are_classes, are_several = _read_labels(df, label)
    classifies = not loss["name"] and (last == "Softmax" or (last == "Sigmoid" and are_classes))
    from_logits = not is_probability and (loss["from_logits"] or last in _LINEAR)
    return Meaning(classifies, from_logits, are_several and last != "Softmax")


def _last_op(model: Servable) -> str:
    from sparktf._training.step._graph import Traced
    from sparktf.scoring._serving._endpoint import Endpoint

    op = Traced(Endpoint(model.archive, model.endpoint).function).graph.outputs[0].op
    while op.type in _KEEP_VALUES:
        op = op.inputs[0].op
    adds_weight = op.type == "AddV2" and op.inputs[1].op.type == "ReadVariableOp"
    return "BiasAdd" if adds_weight else op.type


def _read_labels(df: DataFrame, label: str) -> tuple[bool, bool]:
    """Whether all are 0 or 1, and whether some row has not exactly one class."""
    kind, values = df.schema[label].dataType, dataframes.column(label)
    if type(kind).__name__ == "VectorUDT":
        values = vector_to_array(values)
    elif isinstance(kind, (T.NumericType, T.BooleanType)):
        values = F.array(values)
    elif not isinstance(getattr(kind, "elementType", None), (T.NumericType, T.BooleanType)):
        return False, False
    values = values.cast("array<double>")
    total = F.aggregate(values, F.lit(0.0), lambda a, b: a + b)
    are_classes, are_several = df.agg(
        F.min(F.forall(values, lambda value: value.isin(0, 1))),
        F.max((F.size(values) > 1) & (F.abs(total - 1) > 1e-3)),
    ).collect()[0]
    return bool(are_classes), bool(are_several)


@with_accessors
class KerasModel(Model, ModelParams, MLReadable[Any], MLWritable):
    """A trained model as a pipeline stage. `KerasEstimator.fit` makes it.

    Regression gives a double as the prediction. Classification gives the likeliest class as a
    double, and vectors as the probability and the raw prediction. With several labels for a row,
    the prediction is an array that holds 0 or 1 for each.
    """

    #: Keras's metrics, by name, for each epoch.
    history: dict[str, list[float]]
    #: The Keras model, until the stage is saved: a loaded stage holds a SavedModel only.
    model: Any = None
    _binding: Binding
    _loss: Mapping[str, bool]  # the fields of a `Meaning`, under the name that the format has

    @classmethod
    def _of(
        cls, model: Any, df: DataFrame, features: Features, label: str, history: Any, loss: Any
    ) -> KerasModel:
        from sparktf.scoring._driver._preparing import prepare

        stage = cls()
        stage.model, stage.history = model, history
        binding = prepare(df, model, features)
        stage._binding = _bindings.of_own_columns(binding, df)
        (label,) = columns_of(df, [label])
        stage._loss = asdict(_meaning(binding.model, loss, df, label))
        return stage

    def _bound(self) -> Binding:
        """For `score` and `export`. The columns are the parameters', unless Features named them."""
        binding = self._binding
        if binding.features.columns is not None:
            return binding
        return binding.with_features(replace(binding.features, columns=self._columns()))

    def _transform(self, dataset: DataFrame) -> DataFrame:
        task, prediction = self._choice("task", TASKS), self.getOrDefault(self.predictionCol)
        servable, raw = self._binding.model, f"sparktf_{uuid.uuid4().hex}"
        if task == "auto":
            task = "classification" if self._loss["classifies"] else "regression"
        kind = servable.result_type
        is_vector = pa.types.is_list(kind) and pa.types.is_floating(kind.value_type)
        if task == "raw" or not (pa.types.is_floating(kind) or is_vector):
            scored = score(dataset, self, output=prediction)
            return self._without_nulls(scored, scored.columns[-1])
        output = F.col(raw).cast("array<double>" if is_vector else "double")
        added = {prediction: output}
        if task == "classification":
            added = self._classified(output, is_vector)
        added = {name: column for name, column in added.items() if name}
        for name in (name for name in added if has_column(dataset, name)):
            raise DataError(
                f"There is a column {name!r} already. Give the stage another name for it."
            )
        scored = self._without_nulls(score(dataset, self, output=raw), raw)
        return scored.withColumns(added).drop(raw)

    def _without_nulls(self, scored: DataFrame, name: str) -> DataFrame:
        """Spark's evaluators fail on a null prediction, with a MatchError that names no cause."""
        choice, output = self._choice("handleInvalid", INVALID), dataframes.column(name)
        if choice != "error":
            return scored if choice == "keep" else scored.where(output.isNotNull())
        columns = columns_of(scored, column_names(self._bound().features.columns))
        nulls = [F.when(dataframes.column(c).isNull(), F.lit(repr(c))) for c in columns]
        problem = F.concat(
            F.lit("A row has a null in "),
            F.coalesce(*nulls, F.lit("an array or a struct of its features")),
            F.lit(
                ', and so no prediction. Give the estimator a fill, or set handleInvalid="skip".'
            ),
        )
        return scored.withColumn(name, F.coalesce(output, F.raise_error(problem)))

    def _classified(self, output: Column, is_vector: bool) -> dict[str, Column]:
        meaning = Meaning(**self._loss)
        is_logit, is_multi_label = meaning.from_logits, meaning.is_multi_label
        raw = values = output if is_vector else F.array(output)
        if not is_logit:
            is_outside = F.exists(values, lambda p: ~F.isnan(p) & ~p.between(-1e-3, 1 + 1e-3))
            raw = probability = F.when(is_outside, F.raise_error(_NO_PROBABILITY)).otherwise(values)
        elif is_vector and not is_multi_label:
            powers = F.transform(values, lambda logit: F.exp(logit - F.array_max(values)))
            total = F.aggregate(powers, F.lit(0.0), lambda a, b: a + b)
            probability = F.transform(powers, lambda power: power / total)
        else:
            probability = F.transform(values, lambda logit: 1 / (1 + F.exp(-logit)))
        if not is_vector:
            probability = F.array(1 - probability[0], probability[0])
            raw = F.array(-output, output) if is_logit else probability
        if is_vector and is_multi_label:
            prediction = F.transform(probability, lambda p: (p > 0.5).cast("double"))
        else:  # Spark 3.5's F.array_position takes no column as the value.
            place = F.call_function("array_position", raw, F.array_max(raw))
            prediction = (place - 1).cast("double")
        columns = {
            self.rawPredictionCol: array_to_vector(raw),
            self.probabilityCol: array_to_vector(probability),
            self.predictionCol: prediction,
        }
        return {self.getOrDefault(p): F.when(output.isNotNull(), c) for p, c in columns.items()}

    def write(self) -> _stages.StageWriter:
        facts = {"history": self.history, "loss": dict(self._loss)}
        return _stages.StageWriter(self, facts, _bindings.to_bytes(self._binding), set())

    @classmethod
    def read(cls) -> _stages.StageReader:
        return _stages.StageReader(cls)

    @classmethod
    def _restore(cls, facts: Mapping[str, Any], data: bytes) -> KerasModel:
        stage = cls()
        stage.history, stage._loss = facts["history"], facts["loss"]
        stage._binding = _bindings.from_bytes(data)
        return stage
