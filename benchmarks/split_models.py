"""The models of `benchmarks.splitting`. Each gives a model, one batch, and how to compile it."""

import numpy as np
import tensorflow as tf

MODELS = {}
IDS = 5000


def model(function):
    MODELS[function.__name__] = function
    return function


def floats(*shape):
    return np.random.RandomState(0).rand(*shape).astype("float32")


def sequences(rows, length):
    """Of ids, padded with zeros."""
    random = np.random.RandomState(0)
    lengths = random.randint(length // 2, length + 1, (rows, 1))
    return random.randint(1, IDS, (rows, length)) * (np.arange(length) < lengths)


def regression(model, x):
    rows = tf.nest.flatten(x)[0].shape[0]
    return model, (x, floats(rows, 1)), {"loss": "mse"}


def stack(k, x, *layers):
    given = k.Input(x.shape[1:], dtype=x.dtype.name)
    return regression(k.Sequential([given, *layers, k.layers.Dense(1)]), x)


def subclassed(k, x, call, *layers):
    """`call` takes the batch and the layers."""

    class Own(k.Model):
        def __init__(self):
            super().__init__()
            self.parts, self.out = list(layers), k.layers.Dense(1)

        def call(self, x):
            return self.out(call(x, *self.parts))

    own = Own()
    own(x)
    return regression(own, x)


def hidden(k, width=256):
    return k.layers.Dense(width, "relu")


@model
def dense(k):
    return stack(k, floats(8192, 128), hidden(k, 512), hidden(k, 512), hidden(k, 512))


@model
def convolutions(k):
    layers = [k.layers.Conv2D(width, 3, activation="relu") for width in (32, 64, 64)]
    return stack(k, floats(256, 24, 24, 3), *layers, k.layers.MaxPool2D(), k.layers.Flatten())


@model
def layer_norm(k):
    norms = [k.layers.LayerNormalization() for _ in range(2)]
    return stack(k, floats(32768, 32), hidden(k), norms[0], hidden(k), norms[1])


@model
def batch_norm(k):
    norms = [k.layers.BatchNormalization() for _ in range(2)]
    return stack(k, floats(32768, 32), hidden(k), norms[0], hidden(k), norms[1])


@model
def dropout(k):
    return stack(k, floats(16384, 8), hidden(k), *(k.layers.Dropout(0.1) for _ in range(6)))


@model
def masked_lstm(k):
    return stack(
        k, sequences(1024, 24), k.layers.Embedding(IDS, 16, mask_zero=True), k.layers.LSTM(192)
    )


@model
def masked_gru(k):
    return stack(
        k, sequences(1024, 24), k.layers.Embedding(IDS, 16, mask_zero=True), k.layers.GRU(192)
    )


@model
def attention(k):
    ids = k.Input([96], dtype="int64")
    h = k.layers.Dense(128)(k.layers.Embedding(IDS, 8, mask_zero=True)(ids))
    h = k.layers.GlobalAveragePooling1D()(k.layers.MultiHeadAttention(4, 32)(h, h))
    return regression(k.Model(ids, k.layers.Dense(1)(h)), sequences(192, 96))


@model
def transformer(k):
    """Deep enough for tracing to outweigh the fixed costs of a first step."""
    layers, given = k.layers, k.Input([32, 64])
    h = given
    for _ in range(8):
        h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 32)(h, h))
        h = layers.LayerNormalization()(h + layers.Dense(64)(hidden(k, 128)(h)))
    out = layers.Dense(1)(layers.GlobalAveragePooling1D()(h))
    return regression(k.Model(given, out), floats(192, 32, 64))


@model
def pooled_embeddings(k):
    pooled = [k.layers.Embedding(IDS, 8, mask_zero=True), k.layers.GlobalAveragePooling1D()]
    return stack(k, sequences(16384, 4), *pooled, *(hidden(k, 512) for _ in range(3)))


@model
def ragged_lists(k):
    def call(x, item, first, second):
        seen = x["seen"].with_flat_values(second(first(item(x["seen"].flat_values))))
        return tf.reduce_mean(seen, 1)

    x = {"seen": tf.RaggedTensor.from_tensor(sequences(4096, 12), padding=0)}
    return subclassed(k, x, call, k.layers.Embedding(IDS, 16), hidden(k), hidden(k))


@model
def preprocessing(k):
    def call(x, *encoders):
        given = x["text"], x["word"], x["word"], x["x"], x["x"]
        found = [encoder(part) for encoder, part in zip(encoders, given, strict=True)]
        return tf.concat([tf.cast(part, tf.float32) for part in found], 1)

    words = np.char.add("w", sequences(16384, 24).astype(str))
    known = [f"w{at}" for at in range(100)]
    x = {"x": floats(16384, 64), "word": words[:, :1], "text": list(map(" ".join, words))}
    scale = k.layers.Normalization(mean=0.5, variance=2.0)
    scale.build([None, 64])
    return subclassed(
        k,
        {name: tf.constant(column) for name, column in x.items()},
        call,
        k.layers.TextVectorization(vocabulary=known, output_mode="multi_hot"),
        k.layers.StringLookup(vocabulary=known, output_mode="one_hot"),
        k.layers.Hashing(5),
        k.layers.Discretization([0.2, 0.5, 0.7]),
        scale,
    )


@model
def dcn(k):
    def call(x, *crosses):
        h = x
        for cross in crosses:
            h = x * cross(h) + h
        return h / 100

    return subclassed(k, floats(8192, 384), call, *(k.layers.Dense(384) for _ in range(3)))


@model
def dlrm(k):
    def call(x, layer):
        fields = tf.reshape(layer(x), [-1, 27, 32])
        dots = tf.matmul(fields, fields, transpose_b=True)
        lower = tf.ones_like(dots) - tf.linalg.band_part(tf.ones_like(dots), 0, -1)
        return tf.reshape(tf.boolean_mask(dots, lower), [tf.shape(dots)[0], 27 * 13])

    return subclassed(k, floats(8192, 13), call, k.layers.Dense(27 * 32))


@model
def retrieval(k):
    class Towers(k.Model):
        def __init__(self):
            super().__init__()
            self.user, self.item = (
                k.Sequential([k.layers.Embedding(IDS, 16), hidden(k), k.layers.Dense(64)])
                for _ in range(2)
            )

        def call(self, x):
            return tf.matmul(self.user(x[:, 0]), self.item(x[:, 1]), transpose_b=True)

    def loss(_, scores):
        return tf.nn.softmax_cross_entropy_with_logits(tf.eye(tf.shape(scores)[0]), scores)

    towers, pairs = Towers(), sequences(4096, 4)[:, :2]
    towers(pairs)
    return towers, (pairs, floats(4096, 1)), {"loss": loss}


@model
def losses_and_metrics(k):
    losses = [k.losses.CategoricalCrossentropy(), k.losses.Huber(), k.losses.KLDivergence()]
    metrics = [k.metrics.AUC(20), k.metrics.Precision(), k.metrics.TopKCategoricalAccuracy()]
    labels = np.eye(100, dtype="float32")[sequences(16384, 2)[:, 0] % 100]
    how = {"loss": lambda y, p: sum(loss(y, p) for loss in losses), "metrics": [*metrics, "acc"]}
    classifier = k.Sequential([k.Input([8]), k.layers.Dense(100, "softmax")])
    return classifier, (floats(16384, 8), labels), how
