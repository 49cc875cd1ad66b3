"""DataFrames into tf.data, and back."""

from typing import TYPE_CHECKING

import lazy_loader

from sparktf.errors import DataError

if TYPE_CHECKING:
    from sparktf.io._converter import SparkDatasetConverter, make_spark_converter
    from sparktf.io._tfrecords import read_tfrecords, write_tfrecords
    from sparktf.io._to_dataframe import to_dataframe
else:
    __getattr__, _, _ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "_converter": ["SparkDatasetConverter", "make_spark_converter"],
            "_tfrecords": ["read_tfrecords", "write_tfrecords"],
            "_to_dataframe": ["to_dataframe"],
        },
    )


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "DataError",
    "SparkDatasetConverter",
    "make_spark_converter",
    "read_tfrecords",
    "to_dataframe",
    "write_tfrecords",
]
