"""`exact=False` against NumPy: each replica's own rows, and averages by row count."""

import numpy as np
import tensorflow as tf

from tests.training.cases import IDS, ROWS, X, batches

TARGET = X.sum(axis=1, keepdims=True) + X[:, :1] ** 2
RATE = 0.1


def shares(replicas, rows=ROWS, size=16):
    """The rows of each replica that has any, step by step."""
    for start in range(0, rows, size):
        parts = np.array_split(np.arange(start, min(start + size, rows)), replicas)
        yield [part for part in parts if len(part)]


def average(values, parts):
    return np.average(values, axis=0, weights=[len(part) for part in parts])


def worst_row_and_own_mean(k, replicas):
    """A loss, a log and a variable that each replica finds on its own, and a metric of all."""

    class Model(k.Model):
        def __init__(self):
            super().__init__()
            self.dense = k.layers.Dense(1, use_bias=False, kernel_initializer="ones")
            self.table = k.layers.Embedding(6, 1, embeddings_initializer="zeros")
            self.seen = self.add_weight(name="seen", shape=[], initializer="zeros", trainable=False)
            self.error = k.metrics.RootMeanSquaredError(name="error")

        def call(self, x):
            return self.dense(x[0]) + self.table(x[1])

        def train_step(self, data):
            with tf.GradientTape() as tape:
                p = self(data[:2])
                loss = tf.reduce_max(data[2] - p)
            grads = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(grads, self.trainable_weights, strict=True))
            self.seen.assign_add(tf.reduce_max(data[0]))
            self.error.update_state(data[2], p)
            return {"worst": loss, "error": self.error.result()}

    model, steps = Model(), []
    model((X, IDS[:, 0]))
    model.compile(k.optimizers.SGD(RATE))
    record = k.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: steps.append(dict(logs)))
    model.fit(batches(X, IDS[:, 0], TARGET), verbose=0, callbacks=[record])
    kernel, table, seen, squares, wanted = np.ones(4), np.zeros(6), 0, [], []
    for parts in shares(replicas):
        errors = TARGET[:, 0] - X @ kernel - table[IDS[:, 0]]
        worst = [part[np.argmax(errors[part])] for part in parts]
        kernel = kernel + RATE * average(X[worst], parts)
        table = table + RATE * average(np.eye(6)[IDS[worst, 0]], parts)
        seen += average([X[part].max() for part in parts], parts)
        squares += list(errors[np.concatenate(parts)] ** 2)
        wanted.append([average(errors[worst], parts), np.sqrt(np.mean(squares))])
    found = [model.dense.get_weights()[0].ravel(), model.table.get_weights()[0].ravel()]
    found += [model.seen.numpy(), [[log["worst"], log["error"]] for log in steps]]
    for one, want in zip(found, [kernel, table, seen, wanted], strict=True):
        np.testing.assert_allclose(one, want, atol=1e-4)


def batch_norm_of_own_rows_or_of_all(k, replicas):
    for synchronized in (False, True):
        norm = k.layers.BatchNormalization(momentum=0.5, synchronized=synchronized)
        model = k.Sequential([k.Input([4]), norm, k.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(batches(X[:34], TARGET[:34]), verbose=0)
        variance = np.ones(4)
        for parts in shares(1 if synchronized else replicas, 34):
            variance = (variance + average([X[part].var(0) for part in parts], parts)) / 2
        np.testing.assert_allclose(norm.moving_variance.numpy(), variance, atol=1e-4)


def gathers_and_random_numbers(k, replicas):
    class Model(k.Model):
        def __init__(self):
            super().__init__()
            self.dense = k.layers.Dense(1, use_bias=False, kernel_initializer="ones")
            self.dropout = k.layers.Dropout(0.5, seed=1)

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            context = tf.distribute.get_replica_context()
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(context.all_gather(self(data[0]), 0) ** 2)
            (gradient,) = tape.gradient(loss, self.trainable_weights)
            masks = context.all_gather(self.dropout(tf.ones([1, 64]), training=True), 0)
            ids = context.all_gather(context.replica_id_in_sync_group[None], 0)
            return {"loss": loss, "gradient": gradient, "masks": masks, "ids": ids}

    model, x = Model(), X[: 4 * replicas]
    model(x)
    model.compile("sgd")
    logs = model.train_on_batch(x, x, return_dict=True)
    np.testing.assert_allclose(logs["loss"], (x.sum(1) ** 2).sum(), rtol=1e-5)
    np.testing.assert_allclose(np.ravel(logs["gradient"]), 2 * x.T @ x.sum(1), rtol=1e-4)
    assert len(np.unique(logs["masks"], axis=0)) == replicas
    assert list(np.ravel(logs["ids"])) == list(range(replicas))


CASES = [worst_row_and_own_mean, batch_norm_of_own_rows_or_of_all, gathers_and_random_numbers]
