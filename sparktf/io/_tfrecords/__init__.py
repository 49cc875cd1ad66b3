"""Driver and executors: TFRecord files to DataFrames and back."""

from sparktf.io._tfrecords._read import read_tfrecords
from sparktf.io._tfrecords._write import write_tfrecords

__all__ = ["read_tfrecords", "write_tfrecords"]
