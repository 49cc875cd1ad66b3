"""DataFrames into tf.data, and back."""

from sparktf.errors import DataError
from sparktf.io._converter import SparkDatasetConverter, make_spark_converter
from sparktf.io._tfrecords import read_tfrecords, write_tfrecords
from sparktf.io._to_dataframe import to_dataframe

__all__ = [
    "DataError",
    "SparkDatasetConverter",
    "make_spark_converter",
    "read_tfrecords",
    "to_dataframe",
    "write_tfrecords",
]
