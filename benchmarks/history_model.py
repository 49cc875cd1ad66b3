"""The model that benchmarks/quality.py trains: a user is the sum of the films that they have rated.

Each step hides a fifth of each history, and learns to rank those films above all unseen ones. Its
settings were chosen on that benchmark's validation rows.
"""

import keras
import numpy as np
import tensorflow as tf

WIDTH, EPOCHS, BATCH = 192, 150, 122


def bumps(values, centres, width):
    """A number as its closeness to each of some centres."""
    return np.exp(-(((np.asarray(values, float)[:, None] - centres) / width) ** 2))


def film_features(films):
    genres = films.genres.str.get_dummies().to_numpy()
    year = films.title.str.extract(r"\((\d{4})\)")[0].astype(float).fillna(1995)
    parts = [
        genres / np.sqrt(genres.sum(1, keepdims=True)),
        bumps(year, np.r_[1930:1985:8, 1986:2020:2], 2.5),
        bumps(np.log(films.ratings), np.arange(0.5, 5.6, 0.7), 0.6),
        bumps(films.liking, np.arange(-1, 1, 0.3), 0.3),
    ]
    return np.hstack(parts).astype("float32")


def time_features(seconds):
    return bumps(np.asarray(seconds) / 31_557_600 + 1970, np.arange(1996, 2020), 1).ravel()


class HistoryModel(keras.Model):
    """It is called on a sparse "history" and dense "times", and gives the user's vector."""

    def __init__(self, features, counts):
        super().__init__()
        self.features, self.seeds = features, keras.random.SeedGenerator(0)

        def weight(rows, decay):
            first = keras.initializers.RandomNormal(stddev=0.01)
            return self.add_weight([rows, WIDTH], first, regularizer=keras.regularizers.L2(decay))

        self.films, self.times = weight(len(features), 3e-4), weight(48, 9e-4)
        self.seen, self.offered = (weight(features.shape[1], 9e-4) for _ in range(2))
        self.bias = self.add_weight(
            [len(features), 1], keras.initializers.Constant(np.log(counts)[:, None] / 2)
        )

    def users(self, history, times, training=False):
        history /= (tf.reduce_sum(history, 1, True) + 1) ** 0.4
        vectors = history @ self.films + history @ self.features @ self.seen + times @ self.times
        if training:
            vectors = keras.random.dropout(vectors, 0.3, seed=self.seeds)
        return tf.pad(vectors, [[0, 0], [0, 1]], constant_values=1)

    def candidates(self):
        return tf.concat([self.films + tf.matmul(self.features, self.offered), self.bias], 1)

    def call(self, row):
        return self.users(tf.sparse.to_dense(row["history"]), row["times"])

    def compute_loss(self, x, y=None, y_pred=None, sample_weight=None, training=True):
        history = tf.sparse.to_dense(x["history"])
        shown = history * tf.cast(
            keras.random.uniform(tf.shape(history), seed=self.seeds) < 0.8, "float32"
        )
        hidden, users = history - shown, self.users(shown, x["times"], True)
        scores = tf.nn.log_softmax(
            tf.matmul(users, self.candidates(), transpose_b=True) - 1e4 * shown
        )
        each = tf.reduce_sum(hidden * scores, 1) / tf.sqrt(40 * (tf.reduce_sum(hidden, 1) + 1))
        return tf.add_n(self.losses) - tf.reduce_mean(each)


def fit(rows, features, counts):
    keras.utils.set_random_seed(0)
    model = HistoryModel(features, counts)
    model.compile(keras.optimizers.Adam(0.005, use_ema=True, ema_momentum=0.98))
    data = rows.dataset(BATCH, features=["history", "times"], sparse="history", shuffle=True)
    model.fit(data, epochs=EPOCHS, verbose=0)
    return model
