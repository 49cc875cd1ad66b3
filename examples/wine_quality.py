"""Predict a wine's quality from named columns, in one of three ways.

    python examples/wine_quality.py FOLDER            # on two executors
    python examples/wine_quality.py FOLDER servers    # 4 workers, 2 servers, evaluator, TensorBoard
    python examples/wine_quality.py FOLDER pipeline   # a cross-validated Spark ML pipeline

FOLDER holds the CSV files of the Wine Quality data (Cortez et al. 2009, UCI; CC BY 4.0).
"""

import os
import sys
import tempfile

import keras
import pyspark
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import StandardScaler, VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import sparktf


def regressor(given, features, rate):
    hidden = keras.layers.Dense(32, "relu")(features)
    start = keras.initializers.Constant(6)  # a middling wine
    model = keras.Model(given, keras.layers.Dense(1, bias_initializer=start)(hidden))
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def on_named_columns(train_df, valid_df, runner):
    names = train_df.drop("quality").columns
    means, variances = (train_df.agg(*map(how, names)).first() for how in (F.avg, F.variance))

    def build():
        given = {name: keras.Input([1], name=name) for name in names}
        scale = keras.layers.Normalization(mean=list(means), variance=list(variances))
        return regressor(given, scale(keras.layers.Concatenate()(list(given.values()))), 0.01)

    def fit(train, valid):
        model = build()
        batches = train.dataset(128, label="quality", shuffle=True)
        model.fit(batches, validation_data=valid.dataset(512, label="quality"), epochs=8, verbose=2)
        return model

    def evaluate(checkpoint, valid):
        model = checkpoint.restore(build())
        return model.evaluate(valid.dataset(512, label="quality"), verbose=0, return_dict=True)

    return sparktf.score(valid_df, runner(evaluate).run(fit, train=train_df, valid=valid_df))


def as_pipeline(train_df, valid_df):
    def build(rate):
        given = keras.Input([11])
        return regressor(given, given, rate)

    network = sparktf.ml.KerasEstimator(
        build, labelCol="quality", epochs=8, batchSize=128, verbose=0
    )
    stages = [
        VectorAssembler(inputCols=train_df.drop("quality").columns, outputCol="raw"),
        StandardScaler(inputCol="raw", outputCol="features", withMean=True),
        network,
    ]
    grid = ParamGridBuilder().addGrid(network.modelParams, [{"rate": 1e-5}, {"rate": 0.01}])
    search = CrossValidator(
        estimator=Pipeline(stages=stages),
        estimatorParamMaps=grid.build(),
        evaluator=RegressionEvaluator(labelCol="quality"),
        numFolds=2,
        parallelism=2,
    ).fit(train_df)
    print("Cross-validated errors:", search.avgMetrics)
    return search.transform(valid_df)


def main(folder, way="executors"):
    # A local-cluster master starts real executor processes, and needs these to do so.
    os.environ.setdefault("SPARK_HOME", os.path.dirname(pyspark.__file__))
    os.environ.setdefault("SPARK_SCALA_VERSION", "2.12" if pyspark.__version__ < "4" else "2.13")
    master = {"executors": "local-cluster[2,1,1024]", "servers": "local[8]", "pipeline": "local[2]"}
    spark = SparkSession.builder.master(master[way]).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    wines = spark.read.csv(os.path.abspath(folder), sep=";", header=True, inferSchema=True)
    train_df, valid_df = wines.randomSplit([0.8, 0.2], seed=0)

    def runner(evaluate):
        if way == "executors":
            return sparktf.MirroredStrategyRunner(num_slots=2)
        return sparktf.ParameterServerRunner(
            num_workers=4, num_ps=2, evaluator=evaluate, tensorboard=logs
        )

    with tempfile.TemporaryDirectory() as logs:
        if way == "pipeline":
            scored = as_pipeline(train_df, valid_df)
        else:
            scored = on_named_columns(train_df, valid_df, runner)
    print("Error of always guessing the mean:", valid_df.agg(F.stddev("quality")).first()[0])
    print("Validation error:", RegressionEvaluator(labelCol="quality").evaluate(scored))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["servers"], ["pipeline"]):
        sys.exit(__doc__)
    main(*sys.argv[1:])
