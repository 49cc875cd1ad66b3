"""Prepare, train and score Keras models in one Spark program."""

import sys
import warnings
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf import ml, optimizers
    from sparktf._context import WorkerContext, context
    from sparktf._groups._driver import fit_by_group
    from sparktf.deploy import doctor
    from sparktf.errors import ClusterError, DataError, SparkTFError, TrainingError
    from sparktf.io import (
        Features,
        Pad,
        SparkDatasetConverter,
        make_spark_converter,
        read_tfrecords,
        to_dataframe,
        write_tfrecords,
    )
    from sparktf.ml import KerasEstimator, KerasModel
    from sparktf.recommend import (
        Vocabulary,
        build_vocabularies,
        build_vocabulary,
        embeddings,
        ranking_metrics,
        top_k,
        windows,
    )
    from sparktf.runner import (
        MirroredStrategyRunner,
        ParameterServerRunner,
        RankReport,
        RunReport,
        gpu_discovery_script,
        tune,
    )
    from sparktf.scoring import export, load_model, predict_udf, save_model, score
else:  # every task and every child imports this package, and needs little of it
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__,
        submodules=["deploy", "errors", "io", "ml", "optimizers", "recommend", "runner", "scoring"],
        submod_attrs={
            "_groups._driver": ["fit_by_group"],
            "_context": ["WorkerContext", "context"],
            "deploy": ["doctor"],
            "errors": ["ClusterError", "DataError", "SparkTFError", "TrainingError"],
            "io": [
                "Features",
                "Pad",
                "SparkDatasetConverter",
                "make_spark_converter",
                "read_tfrecords",
                "to_dataframe",
                "write_tfrecords",
            ],
            "ml": ["KerasEstimator", "KerasModel"],
            "recommend": [
                "build_vocabularies",
                "windows",
                "Vocabulary",
                "build_vocabulary",
                "embeddings",
                "ranking_metrics",
                "top_k",
            ],
            "runner": [
                "RankReport",
                "RunReport",
                "tune",
                "MirroredStrategyRunner",
                "ParameterServerRunner",
                "gpu_discovery_script",
            ],
            "scoring": ["export", "load_model", "predict_udf", "save_model", "score"],
        },
    )

# PySpark says this at each use of Arrow, which is how all our rows travel. They are tested on it.
if not sys.warnoptions:
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)

__version__ = "0.3.0"
__all__ = [
    "ClusterError",
    "DataError",
    "Features",
    "KerasEstimator",
    "KerasModel",
    "MirroredStrategyRunner",
    "Pad",
    "ParameterServerRunner",
    "RankReport",
    "RunReport",
    "SparkDatasetConverter",
    "SparkTFError",
    "TrainingError",
    "Vocabulary",
    "WorkerContext",
    "build_vocabularies",
    "build_vocabulary",
    "context",
    "doctor",
    "embeddings",
    "export",
    "fit_by_group",
    "gpu_discovery_script",
    "load_model",
    "make_spark_converter",
    "ml",
    "optimizers",
    "predict_udf",
    "ranking_metrics",
    "read_tfrecords",
    "save_model",
    "score",
    "to_dataframe",
    "top_k",
    "tune",
    "windows",
    "write_tfrecords",
]
