import keras
import numpy as np
import pytest

import sparktf
from sparktf import Features, Pad
from tests.stacks import on_both

BIG = 2**60 + 1
ROWS = [(0, [BIG, None, 7], BIG), (1, [], None), (2, None, 9), (3, [9, 7, 7, 7], 7)]


@pytest.fixture
def stream(spark, tmp_path):
    df = spark.createDataFrame(ROWS, "n int, seen array<long>, item long")
    df.coalesce(1).write.parquet(str(tmp_path / "in"))
    return spark.readStream.schema(df.schema).parquet(str(tmp_path / "in"))


@pytest.mark.slow
@on_both
def test_encode_decode_and_score(spark, stream):
    items = sparktf.Vocabulary.from_ids([7, BIG])
    rows = items.encode(items.encode(stream, "seen", "indices"), "item", "index")
    given = keras.Input([3], dtype="int64", name="indices")
    model = keras.Model(given, keras.ops.sum(given * np.array([100, 10, 1]), axis=1))
    features = Features("indices", fill=0, pad={"indices": Pad(3, 9, "left", truncate=True)})
    rows = sparktf.score(items.decode(rows, "indices", "again"), model, inputs=features)
    query = rows.writeStream.format("memory").queryName("encoded").trigger(availableNow=True)
    assert query.start().awaitTermination(120)
    found = spark.table("encoded").orderBy("n").select("indices", "index", "again", "prediction")
    assert list(map(tuple, found.collect())) == [
        ([2, 0, 1], 2, [BIG, None, 7], 201),
        ([], 0, [], 999),
        (None, 0, None, 999),
        ([0, 1, 1, 1], 1, [None, 7, 7, 7], 111),
    ]


def test_what_needs_all_rows_names_foreach_batch(spark, stream, tmp_path):
    ids, table = {"query_id": "n", "candidate_id": "item"}, spark.sql("select 1 n, 1 item, 1 rank")
    for call in (
        lambda: sparktf.top_k(stream, table, 1, embedding="seen", **ids),
        lambda: sparktf.ranking_metrics(table, stream, k=1, **ids),
        lambda: sparktf.ranking_metrics(stream, table, k=1, **ids),
        lambda: sparktf.build_vocabulary(stream, "item"),
        lambda: sparktf.Vocabulary.from_ids([1]).extend(stream, "item"),
        lambda: sparktf.windows(stream, "item", by=None, order_by="n", length=2),
        lambda: sparktf.write_tfrecords(stream, tmp_path / "out"),
        lambda: sparktf.make_spark_converter(stream),
        lambda: sparktf.fit_by_group(stream, "n", len),
        lambda: sparktf.KerasEstimator(len, featuresCol="seen", labelCol="n").fit(stream),
        lambda: sparktf.MirroredStrategyRunner(num_slots=1).run(lambda rows: 0, rows=stream),
    ):
        with pytest.raises(sparktf.DataError, match="foreachBatch"):
            call()
