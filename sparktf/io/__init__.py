"""DataFrames into tf.data, and back."""

from typing import TYPE_CHECKING

from sparktf import _lazy
from sparktf.errors import DataError

if TYPE_CHECKING:
    from sparktf.io._converter import SparkDatasetConverter, make_spark_converter
    from sparktf.io._tfrecords import read_tfrecords, write_tfrecords
    from sparktf.io._to_dataframe import to_dataframe
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "_converter": "SparkDatasetConverter make_spark_converter",
            "_tfrecords": "read_tfrecords write_tfrecords",
            "_to_dataframe": "to_dataframe",
        },
    )

__all__ = [
    "DataError",
    "SparkDatasetConverter",
    "make_spark_converter",
    "read_tfrecords",
    "to_dataframe",
    "write_tfrecords",
]
