"""DataFrames into tf.data, and back."""

from typing import TYPE_CHECKING

import lazy_loader

from sparktf.errors import DataError

if TYPE_CHECKING:
    from sparktf.io._converter import SparkDatasetConverter, make_spark_converter
    from sparktf.io._schema._features import Features, Pad
    from sparktf.io._tfrecords._read import read_tfrecords
    from sparktf.io._tfrecords._write import write_tfrecords
    from sparktf.io._to_dataframe import to_dataframe
else:
    __getattr__, _, _ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "_converter": ["SparkDatasetConverter", "make_spark_converter"],
            "_schema._features": ["Features", "Pad"],
            "_tfrecords._read": ["read_tfrecords"],
            "_tfrecords._write": ["write_tfrecords"],
            "_to_dataframe": ["to_dataframe"],
        },
    )


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "DataError",
    "Features",
    "Pad",
    "SparkDatasetConverter",
    "make_spark_converter",
    "read_tfrecords",
    "to_dataframe",
    "write_tfrecords",
]
