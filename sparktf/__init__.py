"""Prepare, train and score Keras models in one Spark program."""

import importlib
from typing import TYPE_CHECKING, Any

from sparktf._context import WorkerContext, context
from sparktf.deploy import doctor
from sparktf.errors import ClusterError, DataError, SparkTFError, TrainingError
from sparktf.io import (
    SparkDatasetConverter,
    make_spark_converter,
    read_tfrecords,
    to_dataframe,
    write_tfrecords,
)
from sparktf.recommend import Vocabulary, build_vocabulary, top_k
from sparktf.runner import MirroredStrategyRunner, ParameterServerRunner, gpu_discovery_script
from sparktf.scoring import predict_udf, score

if TYPE_CHECKING:
    from sparktf import ml
    from sparktf.ml import KerasEstimator, KerasModel

__version__ = "0.1.0"
__all__ = [
    "ClusterError",
    "DataError",
    "KerasEstimator",
    "KerasModel",
    "MirroredStrategyRunner",
    "ParameterServerRunner",
    "SparkDatasetConverter",
    "SparkTFError",
    "TrainingError",
    "Vocabulary",
    "WorkerContext",
    "build_vocabulary",
    "context",
    "doctor",
    "gpu_discovery_script",
    "make_spark_converter",
    "ml",
    "predict_udf",
    "read_tfrecords",
    "score",
    "to_dataframe",
    "top_k",
    "write_tfrecords",
]


def __getattr__(name: str) -> Any:
    """pyspark.ml is slow to import, and no worker needs it."""
    if name not in ("ml", "KerasEstimator", "KerasModel"):
        raise AttributeError(f"module 'sparktf' has no attribute {name!r}")
    module = importlib.import_module("sparktf.ml")
    return module if name == "ml" else getattr(module, name)
