import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import sparktf
from sparktf._training.step import _exchanges
from sparktf._training.step._program import StepOptions
from tests.training.forking import on_workers
from tests.training.step import shares


@given(st.lists(st.integers(1, 300), max_size=60), st.integers(16, 200))
def test_buckets_keep_the_order_and_are_bounded(sizes, limit):
    buckets = _exchanges.plan_buckets(sizes, limit)
    assert [at for bucket in buckets for at in bucket] == list(range(len(sizes)))
    assert all(sum(sizes[at] for at in bucket) <= limit + 2 * max(sizes) for bucket in buckets)


def products_before_and_after_each_collective():
    random = np.random.RandomState(0)
    kernels = [tf.constant(random.randn(1000, 1000).astype("float32") / 30) for _ in range(3)]

    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(kernels)
            for kernel in kernels:
                x = tf.tanh(x @ kernel)
            loss = tf.reduce_sum(x * x)
        return tape.gradient(loss, kernels)

    batch, found = tf.constant(random.randn(6, 1000).astype("float32")), []
    for options in (StepOptions(), StepOptions(is_compiled=True)):
        shared = shares.Shared(gradients, shares.spec_of(batch), 3, options)
        shares.assert_equal(shared(batch, [4, 0, 2]), gradients(batch))
        step = shared.definition
        needed, collectives = step.function.needed, _exchanges.collectives(step)
        products = [needed([node]) for node in step.nodes if node.type == "MatMul"]
        for node in collectives:
            before = sum(other.type == "MatMul" for other in needed([node]))
            found.append((before, sum(node in nodes for nodes in products)))
    return found


@pytest.mark.slow
def test_the_last_layers_gradient_is_sent_before_the_others_are_computed():
    """A product that is neither before nor after a collective would be free to delay it."""
    found = shares.in_own_process(products_before_and_after_each_collective)
    assert found == [(4, 4), (6, 2), (8, 0)] * 2


def one_step():
    import keras

    random = np.random.RandomState(0)
    x, y = random.randn(9, 2000).astype("float32"), random.randn(9, 1).astype("float32")
    model = keras.Sequential(
        [keras.Input([2000]), keras.layers.Dense(1, kernel_initializer="zeros")]
    )
    model.compile(keras.optimizers.SGD(1.0), "mse")
    loss = model.fit(x, y, batch_size=9, verbose=0).history["loss"][0]
    want = [2 * x.T @ y / 9, 2 * y.mean(0), np.mean(y**2)]
    return [*model.get_weights(), loss], want


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "exact"), [(2, True), (3, False)])
def test_compression_rounds_large_gradients_and_nothing_else(slots, exact):
    (kernel, bias, loss), want = on_workers(slots, one_step, exact=exact, compression="bfloat16")[0]
    assert not (kernel.view(np.uint32) & 0xFFFF).any()
    np.testing.assert_allclose(kernel, want[0], atol=np.abs(want[0]).max() / 64)
    np.testing.assert_allclose([*bias, loss], [*want[1], want[2]], rtol=1e-5)
    with pytest.raises(ValueError, match='"bfloat16" or None'):
        sparktf.MirroredStrategyRunner(num_slots=2, compression="fp16")
