"""Write each user's top 100 unseen films to Parquet, with TensorFlow Recommenders.

    python examples/recommender.py FOLDER OUTPUT

FOLDER is MovieLens's ml-latest-small (GroupLens; Harper and Konstan 2015).
"""

import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # TensorFlow Recommenders needs tf-keras

import pyspark
import tensorflow as tf
import tensorflow_recommenders as tfrs
from pyspark.sql import SparkSession

import sparktf


class TwoTowers(tfrs.Model):
    def __init__(self, users, films):
        super().__init__()
        self.user, self.film = (
            tf.keras.Sequential([ids.layer(), tf.keras.layers.Embedding(len(ids), 32)])
            for ids in (users, films)
        )
        self.chances = tf.constant((films.counts + 1) / films.counts.sum(), tf.float32)
        self.task = tfrs.tasks.Retrieval()

    def compute_loss(self, row, training=False):
        chances = tf.gather(self.chances, self.film.layers[0](row["title"]))
        user, film = self.user(row["userId"]), self.film(row["title"])
        return self.task(user, film, candidate_sampling_probability=chances)


def recommend(seen, valid, epochs=3):
    users, films = (sparktf.build_vocabulary(seen, name) for name in ("userId", "title"))

    def fit(train, valid):
        model = TwoTowers(users, films)
        model.compile(tf.keras.optimizers.Adagrad(0.1))
        batches = train.dataset(1024, shuffle=True)
        model.fit(batches, validation_data=valid.dataset(1024), epochs=epochs, verbose=2)
        return model.user, model.film

    user, film = sparktf.MirroredStrategyRunner(num_slots=2).run(fit, train=seen, valid=valid)
    asking = sparktf.score(seen.select("userId").distinct(), user, output="embedding")
    offered = sparktf.score(seen.select("title").distinct(), film, output="embedding")
    return sparktf.top_k(
        asking, offered, 100, query_id="userId", candidate_id="title", exclude=seen
    )


def main(folder, output):
    # A local-cluster master starts real executor processes, and needs these to do so.
    os.environ.setdefault("SPARK_HOME", os.path.dirname(pyspark.__file__))
    os.environ.setdefault("SPARK_SCALA_VERSION", "2.12" if pyspark.__version__ < "4" else "2.13")
    spark = SparkSession.builder.master("local-cluster[2,1,1024]").getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    read = spark.read.options(header=True, inferSchema=True, escape='"').csv
    ratings = read(f"{folder}/ratings.csv").join(read(f"{folder}/movies.csv"), "movieId")
    seen, test = ratings.select("userId", "title").randomSplit([0.8, 0.2], seed=0)
    recommend(seen, test).write.parquet(output)
    found = test.join(spark.read.parquet(output), ["userId", "title"], "semi")
    print("Share of test pairs in the lists:", found.count() / test.count())


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(os.path.abspath, sys.argv[1:]))
