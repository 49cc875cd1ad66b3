"""A returned model computes what the trained one did, and can be trained on and saved."""

import pickle
import types
from concurrent.futures import ThreadPoolExecutor, wait

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from sparktf._models import _pickling

pytestmark = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
X = np.random.RandomState(0).rand(6, 4).astype("float32")


def copy(value):
    return pickle.loads(_pickling.to_bytes(value))


def images(k):
    L = k.layers
    layers = [
        L.Reshape([2, 2, 1]),
        L.Conv2D(2, 1),
        L.BatchNormalization(),
        L.PReLU(),
        L.MaxPool2D(),
    ]
    return k.Sequential([k.Input([4]), *layers, L.Flatten(), L.Dropout(0.0), L.Dense(1)])


def sequences(k):
    L, given = k.layers, k.Input([4])
    steps = L.Embedding(3, 4, mask_zero=True)(L.Discretization([0.2, 0.6])(given))
    steps = L.MultiHeadAttention(2, 2)(steps, steps) + steps
    steps = L.TimeDistributed(L.Dense(2, lambda x: x * 2))(L.LayerNormalization()(steps))
    return k.Model(given, L.Dense(1)(L.Bidirectional(L.GRU(2))(steps)))


def shared_and_nested(k):
    inner, given, scale = k.Sequential([k.layers.Dense(4)]), k.Input([4]), k.layers.Normalization()
    scale.adapt(X)
    frozen = k.layers.Dense(1, trainable=False)
    return k.Model(
        given, frozen(inner(k.layers.Lambda(lambda x: x * 3)(inner(scale(given))))[:, :2])
    )


def own_classes(k):
    class Scale(k.layers.Layer):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def build(self, shape):
            self.w = self.add_weight(
                name="w", shape=[shape[-1]], initializer="random_normal", regularizer="l2"
            )

        def call(self, x):
            return x * self.w * self.factor

    class Net(k.Model):
        def __init__(self, widths):
            super().__init__()
            self.stack, self.parts = [k.layers.Dense(n) for n in widths], {"scale": Scale(2)}
            self.head = k.Sequential([k.Input([widths[-1]]), Scale(3), k.layers.Dense(1)])

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return self.head(self.parts["scale"](x))

    return Net([3, 2])


def partly_frozen(k):
    """As a pretrained backbone is. Its attribute starts as those of TensorFlow's tracking do."""

    class Block(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self._self_attention = k.layers.MultiHeadAttention(2, 2)

        def call(self, x):
            return self._self_attention(x, x)

    given, block, both = k.Input([4]), Block(), k.layers.Bidirectional(k.layers.SimpleRNN(2))
    last = k.layers.Dense(1)
    model = k.Model(given, last(both(block(k.layers.Reshape([2, 2])(given)))))
    block.trainable = both.forward_layer.trainable = False
    if k is keras:
        last.bias.trainable = False
    return model


@pytest.mark.parametrize(
    "build", [images, sequences, shared_and_nested, own_classes, partly_frozen]
)
def test_a_copy_predicts_and_trains_on_alike(k, build):
    def own_loss(y, p):
        return tf.reduce_mean((y - p) ** 2, -1)

    model = build(k)
    model.compile(
        k.optimizers.Adam(0.05), own_loss, metrics=[k.metrics.MeanAbsoluteError()], run_eagerly=True
    )
    history = model.fit(X, X[:, :1], verbose=0)
    other, kept = copy((model, history))
    assert kept.history == history.history and other.count_params() == model.count_params()
    assert len(other.trainable_weights) == len(model.trainable_weights)
    np.testing.assert_allclose(other(X), model(X), atol=1e-6)
    for one in (model, other):
        one.fit(X, X[:, :1], verbose=0, shuffle=False)
    np.testing.assert_allclose(other(X), model(X), atol=1e-4)


@pytest.mark.parametrize("build", [images, shared_and_nested, own_classes])
def test_a_copy_exports_without_being_called_first(k, build, tmp_path):
    model = build(k)
    want = model(X)
    copy(model).export(str(tmp_path))
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(loaded.serve(X), want, atol=1e-6)


def test_lookups_need_no_file(k, tmp_path):
    (tmp_path / "words").write_text("a\nb\n")
    adapted, text = k.layers.StringLookup(), k.layers.TextVectorization(output_mode="tf_idf")
    adapted.adapt(["b", "b", "a"])
    text.adapt(["a b", "b"])
    given = k.Input([1], dtype="string")
    from_file = k.layers.StringLookup(vocabulary=str(tmp_path / "words"))
    model = k.Model(
        given, {"adapted": adapted(given), "file": from_file(given), "text": text(given)}
    )
    data, words = _pickling.to_bytes(model), tf.constant([["a"], ["b"], ["c"]])
    (tmp_path / "words").unlink()
    other = pickle.loads(data)

    def check(one):
        for name, want in model(words).items():
            np.testing.assert_allclose(one(words)[name], want)

    check(other)
    other.save(str(tmp_path / "m.keras"))
    if k.__version__.startswith("3.12."):
        pytest.xfail("This Keras cannot load tf_idf weights from any .keras file.")
    check(k.models.load_model(str(tmp_path / "m.keras")))


def test_a_model_is_itself_in_other_threads_while_it_is_copied(k, monkeypatch):
    model = k.Sequential([k.Input([4]), k.layers.Dense(1, tripled := lambda x: x * 3)])
    want, get_config, others = np.array(model(X)), k.layers.Dense.get_config, []

    def midway(layer):
        if not others:
            others.extend([pool.submit(model, X), pool.submit(copy, model)])
            wait(others, timeout=0.5)
        return get_config(layer)

    monkeypatch.setattr(k.layers.Dense, "get_config", midway)
    with ThreadPoolExecutor(1) as pool:
        first = copy(model)
    for found in (first(X), others[0].result(), others[1].result()(X)):
        np.testing.assert_allclose(found, want, atol=1e-6)
    assert model.layers[0].activation is tripled


def takes_an_object(k):
    class Shift(k.layers.Layer):
        def __init__(self, settings):
            super().__init__()
            self.amount = settings.amount

        def call(self, x):
            return x + self.amount

    return Shift(types.SimpleNamespace(amount=2.0))


def uses_a_global(k):
    """As in a script or a notebook, whose globals another process does not have."""
    function = eval("lambda x: x + X[0]", {"X": X, "__name__": "__main__"})
    return k.layers.Lambda(function, output_shape=(4,))


@pytest.mark.parametrize("build", [takes_an_object, uses_a_global])
def test_what_the_format_of_keras_cannot_carry(k, build, tmp_path):
    """If a later Keras can, the code that does it here may go."""
    layer, path = build(k), str(tmp_path / "m.keras")
    model = k.Sequential([k.Input([4]), layer])
    np.testing.assert_array_equal(copy(model)(X), model(X))
    with pytest.raises(Exception, match="get_config|'X' is not defined|[Ss]erializ"):
        model.save(path)
        k.models.load_model(path, {type(layer).__name__: type(layer)}, safe_mode=False)(X)


class Backbone(keras.Model):
    def __init__(self):
        given = keras.Input([4])
        super().__init__(given, keras.layers.Dense(1)(given))


class OlderBackbone(tf_keras.Model):
    def __init__(self):
        given = tf_keras.Input([4])
        super().__init__(given, tf_keras.layers.Dense(1)(given))


def test_a_graphs_subclass_loads_in_a_process_that_has_made_none(k):
    kind = Backbone if k is keras else OlderBackbone
    model = kind()
    data, want = _pickling.to_bytes(model), model(X)
    kind.__bases__ = (k.Model,)
    np.testing.assert_allclose(pickle.loads(data)(X), want, atol=1e-6)


def test_a_model_that_multiplies_tensors(k):
    given = k.Input([2])
    assert copy(k.Model(given, given * 3))(np.ones((1, 2))).numpy().tolist() == [[3, 3]]
