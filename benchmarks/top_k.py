"""The top 100 of 200,000 items, DataFrame to DataFrame, beside TFRS BruteForce in a pandas UDF.

python -m benchmarks.top_k [USERS]
"""

import sys
import tempfile

import numpy as np
import pandas as pd
from pyspark.sql import functions as F

import sparktf
from benchmarks.measuring import record, report, seconds, session

ITEMS, SIZE, K = 200_000, 64, 100


def embeddings(spark, path, name, count, seed):
    centres, random = np.random.RandomState(0).randn(1000, SIZE), np.random.RandomState(seed)
    vectors = (centres[random.randint(1000, size=count)] + 0.5 * random.randn(count, SIZE)).astype(
        "float32"
    )
    pd.DataFrame({name: range(count), "embedding": list(vectors)}).to_parquet(
        path, row_group_size=5000
    )
    return spark.read.parquet(path), vectors


def brute_force(users, vectors):
    shared = users.sparkSession.sparkContext.broadcast(vectors)

    def search(frames):
        import tensorflow as tf
        import tensorflow_recommenders as tfrs

        index = tf.function(
            tfrs.layers.factorized_top_k.BruteForce(k=K).index(tf.constant(shared.value)),
            reduce_retracing=True,
        )
        for frame in frames:
            for start in range(0, len(frame), 256):
                part = frame[start : start + 256]
                scores, items = index(np.stack(part.embedding))
                found = {
                    "user": np.repeat(part.user.to_numpy(), K),
                    "rank": np.tile(np.arange(1, K + 1), len(part)),
                }
                yield pd.DataFrame(
                    {**found, "item": items.numpy().ravel(), "score": scores.numpy().ravel()}
                )

    return users.repartition(2).mapInPandas(search, "user long, rank int, item long, score float")


def main(folder, count):
    spark = session(settings={"spark.executorEnv.TF_USE_LEGACY_KERAS": "1"})
    users, _ = embeddings(spark, f"{folder}/users", "user", count, 1)
    items, vectors = embeddings(spark, f"{folder}/items", "item", ITEMS, 2)
    ids = {"query_id": "user", "candidate_id": "item"}
    contenders = {
        "peer": lambda asking: brute_force(asking, vectors),
        "exact": lambda asking: sparktf.top_k(asking, items, K, **ids),
        "approximate": lambda asking: sparktf.top_k(asking, items, K, **ids, approximate=True),
    }
    took = {}
    for name, make in contenders.items():
        make(users.limit(600)).write.parquet(f"{folder}/warm {name}")
        took[name] = seconds(
            lambda name=name, make=make: make(users).write.parquet(f"{folder}/{name}")
        )
    pairs = {
        name: spark.read.parquet(f"{folder}/{name}").where(F.col("user") % 20 == 0) for name in took
    }
    recall = {
        name: df.join(pairs["peer"], ["user", "item"], "semi").count() / pairs["peer"].count()
        for name, df in pairs.items()
    }
    report(", ".join(f"{name} {took[name]:.1f} s at recall {recall[name]:.4f}" for name in took))
    report(
        f"exact {took['peer'] / took['exact']:.2f}x the peer; "
        f"approximate {took['exact'] / took['approximate']:.2f}x exact"
    )
    record("the exact top 100", took["peer"] / took["exact"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, int(sys.argv[1]) if sys.argv[1:] else 100_000)
