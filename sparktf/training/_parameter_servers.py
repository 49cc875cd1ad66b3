"""Child process: the servers and workers of ParameterServerStrategy, and the chief's strategy."""

from __future__ import annotations

import functools
import threading
from typing import Any

import tensorflow as tf
import wrapt
from tensorflow.python.distribute import distribute_lib, mirrored_run, ps_values, sharded_variable

from sparktf import _context
from sparktf.training import _captured_datasets, _replica
from sparktf.training._patching import find, wrap

# A smaller table costs more in calls to further servers than it saves.
SHARD_BYTES = 256 << 10
_building = threading.local()


def serve(released: threading.Event) -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    server = tf.distribute.Server(
        resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc"
    )
    _context.activity.phase = "training"
    released.wait()
    _building.server = server  # dropping a running server is an error in TensorFlow


def connect() -> Any:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    servers = resolver.cluster_spec().num_tasks("ps")
    by_size = tf.distribute.experimental.partitioners.MinSizePartitioner(SHARD_BYTES, servers)

    def partition(shape: Any, dtype: Any, axis: int = 0) -> list[int]:
        is_table = getattr(_building, "table", False)
        return by_size(shape, tf.as_dtype(dtype)) if is_table else [1] * len(shape)

    _add_atomically()
    _merge_in_place()
    _captured_datasets.install()
    wrapt.register_post_import_hook(_partition_tf_keras, "tf_keras")
    wrapt.register_post_import_hook(functools.partial(_partition_keras, by_size), "keras")
    return tf.distribute.ParameterServerStrategy(resolver, partition)


def _add_atomically() -> None:
    """Keras 3 adds by reading and assigning, which would lose what others add in between."""

    @wrap(ps_values.CachingVariable, "assign")
    def assign(stock: Any, variable: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.is_symbolic_tensor(value):
            increment = _increment(value, variable)
            if increment is not None and increment.shape.is_compatible_with(variable.shape):
                return variable.assign_add(increment)
        return stock(variable, value, *args, **kwargs)


def _increment(value: Any, variable: Any) -> Any:
    """What `value` adds to the variable, if it is the sum or difference of that and a tensor."""

    def origin(tensor: Any) -> Any:
        while tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        return tensor.op

    op = origin(value)
    handle = op.graph.capture(variable.handle)
    for at in range({"AddV2": 2, "Sub": 1}.get(op.type, 0)):
        read = origin(op.inputs[at])
        if read.type == "ReadVariableOp" and read.inputs[0] is handle:
            return -op.inputs[1] if op.type == "Sub" else op.inputs[1 - at]
    return None


def _merge_in_place() -> None:
    """A step has one replica. TensorFlow would change threads to merge it with the others, which
    it cannot do inside a branch or a nested function."""
    in_place = find(distribute_lib, "ReplicaContextBase._merge_call")

    @wrap(find(mirrored_run, "_MirroredReplicaContext"), "_merge_call", "fn args kwargs")
    def merge_call(stock: Any, context: Any, *args: Any) -> Any:
        is_alone = _replica.current() and len(context.strategy.extended.worker_devices) == 1
        return (in_place if is_alone else stock)(context, *args)


def _partition_tf_keras(keras: Any) -> None:
    @wrap(keras.layers.Embedding, "add_weight")
    def add_weight(stock: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        _building.table = _is_divisible(layer)
        try:
            table = stock(layer, *args, **kwargs)
        finally:
            _building.table = False
        for part in getattr(table, "variables", ()):
            vars(part)["sparktf_table"] = table
        return table

    _load_whole_tables(keras, "embeddings")

    @wrap(keras.metrics.Metric, "load_own_variables", "store")
    def load(stock: Any, metric: Any, store: Any) -> None:
        """A file saved here is of a plain copy, whose metrics have no state."""
        if len(store.keys()):
            stock(metric, store)


def _load_whole_tables(keras: Any, attribute: str) -> None:
    @wrap(keras.layers.Embedding, "load_own_variables", "store")
    def load(stock: Any, layer: Any, store: Any) -> Any:
        table = getattr(layer, attribute, None)
        if isinstance(table, sharded_variable.ShardedVariable):
            return table.assign(tf.constant(store["0"][...]))
        return stock(layer, store)


def _is_divisible(layer: Any) -> bool:
    needs_whole = layer.embeddings_constraint or getattr(layer, "lora_rank", None)
    return not needs_whole and not hasattr(layer, "tie_weights")


class ShardedVariable(sharded_variable.ShardedVariable):
    """One table for Keras 3's Embedding, whose parts are the layer's weights."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.numpy()


def _partition_keras(by_size: Any, keras: Any) -> None:
    @wrap(keras.layers.Embedding, "add_weight")
    def add_weight(stock: Any, layer: Any, *args: Any, **options: Any) -> Any:
        distributed = isinstance(
            tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy
        )
        if not (distributed and options.get("name") == "embeddings" and _is_divisible(layer)):
            return stock(layer, *args, **options)
        shape, dtype = options["shape"], layer.variable_dtype
        count = by_size(tf.TensorShape(shape), tf.as_dtype(dtype))[0]
        if count == 1:
            return stock(layer, *args, **options)
        sizes = [shape[0] // count + (at < shape[0] % count) for at in range(count)]
        with tf.init_scope():
            parts = tf.split(options["initializer"](shape, dtype=dtype), sizes)
        weights = []
        for at, part in enumerate(parts):
            own = {"name": f"embeddings_{at}", "shape": tuple(part.shape), "initializer": "zeros"}
            weights.append(stock(layer, **{**options, **own}))
            with tf.init_scope():
                weights[-1].assign(part)
        table = ShardedVariable([weight.value for weight in weights])
        for weight in weights:
            vars(weight)["sparktf_table"] = table
        return table

    @wrap(keras.layers.Embedding, "call", "inputs")
    def call(stock: Any, layer: Any, inputs: Any) -> Any:
        if not isinstance(layer._embeddings, ShardedVariable):
            return stock(layer, inputs)
        ids = inputs if inputs.dtype in ("int32", "int64") else tf.cast(inputs, "int32")
        return tf.cast(
            tf.nn.embedding_lookup(layer._embeddings.variables, ids), layer.compute_dtype
        )

    _load_whole_tables(keras, "_embeddings")
