"""Child process: the servers and workers of ParameterServerStrategy, and the chief's strategy."""

from __future__ import annotations

import threading
from types import ModuleType

import tensorflow as tf
import wrapt

from sparktf import _context
from sparktf._compat import Patch, Stock, check_library, is_on_servers, replace
from sparktf._training.servers import _captured_datasets, _tables, _updates

_running: list[tf.distribute.Server] = []  # dropping a running server is an error in TensorFlow


def serve(released: threading.Event) -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    spec = resolver.cluster_spec()
    _running.append(tf.distribute.Server(spec, resolver.task_type, resolver.task_id, "grpc"))
    _context.activity.phase = _context.Phase.TRAINING
    released.wait()


def connect() -> tf.distribute.Strategy:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    partitioner = _tables.TablePartitioner(resolver.cluster_spec().num_tasks("ps"))
    _updates.add_atomically()
    _captured_datasets.install()

    def patch_keras(keras: ModuleType) -> None:
        check_library(keras.__name__, training=True)
        if keras.__name__ == "tf_keras":
            partitioner.patch_tf_keras()
            _lift_tf_keras_refusals()
        else:
            partitioner.patch_keras3()

    for name in ("keras", "tf_keras"):
        wrapt.register_post_import_hook(patch_keras, name)
    return tf.distribute.ParameterServerStrategy(resolver, partitioner)


def _lift_tf_keras_refusals() -> None:
    replace(Patch.BATCH_HOOKS)(lambda stock, callbacks: None)

    @replace(Patch.LOSS_SCALING)
    def supports_loss_scaling(stock: Stock) -> bool:
        return stock() or is_on_servers()
