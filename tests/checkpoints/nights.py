"""A recommender on two nights: users go through a lookup layer, and films are encoded in Spark."""

import numpy as np

import sparktf

WIDTH = 4


def build(k, users, films, optimizer=None, hidden=3, names=("users", "films")):
    """`films` is a number of rows."""
    k.utils.set_random_seed(len(users))
    given = {
        "user": k.Input([], dtype="string", name="user"),
        "film": k.Input([], dtype="int64", name="film"),
    }
    parts = [
        k.layers.Embedding(len(users), WIDTH, name=names[0])(users.layer(k)(given["user"])),
        k.layers.Embedding(films, WIDTH, name=names[1])(given["film"]),
    ]
    model = k.Model(
        given, k.layers.Dense(1)(k.layers.Dense(hidden, "tanh")(k.layers.Concatenate()(parts)))
    )
    model.compile(optimizer or k.optimizers.Adagrad(0.3), "mse")
    return model


def ratings(spark, users, films, rows=96):
    random = np.random.RandomState(len(users))
    found = [
        (f"u{random.choice(users)}", int(random.choice(films)), random.rand()) for _ in range(rows)
    ]
    return spark.createDataFrame(found, "user string, film long, y float").coalesce(1)


def batches(rows):
    return rows.dataset(16, features=["user", "film"], label="y")


def state(model):
    """The weights, and then the optimizer's slots."""
    slots = [v.numpy() for v in model.optimizer.variables if len(v.shape)]
    return [*model.get_weights(), *slots]


def table(df):
    return {row.id: row.embedding for row in df.collect()}


def indices(vocabulary):
    return {value: at for at, value in enumerate(vocabulary.layer().get_vocabulary()) if at}


def runner(slots, **options):
    return sparktf.MirroredStrategyRunner(num_slots=slots, shard_tables_above=0, **options)
