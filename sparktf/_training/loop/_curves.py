"""Child process: scalars for TensorBoard, on any storage and with no TensorBoard installed."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from sparktf._platform import storage


def write_curves(url: str, run: str, step: int, values: Mapping[str, Any]) -> None:
    """One small file for each point, since object stores cannot append."""
    event = tf.compat.v1.Event(wall_time=time.time(), step=step)
    for name, value in values.items():
        with contextlib.suppress(TypeError, ValueError):  # only numbers make a curve
            event.summary.value.add(tag=str(name), simple_value=float(value))
    if not event.summary.value:
        return
    with tempfile.NamedTemporaryFile() as local:
        with tf.io.TFRecordWriter(local.name) as writer:
            writer.write(tf.compat.v1.Event(file_version="brain.Event:2").SerializeToString())
            writer.write(event.SerializeToString())
        name = f"events.out.tfevents.{time.time():.6f}.sparktf"
        storage.write_bytes(f"{url}/{run}/{name}", local.read())
