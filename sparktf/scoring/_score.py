"""Driver: `score`."""

from __future__ import annotations

import functools
import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparktf._platform import dataframes, keys, quiet, storage
from sparktf.errors import DataError
from sparktf.io import SparkDatasetConverter
from sparktf.io._schema._columns import require_fill
from sparktf.io._schema._features import (
    Features,
    Pad,
    Selection,
    column_names,
    features_of,
    fills_of,
)
from sparktf.io._schema._names import find_columns, folding, ignores_case
from sparktf.scoring._by_group import GroupModels
from sparktf.scoring._driver._files import FileRows
from sparktf.scoring._driver._frames import sample_of, schema_of
from sparktf.scoring._driver._scanned import ScannedRows
from sparktf.scoring._executor._bad_rows import Batch
from sparktf.scoring._executor._predictor import Predictor
from sparktf.scoring._serving._feeding import Feed, leaf_of, with_fields_of
from sparktf.scoring._serving._servable import DEFAULT_OUTPUT, Servable

_LIKE_AN_ID = re.compile(r"(?i:(^|_)(u?u?id|key|path|ur[il]|file|(file)?name|sku))$|[a-z]I[dD]$")


def score(
    df: DataFrame | SparkDatasetConverter | storage.PathLike,
    model: Any,
    *,
    inputs: Features | Selection = None,
    output: str | Mapping[str, str] = DEFAULT_OUTPUT,
    batch_size: int | None = None,
    signature: str | None = None,
    fill: Mapping[str, Any] | float | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    safe_mode: bool = True,
    check_shapes: bool = True,
    on_error: str = "raise",
    preprocess: Callable[..., Any] | None = None,
    by: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    pad: Mapping[str, Pad | int | Sequence[int] | None] | None = None,
    ragged: str | Sequence[str] | None = None,
) -> DataFrame:
    """Return `df` with the model's outputs as further columns.

    Args:
        df: A DataFrame. Or a converter, or the path or URL of Parquet files: tasks then read
            those themselves, which with `keep` is much faster.
        model: A Keras model, or the path or URL of a .keras file, an .h5 file, or the folder of
            a Keras model, a SavedModel or an MLflow model.
            Or MLflow's `models:/` or `runs:/` URI, or a fitted `KerasModel`. With `by`, the result
            of `fit_by_group`.
        inputs: A column, a list, or `{model input: column}`. By default names are matched.
            Several scalar columns can feed one vector input. Or `Features`, whose short form is
            this with `fill`, `pad`, `ragged` and `preprocess`.
        output: The new column. Named outputs get one each, under their own names: a string
            here is put before those, and `{model output: column}` picks and renames them.
        batch_size: Rows in a call of the model; up to 1,024 by default.
        signature: The SavedModel function to call.
        fill: The value that stands in for nulls, by column, or one number for all numeric ones.
            Other nulls give a null output.
        custom_objects: Your own classes in a .keras or .h5 file, by name.
        safe_mode: False lets a model file run the code of its Lambda layers.
        check_shapes: Read a few rows now, so that arrays of the wrong length fail here. Turn it
            off where even a few rows of `df` are costly to compute.
        on_error: What happens to a row on which the model fails, such as a broken image. "raise"
            names the row and its column. "null" gives it a null output, and logs how many did.
        preprocess: The TensorFlow function that was mapped over the training dataset. `inputs`
            then names the columns that were its features.
        by: The key's column or columns. Each row gets the output of its key's model, or a null.
        keep: The columns of `df` that the result has, before the outputs. By default all.
        pad: A `Pad` or a length, by column. By default it is the one with which a runner trained.
        ragged: Array columns that are not padded.
    """
    rows = _rows_of(df)
    present = rows.stored_columns if isinstance(rows, FileRows) else rows.columns
    ignore_case = ignores_case(rows)
    find = functools.partial(find_columns, present=present, ignore_case=ignore_case)
    kept = present if keep is None else list(dict.fromkeys(find(_kept_columns(keep))))
    features = features_of(inputs, fill=fill, pad=pad, ragged=ragged, preprocess=preprocess)
    groups = None
    if by is not None or dataframes.is_dataframe(model):
        if isinstance(rows, FileRows):  # Spark must bring each key's rows together
            named = column_names(features.columns)
            named = [*named, *keys.names("by", by)] if named and by else rows.columns
            rows = rows.frame(list(dict.fromkeys([*kept, *find(named)])))
        groups = GroupModels(rows, model, by)
        model = groups.description()
    quiet.import_tensorflow()
    from sparktf.scoring._driver._preparing import prepare, require_unknown_padding

    loading = {"signature": signature, "custom_objects": custom_objects, "safe_mode": safe_mode}
    binding = prepare(rows, model, features, check_shapes, **loading)
    names, feeds = binding.feeds(rows.columns, ignore_case)
    servable = binding.model
    added = _output_columns(servable, output, kept, folding(ignore_case))
    types = schema_of(rows, names).types
    feeds = [with_fields_of(feed, types, ignore_case) for feed in feeds]
    leaves = [[leaf_of(f, names[at], types[at]) for at in f.columns] for f in feeds]
    require_unknown_padding(binding, names, feeds)
    fills = fills_of(binding.features.fill, dict(zip(names, types, strict=True)))
    if isinstance(binding.features.fill, Mapping):  # one number need only fit where it is used
        for name, kind in zip(names, types, strict=True):
            require_fill(name, kind, fills.get(name))
    predictor = Predictor(rows.sparkSession, binding, batch_size, on_error).filling(fills)
    has_shapes = on_error == "raise" and any(any(own[0].dims) or own[0].pad for own in leaves)
    is_uncounted = not predictor.null_rows.reaches_driver
    identifier = _identifier(rows, names)
    read = [*names, *filter(None, [identifier])]
    is_udf = keep is None and dataframes.arrow_udf() is not None
    scanned = None
    if not (groups or isinstance(rows, FileRows)):
        scanned = ScannedRows.of(rows, read if is_udf else [*kept, *read], is_udf)
    may_sample = check_shapes and (has_shapes or is_uncounted)
    if may_sample and (sample := sample_of(scanned.files if scanned else rows, names)):
        if has_shapes:
            _check_shapes(predictor, feeds, names, leaves, sample)
        if is_uncounted:
            predictor.tally(feeds, names, sample).warn_if_many("that come first")

    def predict(own: Predictor, columns: Sequence[pa.Array]) -> pa.Array:
        named = None if identifier is None else (identifier, columns[-1])
        return own(feeds, Batch(names, columns[: len(names)], named), strict=True)

    result, of_rows = f"sparktf_{uuid.uuid4().hex}", functools.partial(predict, predictor)
    kind = from_arrow_type(servable.result_type)
    if groups is not None:
        scored = groups.with_column(result, predictor, predict, read, kind)
    elif isinstance(rows, FileRows):
        scored = _from_files(rows, kept, result, of_rows, read, kind)
    elif scanned is not None and is_udf:
        scored = rows.withColumn(result, scanned.udf(read, of_rows, kind))
    elif scanned is not None:
        scored = _from_files(scanned, kept, result, of_rows, read, kind)
    else:
        needed = map(dataframes.column, dict.fromkeys([*kept, *read]))
        narrow = rows if keep is None else rows.select(*needed)
        scored = _with_column(narrow, result, lambda *own: predict(predictor, own), read, kind)
    parts = []
    for key, column in added.items():
        value = F.col(result)[key] if key else F.col(result)
        is_number = pa.types.is_floating(dict(servable.outputs)[key])
        parts.append((value.cast("double") if is_number else value).alias(column))  # for evaluators
    if keep is None:
        return scored.select("*", *parts).drop(result)
    return scored.select(*map(dataframes.column, kept), *parts)


def _rows_of(df: object) -> DataFrame | FileRows:
    if isinstance(df, (str, os.PathLike, SparkDatasetConverter)):
        return FileRows.of(df)
    if not dataframes.is_dataframe(df):
        raise TypeError(
            "df must be a Spark DataFrame, a converter or the path of Parquet files, "
            f"not {type(df).__name__}."
        )
    return cast(DataFrame, df)


def _kept_columns(keep: str | Sequence[str]) -> list[str]:
    return [] if isinstance(keep, (list, tuple)) and not keep else keys.names("keep", keep)


def _identifier(df: DataFrame | FileRows, inputs: Sequence[str]) -> str | None:
    """The column by which an error names a row: the first that is called like an id, or a number.

    Other strings could be long, and would cross into Python for nothing.
    """
    uses, taken = Counter(name.lower() for name in df.columns), set(inputs)
    fields = [f for f in df.schema if f.name and uses[f.name.lower()] == 1 and f.name not in taken]
    numbers = [f.name for f in fields if isinstance(f.dataType, T.IntegralType)]
    scalars = [f.name for f in fields if isinstance(f.dataType, (T.IntegralType, T.StringType))]
    return next(iter([*filter(_LIKE_AN_ID.search, scalars), *numbers]), None)


def _check_shapes(
    predictor: Predictor,
    feeds: Sequence[Feed],
    names: Sequence[str],
    leaves: Sequence[Any],
    columns: Sequence[pa.Array],
) -> None:
    for row in (~predictor.with_nulls(feeds, names, columns)).nonzero()[0]:
        for feed, own in zip(feeds, leaves, strict=True):
            predictor.components(feed, own, [column.slice(row, 1) for column in columns])


def _output_columns(
    model: Servable,
    output: str | Mapping[str, str],
    present: Sequence[str],
    fold: Callable[[str], str],
) -> dict[str, str]:
    names = [name for name, _ in model.outputs]
    if isinstance(output, Mapping):
        if not output or not set(output) <= set(names):
            found = f"the outputs {names}" if model.is_named else "one output, without a name"
            raise DataError(f"The model has {found}, and output= names {list(output)}.")
        added = dict(output)
    elif not isinstance(output, str):
        raise TypeError(f"output must be a column's name or a dict, not {output!r}.")
    elif model.is_named:
        added = {n: n if output == DEFAULT_OUTPUT else f"{output}_{n}" for n in names}
    else:
        added = {"": output}
    taken = [fold(name) for name in (*present, *added.values())]
    for column in added.values():
        if taken.count(fold(column)) > 1:
            raise DataError(f"There is a column {column!r} already. Pass another name as output=.")
    return added


def _with_column(
    df: DataFrame, name: str, predict: Callable[..., pa.Array], names: Sequence[str], kind: Any
) -> DataFrame:
    arrow_udf = dataframes.arrow_udf()
    if arrow_udf is not None:  # only the model's columns cross into Python
        udf = arrow_udf(predict, kind)
        rows = dataframes.as_rows(df, names[0])
        return rows.withColumn(name, udf(*map(dataframes.column, names)))
    positions = [df.columns.index(column) for column in names]

    def append(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            result = predict(*(batch.column(at) for at in positions))
            yield pa.RecordBatch.from_arrays([*batch.columns, result], [*batch.schema.names, name])

    schema = T.StructType([*df.schema.fields, T.StructField(name, kind)])
    return dataframes.by_position(df).mapInArrow(append, schema)


def _from_files(
    rows: FileRows | ScannedRows,
    kept: Sequence[str],
    name: str,
    predict: Callable[[Sequence[pa.Array]], pa.Array],
    names: Sequence[str],
    kind: T.DataType,
) -> DataFrame:
    def compute(columns: Sequence[pa.Array]) -> list[pa.Array]:
        return [*columns[: len(kept)], predict(columns[len(kept) :])]

    return rows.mapped([*kept, *names], compute, [*rows.fields(kept), T.StructField(name, kind)])
