import numpy as np
import tensorflow as tf

from sparktf._training.servers import _fusing


def test_tensors_that_are_ready_together_cross_as_one():
    """Devices are only names while a function is traced. They are dropped to run it."""

    def step(x):
        with tf.device("/job:ps/task:0"):
            weights = [tf.fill([3], n) for n in (1.0, 2.0, 3.0)]
            large = tf.ones([1 << 19]) * x[0]
        gradients = [x * weights[0], x[:2] * weights[1][:2], tf.cast(x * weights[2], tf.int64)]
        with tf.device("/job:ps/task:0"):
            updated = [gradient + 1 for gradient in gradients]
        return [*map(tf.identity, updated), tf.reduce_sum(large)]

    def fused(x):
        found = step(x)
        _fusing.fuse(tf.compat.v1.get_default_graph())
        return found

    x = tf.constant([1.0, 2.0, 4.0])
    graph = tf.function(fused).get_concrete_function(tf.TensorSpec([3])).graph
    inputs = [(t, op) for op in graph.get_operations() for t in op.inputs]
    crossing = {t.name: t.op.type for t, op in inputs if t.op.device != op.device}
    assert sorted(crossing.values()) == ["Mul", "Pack", "Pack", "Pack", "Placeholder"]
    definition = graph.as_graph_def()
    for node in definition.node:
        node.device = ""
    names = [tensor.name for tensor in graph.outputs]
    run = tf.function(lambda x: tf.graph_util.import_graph_def(definition, {"x:0": x}, names))
    for found, want in zip(run(x), [[2, 3, 5], [3, 5], [4, 7, 13], 1 << 19], strict=True):
        np.testing.assert_array_equal(found, want)
