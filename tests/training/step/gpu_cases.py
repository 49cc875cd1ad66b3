"""What a step does beside a GPU, as far as a CPU can show it."""

import functools
import importlib
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.ops import script_ops

from sparktf._training.step import _range_checks
from sparktf._training.step._function import Function
from tests.training.step import shares


def forward(x, h, c, weights, lengths):
    """It stands in for cuDNN. Only its own gradient can read its scratch space."""
    assert len(x) and (lengths > 0).all()
    y = np.tanh(x * weights + h + c)
    return y, y[:, -1:], y[:, :1] if c.ndim else c, y.T.ravel(), np.zeros(0, np.int8)


def backward(x, h, c, weights, lengths, y, last, first, dy, dlast, dfirst, scratch, host):
    dy = dy.copy()
    dy[:, -1:] += dlast
    dy[:, :1] += dfirst * bool(c.ndim)
    inner = dy * (1 - scratch.reshape(x.shape[::-1]).T ** 2)
    states = inner.sum(1, keepdims=True)
    return inner * weights, states, states if c.ndim else c, (inner * x).sum((0, 1))


def cudnns_ops_stay_on_their_own_rows(mode):
    copy, stand_ins = Function.copy, {"CudnnRNNV3": forward, "CudnnRNNBackpropV3": backward}

    def with_stand_ins(f, op, refs, *more):
        if op.type not in stand_ins:
            return copy(f, op, refs, *more)
        attrs = {"token": AttrValue(s=script_ops._py_funcs.insert(stand_ins[op.type]).encode())}
        for name, kinds in (("Tin", [ref.dtype for ref in refs]), ("Tout", op.dtypes)):
            attrs[name] = AttrValue(list={"type": [kind.as_datatype_enum for kind in kinds]})
        return f.add("PyFuncStateless", refs, attrs, op.dtypes)

    def step(x):
        h, weights = tf.zeros([tf.shape(x)[0], 1, 2]), tf.constant([0.5, -1.0])
        with tf.GradientTape() as tape:
            tape.watch([x, weights])
            y, last, *_ = tf.raw_ops.CudnnRNNV3(
                input=x,
                input_h=h,
                input_c=h if mode == "lstm" else 0.0,
                params=weights,
                sequence_lengths=tf.fill(tf.shape(x)[:1], 3),
                rnn_mode=mode,
                time_major=False,
            )
            loss = tf.reduce_sum(y) + tf.reduce_sum(last)
        return [loss, *tape.gradient(loss, [x, weights])]

    x, weights = np.random.RandomState(0).randn(5, 3, 2).astype("float32"), np.array([0.5, -1])
    y = np.tanh(x * weights)
    inner = (1 - y**2) * np.array([1, 1, 2])[:, None]
    want = y.sum() + y[:, -1].sum(), inner * weights, (inner * x).sum((0, 1))
    shared = shares.Shared(step, tf.TensorSpec([None, 3, 2]), 3)
    for counts in ([2, 2, 1], [4, 0, 1]):
        with mock.patch.object(Function, "copy", with_stand_ins):
            outputs = shared(tf.constant(x), counts)
        for found, wanted in zip(outputs, want, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert [work.is_split for work in shared.work() if "Cudnn" in work.call.op.type] == [True] * 2


def an_id_beyond_its_table_fails_where_the_lookup_does_not(flavour):
    table = importlib.import_module(flavour).layers.Embedding(4, 2)
    table(tf.constant([0]))

    def step(ids):
        total = tf.reduce_sum(table(ids))
        _range_checks.check_lookups()
        return [total]

    traced = tf.function(step).get_concrete_function(tf.TensorSpec([None], tf.int32))
    (lookup,) = (op for op in traced.graph.get_operations() if "Gather" in op.type)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"4 is not in \[0, 4\)"):
        traced(tf.constant([4]))
    with traced.graph.as_default():  # from here on it never fails, as on a GPU
        lookup._update_input(1, tf.zeros([1], lookup.inputs[1].dtype))
    with pytest.raises(tf.errors.InvalidArgumentError, match="beyond a table of 4 rows"):
        traced.from_func_graph(traced.graph, traced.function_type, {})(tf.constant([1, 4]))
    shared = shares.Shared(step, tf.TensorSpec([None], tf.int32), 2)
    shares.assert_equal(
        shared(tf.constant([0, 3, 1]), [2, 1]), [tf.reduce_sum(table(tf.constant([0, 3, 1])))]
    )
    assert [w.is_split for w in shared.work() if w.call.op.type == "CheckNumerics"] == [True]


CASES = {
    f"{check.__name__}-{value}": functools.partial(check, value)
    for check, values in (
        (cudnns_ops_stay_on_their_own_rows, ("lstm", "gru")),
        (an_id_beyond_its_table_fails_where_the_lookup_does_not, ("keras", "tf_keras")),
    )
    for value in values
}
