"""Driver: the parameters of the pipeline stages, and their files (docs/formats.md)."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import (
    HasFeaturesCol,
    HasLabelCol,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
    HasValidationIndicatorCol,
    HasWeightCol,
)
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter

from sparktf._platform import dataframes, manifests
from sparktf.errors import DataError

Stage = TypeVar("Stage", bound=type)
TASKS = ("auto", "regression", "classification", "raw")
INVALID = ("error", "skip", "keep")
VERSION = 3
_PART_BYTES = 8 << 20


def _param(name: str, doc: str, convert: Any = None) -> Param[Any]:
    return Param(Params._dummy(), name, doc, convert)


class ModelParams(HasFeaturesCol, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol):
    task = _param(
        "task",
        f"one of {TASKS}: what the output means. auto reads the model; raw keeps it as it is",
        TypeConverters.toString,
    )
    featuresCols = _param(
        "featuresCols",
        "columns to give the model as a dict, in place of featuresCol",
        TypeConverters.toListString,
    )

    handleInvalid = _param(
        "handleInvalid",
        f"one of {INVALID}: transform fails on a null input that has no fill, leaves its row out, "
        "or gives it null outputs",
        TypeConverters.toString,
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(task="auto", handleInvalid="error")

    def _choice(self, name: str, choices: tuple[str, ...]) -> str:
        if (value := self.getOrDefault(name)) not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
        return str(value)

    def _columns(self) -> Any:
        by_name = self.isDefined(self.featuresCols)
        return self.getOrDefault(self.featuresCols if by_name else self.featuresCol)


class EstimatorParams(ModelParams, HasLabelCol, HasWeightCol, HasValidationIndicatorCol):
    modelFn = _param("modelFn", "a function that builds a compiled Keras model")
    modelParams = _param("modelParams", "keywords for modelFn, which a grid can vary")
    features = _param("features", "a sparktf.Features, in place of featuresCol and featuresCols")
    fill = _param("fill", "what stands in for nulls in the features, as in sparktf.Features")
    fitParams = _param("fitParams", "further keywords for Keras's fit, such as callbacks")
    epochs = _param("epochs", "passes over the data", TypeConverters.toInt)
    batchSize = _param("batchSize", "rows in a step, over all slots", TypeConverters.toInt)
    numSlots = _param("numSlots", "GPUs in all, or workers on CPUs", TypeConverters.toInt)
    seed = _param("seed", "for the first weights and the order of rows", TypeConverters.toInt)
    verbose = _param("verbose", "as in Keras's fit", TypeConverters.toInt)
    runnerParams = _param("runnerParams", "further keywords for MirroredStrategyRunner")


def with_accessors(stage: Stage) -> Stage:
    """Give each parameter the getter and the setter that pyspark.ml's conventions call for."""

    def add(name: str) -> None:
        title = name[0].upper() + name[1:]
        setattr(stage, f"get{title}", lambda self: self.getOrDefault(name))
        setattr(stage, f"set{title}", lambda self, value: self._set(**{name: value}))

    for name in dir(stage):
        if isinstance(getattr(stage, name), Param):
            add(name)
    return stage


def _handle(stage_io: Any) -> Any:
    """What Spark's metadata functions take: a session from Spark 4 on, and a context before."""
    spark = stage_io.sparkSession
    return spark if spark.version >= "4" else spark.sparkContext


class StageWriter(MLWriter):
    """Spark writes the bytes too, so that a path means what it does for the other stages."""

    def __init__(self, stage: Any, facts: dict[str, Any], data: bytes, skipped: set[str]) -> None:
        super().__init__()
        self._stage, self._facts, self._data, self._skipped = stage, facts, data, skipped

    def saveImpl(self, path: str) -> None:
        stage, data = self._stage, self._data
        params = {p.name: v for p, v in stage._paramMap.items() if p.name not in self._skipped}
        facts = {**self._facts, "version": VERSION, "sha256": hashlib.sha256(data).hexdigest()}
        defaults = {p.name: value for p, value in stage._defaultParamMap.items()}
        facts["checksum"] = manifests.checksum([stage.uid, params, defaults, facts])
        DefaultParamsWriter.saveMetadata(stage, path, _handle(self), {"sparktf": facts}, params)
        starts = range(0, len(data), _PART_BYTES)
        parts = [(start, bytearray(data[start : start + _PART_BYTES])) for start in starts]
        rows = self.sparkSession.createDataFrame(parts, "start long, bytes binary")
        rows.coalesce(len(parts)).write.parquet(f"{path}/data")


class StageReader(MLReader[Any]):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        name = f"{self._kind.__module__}.{self._kind.__name__}"
        with _reading(f"{path}/metadata"):
            metadata = DefaultParamsReader.loadMetadata(path, _handle(self))
            if metadata["class"] != name:
                raise DataError(f"{path} holds a {metadata['class']}, not a {name}.")
            facts = metadata["sparktf"]
            manifests.require_version(facts["version"], VERSION, path)
            stated = facts.pop("checksum", None)
            covered = [*(metadata[key] for key in ("uid", "paramMap", "defaultParamMap")), facts]
            if stated not in (None, manifests.checksum(covered)):
                raise ValueError("its checksum does not match")
        with _reading(f"{path}/data"):
            rows = self.sparkSession.read.parquet(dataframes.literal_path(f"{path}/data")).collect()
            data = b"".join(row.bytes for row in sorted(rows, key=lambda row: row.start))
        if hashlib.sha256(data).hexdigest() != facts["sha256"]:
            raise DataError(f"{path}/data is incomplete or damaged. Restore it.")
        stage = self._kind._restore(facts, data)
        stage._resetUid(metadata["uid"])
        with _reading(f"{path}/metadata"):
            DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Spark's readers, JSON's and our checks each raise their own
        if isinstance(error, DataError) or re.search("does not exist|PATH_NOT_FOUND", str(error)):
            raise
        cause = str(error).strip().partition("\n")[0][:200]
        raise DataError(f"{path} is incomplete or damaged ({cause}). Restore it.") from error
