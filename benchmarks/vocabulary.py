"""Time and memory of a vocabulary of 500,000 and of 5 million ids, with a 2 GB driver.

python -m benchmarks.vocabulary
"""

import sparktf
from benchmarks.measuring import drain, session, stage

if __name__ == "__main__":
    spark = session(settings={"spark.driver.memory": "2g"})
    sparktf.build_vocabulary(spark.range(9), "id")
    built = []
    for ids in (500_000, 5_000_000):
        df = spark.range(0, 2 * ids, 1, 8).selectExpr(f"concat('user', id % {ids}) user")
        with stage(f"{ids} ids, build"):
            built.append(sparktf.build_vocabulary(df, "user"))
        with stage(f"{ids} ids, encode {2 * ids} rows"):
            drain(built[-1].encode(df, "user", "index"))
    import keras

    for vocabulary in built:
        with stage(f"{len(vocabulary) - 1} ids, layer()"):
            vocabulary.layer(keras)
