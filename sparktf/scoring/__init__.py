"""A model's outputs as DataFrame columns."""

from sparktf.scoring._pandas_udf import predict_udf
from sparktf.scoring._score import score

__all__ = ["predict_udf", "score"]
