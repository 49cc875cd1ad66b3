"""Keras models as stages of a pyspark.ml Pipeline."""

from sparktf.ml._estimator import KerasEstimator
from sparktf.ml._model import KerasModel

# Saved stages name their class, and only this path to it is public.
KerasEstimator.__module__ = KerasModel.__module__ = __name__

__all__ = ["KerasEstimator", "KerasModel"]
