"""Driver and executor: `score(df, models, by=key)`, which brings each model to its rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf._platform import arrow, dataframes, jobs, keys, shipping
from sparktf.errors import DataError
from sparktf.io._schema._names import columns_of
from sparktf.scoring._executor._predictor import Predictor, load_group_model
from sparktf.scoring._serving._servable import Servable

#: The outputs of this predictor for these columns.
Predict = Callable[[Predictor, Sequence[pa.Array]], pa.Array]


class GroupModels:
    def __init__(self, df: DataFrame, models: DataFrame, by: str | Sequence[str] | None) -> None:
        if by is None or not dataframes.is_dataframe(models):
            raise TypeError("by= and a DataFrame of models from fit_by_group go together.")
        dataframes.require_batch("With by=, df", df)
        dataframes.require_batch("model", models)
        self._df, self._by = df, list(dict.fromkeys(columns_of(df, keys.names("by", by))))
        theirs = map(dataframes.column, columns_of(models, [*self._by, "model"]))
        models = models.select(*theirs).toDF(*self._by, "model")
        keys.require_exact(df.schema, self._by)
        for name in self._by:
            own, other = df.schema[name].dataType, models.schema[name].dataType
            if not dataframes.are_comparable(own, other):
                raise DataError(
                    f"The key {name!r} is {own.simpleString()} in the rows, and "
                    f"{other.simpleString()} in the models. Cast one of them."
                )
        self._keys = [f"k{at}" for at in range(len(self._by))]
        self._models = models.select(*self._key_columns(), "model").where("model is not null")
        if twice := self._models.groupBy(*self._keys).count().where("count > 1").take(1):
            raise DataError(
                f"There are {twice[0][-1]} models for {keys.describe(self._by, twice[0][:-1])}. "
                "Pass all of the key's columns as by=, or keep one model for each key."
            )

    def _key_columns(self) -> list[Column]:
        return [dataframes.column(n).alias(k) for n, k in zip(self._by, self._keys, strict=True)]

    def description(self) -> Servable:
        """One of the models, which an executor loads to describe it."""
        shipping.prepare(self._df.sparkSession)
        found = jobs.collect(self._models.select("model").coalesce(1).limit(1), _describe)
        if not any(found):
            raise DataError("The DataFrame of models holds none. Look at its column 'error'.")
        return next(filter(None, found))

    def with_column(
        self,
        name: str,
        predictor: Predictor,
        predict: Predict,
        read: Sequence[str],
        kind: T.DataType,
    ) -> DataFrame:
        df, width = self._df, len(self._df.columns)
        own = [
            F.col(f"c{df.columns.index(n)}").alias(k)
            for n, k in zip(self._by, self._keys, strict=True)
        ]
        rows = dataframes.by_position(df).select("*", *own)
        both = rows.unionByName(self._models, allowMissingColumns=True).repartition(*self._keys)
        both = keys.with_starts(both, self._keys, F.col("model").isNull())
        positions = [df.columns.index(column) for column in read]
        work = functools.partial(_score, self._by, predictor, predict, positions, width)
        fields = [T.StructField(f.name, f.dataType, True, f.metadata) for f in df.schema]
        return both.mapInArrow(work, T.StructType([*fields, T.StructField(name, kind)]))


def _describe(batches: Iterable[pa.RecordBatch]) -> Servable | None:
    for batch in batches:
        return load_group_model(batch.column(0)[0].as_py())
    return None


def _score(
    by: Sequence[str],
    predictor: Predictor,
    predict: Predict,
    positions: Sequence[int],
    width: int,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """A batch has the rows' columns, the keys and `model`. A key's model precedes its rows."""
    for key, parts in keys.groups(batches, range(width, width + len(by))):
        first, own, where = next(parts), None, keys.describe(by, key)
        model = arrow.plain(first.column("model"))[0].as_py()
        for part in filter(len, itertools.chain([first.slice(int(model is not None))], parts)):
            if model is None:
                result = predictor.without_model(len(part), by)
            else:
                own = own or predictor.with_model(load_group_model(model), where)
                result = predict(own, [part.column(at) for at in positions])
            yield pa.RecordBatch.from_arrays(
                [*part.columns[:width], result], [*part.schema.names[:width], "result"]
            )
