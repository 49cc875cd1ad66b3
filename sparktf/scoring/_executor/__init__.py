"""Executor: loading a model in Spark's Python worker, and calling it on batches."""

from sparktf.scoring._executor._bad_rows import Batch
from sparktf.scoring._executor._cache import load_group_model
from sparktf.scoring._executor._predictor import Predictor

__all__ = ["Batch", "Predictor", "load_group_model"]
