"""Driver, and the child process for `_train`: `KerasEstimator`."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
from pyspark.ml import Estimator
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame

from sparktf._checks import whole_number
from sparktf._platform import dataframes
from sparktf.errors import DataError, SparkTFError
from sparktf.io._schema._features import Features, column_names, features_of, respelled
from sparktf.io._schema._names import columns_of, find_columns, ignores_case
from sparktf.ml import _stages
from sparktf.ml._model import KerasModel, describe_loss
from sparktf.ml._stages import INVALID, TASKS, EstimatorParams, with_accessors
from sparktf.runner import MirroredStrategyRunner

_PICKLED = {"modelFn", "modelParams", "runnerParams", "features", "fill", "fitParams"}
_OWN_KEYWORDS = {
    "x": "features",
    "y": "labelCol",
    "sample_weight": "weightCol",
    "batch_size": "batchSize",
    "epochs": "epochs",
    "verbose": "verbose",
    "validation_data": "validationIndicatorCol",
    "validation_split": "validationIndicatorCol",
}
_FIT_KEYWORDS = (
    "callbacks",
    "class_weight",
    "initial_epoch",
    "steps_per_epoch",
    "validation_steps",
    "validation_freq",
)


@with_accessors
class KerasEstimator(Estimator[KerasModel], EstimatorParams, MLReadable[Any], MLWritable):
    """Trains the compiled model that `modelFn(**modelParams)` builds, on `numSlots` slots.

    `features` says how columns become its inputs, and `fitParams` go to Keras's `fit`. Rows for
    which `validationIndicatorCol` is true are held out for validation. `explainParams()` describes
    the other parameters.
    """

    def __init__(
        self,
        modelFn: Callable[..., Any] | None = None,
        *,
        modelParams: Mapping[str, Any] | None = None,
        featuresCol: str = "features",
        featuresCols: Sequence[str] | None = None,
        labelCol: str = "label",
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        predictionCol: str = "prediction",
        probabilityCol: str = "probability",
        rawPredictionCol: str = "rawPrediction",
        task: str = "auto",
        epochs: int = 1,
        batchSize: int = 32,
        numSlots: int = 1,
        seed: int = 0,
        verbose: int = 2,
        runnerParams: Mapping[str, Any] | None = None,
        features: Features | str | Sequence[str] | None = None,
        fill: Mapping[str, Any] | float | None = None,
        fitParams: Mapping[str, Any] | None = None,
        handleInvalid: str = "error",
    ) -> None:
        given = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        self._setDefault(modelParams={}, runnerParams={}, fitParams={})
        self.setParams(**given)

    def setParams(self, **values: Any) -> KerasEstimator:
        return self._set(**{name: value for name, value in values.items() if value is not None})

    def _value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _fit(self, dataset: DataFrame) -> KerasModel:
        value = self._value
        if not callable(value("modelFn")):
            raise TypeError("modelFn must be a function that builds a compiled Keras model.")
        if hasattr(value("modelFn"), "trainable_weights"):
            raise TypeError("modelFn is a model. Pass the function that builds it.")
        self._choice("task", TASKS)
        self._choice("handleInvalid", INVALID)
        dataframes.require_batch("The dataset", dataset)
        features, fitting = self._features(dataset), self._fitting()
        targets = {"label": value("labelCol")}
        if value("weightCol"):
            targets["weight"] = value("weightCol")
        wanted = [*column_names(features.columns), *targets.values()]
        names = list(dict.fromkeys(columns_of(dataset, wanted)))
        respelled(features, lambda given: find_columns(given, names, ignores_case(dataset)))
        frames = self._split(dataset)
        runner = MirroredStrategyRunner(num_slots=value("numSlots"), **value("runnerParams"))
        batch_size = whole_number("batchSize", value("batchSize"))
        model, history, loss = runner.run(
            _train,
            build=value("modelFn"),
            keywords=dict(value("modelParams")),
            reading={"batch_size": batch_size, "features": features, **targets},
            fitting=fitting,
            seed=value("seed"),
            **{key: rows.select(*map(dataframes.column, names)) for key, rows in frames.items()},
        )
        fitted = KerasModel._of(model, dataset, features, value("labelCol"), history, loss)
        if value("features") is None and value("fill") is None:  # the parameters can then change
            fitted._binding = fitted._binding.with_features(Features())
        fitted._resetUid(self.uid)
        return self._copyValues(fitted)

    def _features(self, dataset: DataFrame) -> Features:
        features = features_of(self._value("features"), fill=self._value("fill"))
        if isinstance(features.columns, Mapping):
            raise TypeError("The features' columns must be a name or a list of names, not a dict.")
        if features.columns is not None:
            return features
        if self._value("features") is None or self.isDefined(self.featuresCols):
            return replace(features, columns=self._columns())
        others = filter(None, map(self._value, ("labelCol", "weightCol", "validationIndicatorCol")))
        taken = columns_of(dataset, others)
        return replace(features, columns=[name for name in dataset.columns if name not in taken])

    def _fitting(self) -> dict[str, Any]:
        """The keywords for Keras's `fit`."""
        given = self._value("fitParams")
        if not isinstance(given, Mapping):
            raise TypeError(f"fitParams must be a dict of keywords for Keras's fit, not {given!r}.")
        for name in given:
            if name in _OWN_KEYWORDS:
                raise ValueError(f"fitParams cannot hold {name!r}. Set {_OWN_KEYWORDS[name]}.")
            if name not in _FIT_KEYWORDS:
                raise ValueError(f"fitParams holds {name!r}, and can hold only {_FIT_KEYWORDS}.")
        for callback in given.get("callbacks") or ():
            monitor = getattr(callback, "monitor", "")
            is_used = getattr(callback, "save_best_only", True) and str(monitor).startswith("val_")
            if is_used and not self._value("validationIndicatorCol"):
                raise ValueError(
                    f"{type(callback).__name__} monitors {monitor}, and no rows are held out. Set "
                    'validationIndicatorCol, or monitor "loss".'
                )
        epochs = whole_number("epochs", self._value("epochs"))
        return {**given, "epochs": epochs, "verbose": self._value("verbose")}

    def _split(self, dataset: DataFrame) -> dict[str, DataFrame]:
        name = self._value("validationIndicatorCol")
        if not name:
            return {"train": dataset}
        (name,) = columns_of(dataset, [name])
        if dataset.schema[name].dataType.simpleString() != "boolean":
            raise DataError(f"Column {name!r} must be boolean, and true for the rows to hold out.")
        held_out = dataframes.column(name).eqNullSafe(True)
        return {"train": dataset.where(~held_out), "valid": dataset.where(held_out)}

    def write(self) -> _stages.StageWriter:
        values = {name: self._value(name) for name in _PICKLED}
        facts = {"python": "{}.{}".format(*sys.version_info)}
        return _stages.StageWriter(self, facts, cloudpickle.dumps(values), _PICKLED)

    @classmethod
    def read(cls) -> _stages.StageReader:
        return _stages.StageReader(cls)

    @classmethod
    def _restore(cls, facts: Mapping[str, Any], data: bytes) -> KerasEstimator:
        if facts["python"] != "{}.{}".format(*sys.version_info):
            raise SparkTFError(
                f"This estimator holds a function of Python {facts['python']}. Load it with that "
                "version, or create it again. A fitted KerasModel loads under any version."
            )
        return cls(**pickle.loads(data))


def _train(
    build: Callable[..., Any],
    keywords: Mapping[str, Any],
    reading: Mapping[str, Any],
    fitting: Mapping[str, Any],
    seed: int,
    train: Any,
    valid: Any = None,
) -> tuple[Any, dict[str, list[float]], dict[str, Any]]:
    import tensorflow as tf

    tf.keras.utils.set_random_seed(seed)
    model = build(**keywords)
    if getattr(model, "optimizer", None) is None:
        raise TypeError("modelFn must return a Keras model on which compile() has been called.")
    held_out = None if valid is None else valid.dataset(**reading)
    data = train.dataset(**reading, shuffle=True, seed=seed)
    history = model.fit(data, validation_data=held_out, **fitting).history
    return model, history, describe_loss(model)
