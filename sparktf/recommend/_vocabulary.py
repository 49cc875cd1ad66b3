"""Driver, and any process for `layer()`: ids numbered by how often they occur."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparktf import _context, _html
from sparktf._platform import arrow, dataframes, folders, keys, manifests, paths, sessions, storage
from sparktf.errors import DataError
from sparktf.io._parquet._source import to_parquet_bytes
from sparktf.io._schema._profile import LINEAGE_KEY
from sparktf.recommend import _stored
from sparktf.recommend._counting import count_ids, id_type, number, with_earlier
from sparktf.recommend._looking_up import looked_up
from sparktf.recommend._stored import COLUMNS, INTEGERS, Facts

_Facts = Facts  # as the pickles of release 0.1.0 name it
_PICKLE_VERSION = 1
_LONGEST_LINEAGE = 100
_IDS_SHOWN = 10


class Vocabulary:
    """Ids by index. Index 0 stands for null and for every other id.

    Make one with `build_vocabulary`, `from_ids` or `load`. It can be used inside `train_fn`.
    """

    __module__ = "sparktf.recommend"  # as pickles name it

    def __init__(self, facts: Facts, rows: DataFrame | str | pa.Table) -> None:
        self._facts = facts
        self._rows = rows  # in Spark, in Parquet files, or here
        self._collected = rows if isinstance(rows, pa.Table) else None
        self._fingerprint: str | None = None
        if _context.current is not None:
            _context.vocabularies.append(self._table)

    def __len__(self) -> int:
        return self._facts.size

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self) - 1} {self._facts.type} ids, and the unknown one>"

    def _repr_html_(self) -> str:
        if self._collected is None and dataframes.is_dataframe(self._rows):
            frame: Any = self._rows
            table = dataframes.to_table(frame.where(F.col("index") <= _IDS_SHOWN)).sort_by("index")
        else:
            table = self._table().slice(0, _IDS_SHOWN)
        rows = zip(*(table[name].to_pylist() for name in COLUMNS), strict=True)
        more = len(self) - 1 - len(table)
        return _html.table(
            f"A vocabulary of {len(self) - 1:,} {self._facts.type} ids",
            ["index", "id", "rows"],
            [(0, "(any other)", self._facts.unknown_count), *rows],
            f"It has {more:,} more ids." if more else "",
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, "facts": asdict(self._facts), "ids": self._table()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        manifests.require_version(state["version"], _PICKLE_VERSION, "A pickled vocabulary")
        Vocabulary.__init__(self, Facts(**state["facts"]), state["ids"])

    def _table(self) -> pa.Table:
        if self._collected is None:
            if isinstance(self._rows, str):
                table = _stored.read_ids(self._rows)
            else:
                table = dataframes.to_table(self._rows)
            self._collected = table.sort_by("index").combine_chunks()
        return self._collected

    def _frame(self, spark: SparkSession) -> DataFrame:
        if isinstance(self._rows, str):
            if sessions.on_one_host(spark) or not storage.is_local(self._rows):
                return spark.read.parquet(dataframes.literal_path(self._rows))
        elif not isinstance(self._rows, pa.Table):
            return self._rows
        return dataframes.from_table(spark, self._table())

    @property
    def counts(self) -> NDArray[np.int64]:
        """Rows by index, the unknown ones at 0. Divide by the sum for sampling probabilities."""
        return np.append(self._facts.unknown_count, arrow.to_numpy(self._table()["count"]))

    @property
    def unknown(self) -> str | int:
        """A value that is no id. Use it in `fill=`, so that `layer()` gives 0 for a null."""
        values = self._table()["value"]
        is_text = self._facts.type == "string"
        spares: Any = (f"[UNK{n or ''}]" if is_text else -1 - n for n in itertools.count())
        return next(spare for spare in spares if values.index(spare).as_py() < 0)

    def layer(self, keras: Any = None, **options: Any) -> Any:
        """A Keras lookup from ids to the same indices. It holds the ids, and needs no file.

        `keras` is the module to make it with, `tf.keras` by default. Other options, such as
        `invert=True` or `name`, go to the layer.
        """
        if keras is None:
            import tensorflow as tf

            keras = tf.keras
        values = arrow.to_numpy(self._table()["value"])
        if self._facts.type == "string":
            lookup = keras.layers.StringLookup
        else:
            lookup, values = keras.layers.IntegerLookup, values.astype(np.int64)
        # Given a list, Keras 3 would widen all strings to the longest, and tf-keras would search
        # every id for layers whenever it lists a model's weights. But it can only save a list.
        layer = lookup(vocabulary=values, oov_token=self.unknown, **options)
        if lookup.__module__.startswith("tf_keras"):
            vars(layer)["input_vocabulary"] = values.tolist()
        return layer

    @classmethod
    def from_ids(cls, ids: Iterable[str | int]) -> Vocabulary:
        """Number these strings or integers from 1, in the order given. Each has the count 1."""
        values = _given_ids(ids)
        count, kind = len(values), "string" if values.type == pa.string() else "bigint"
        columns = [np.arange(1, count + 1), values, np.ones(count, np.int64)]
        return cls(Facts(kind, count + 1, 0), pa.table(columns, COLUMNS))

    def extend(
        self, df: DataFrame, column: str, *, min_count: int = 1, max_size: int | None = None
    ) -> Vocabulary:
        """A new vocabulary in which every index stays, and the new ids of a column follow.

        They are numbered by falling count, then by value, and `df`'s counts add to the old ones.

        Args:
            min_count: New ids that occur less often in `df` stay unknown.
            max_size: The most that `len()` may be. It cannot be less than it is now.
        """
        facts, kind = self._facts, id_type(df, column, self._facts.type)
        if kind != "string":
            kind = max(kind, facts.type, key=INTEGERS.index)
        counted = with_earlier(count_ids(df, {column: kind}), self._frame(df.sparkSession), kind)
        (found,) = number(counted, [kind], min_count, max_size, len(self))
        unknown = facts.unknown_count + found.unknown_count
        return Vocabulary(
            Facts(kind, found.size, unknown, self._lineage(df.sparkSession)), found.rows
        )

    def _lineage(self, spark: SparkSession) -> tuple[str, ...]:
        """Fingerprints of the numberings that this one begins with, and last its own."""
        if self._fingerprint is None:
            hashes = F.xxhash64("index", F.col("value").cast("string"))
            digest = self._frame(spark).agg(F.bit_xor(hashes)).collect()[0][0]
            self._fingerprint = f"{len(self)}:{digest % 2**64:016x}"
        return (*self._facts.extends, self._fingerprint)[-_LONGEST_LINEAGE:]

    def encode(self, df: DataFrame, column: str, output: str) -> DataFrame:
        """`df` with each id's index as `output`, which may be `column` itself."""
        id_type(df, column, self._facts.type)
        marks = {LINEAGE_KEY: list(self._lineage(df.sparkSession))}
        return looked_up(
            df, column, output, self._frame(df.sparkSession).select("value", "index"), 0, marks
        )

    def decode(self, df: DataFrame, column: str, output: str) -> DataFrame:
        """`df` with each index's id as `output`. The unknown index gives null."""
        id_type(df, column, "bigint")
        return looked_up(
            df, column, output, self._frame(df.sparkSession).select("index", "value"), None, {}
        )

    def save(self, path: storage.PathLike) -> None:
        """Write to a folder that is new or empty. docs/formats.md describes its contents."""
        storage.require_writable(url := paths.to_url(path))
        if storage.list_files(url):
            raise FileExistsError(f"{url} is not empty. Save the vocabulary to a new folder.")
        spark = sessions.existing_session()
        if spark is None or (storage.is_local(url) and not sessions.on_one_host(spark)):
            # Executors may not share this disk.
            storage.write_bytes(f"{url}/ids/part-0.parquet", to_parquet_bytes(self._table()))
        else:
            self._frame(spark).write.parquet(f"{url}/ids")
        _stored.write_manifest(url, self._facts)

    @classmethod
    def load(cls, path: storage.PathLike) -> Vocabulary:
        """Open a folder that `save` wrote. Later changes to that folder do not affect it."""
        url, spark = paths.to_url(path), sessions.existing_session()
        if spark is not None and (sessions.on_one_host(spark) or folders.shared_folder(spark)):
            with folders.new_folder(spark, folders.parent_folder(spark, None)) as own:
                return cls(_stored.copy(url, own), f"{own}/ids")
        with tempfile.TemporaryDirectory(dir=storage.local_folder()) as own:
            return cls(
                _stored.copy(url, own),
                _stored.read_ids(f"{own}/ids").sort_by("index").combine_chunks(),
            )


def _given_ids(ids: Iterable[str | int]) -> pa.Array:
    if isinstance(ids, (str, bytes, Set, Mapping)) or dataframes.is_dataframe(ids):
        raise TypeError(
            f"ids must be a list or an array, in the order of their indices, not a "
            f"{type(ids).__name__}. For a DataFrame, use build_vocabulary."
        )
    try:
        values = arrow.plain(ids if isinstance(ids, (pa.Array, pa.ChunkedArray)) else pa.array(ids))
        if pa.types.is_integer(values.type):
            values = values.cast(pa.int64())
        elif arrow.is_bytes(values.type):
            values = values.cast(pa.string())
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"ids must be all strings or all 64-bit integers: {error}") from None
    if not len(values) or values.null_count:
        raise DataError("ids is empty, or holds a null. Index 0 stands for null, so leave it out.")
    if values.type not in (pa.int64(), pa.string()):
        raise DataError(f"ids must be strings or integers, and these are {values.type}. Cast them.")
    if len(repeats := (counts := values.value_counts()).filter(pc.greater(counts.field(1), 1))):
        raise DataError(f"ids holds {repeats[0][0].as_py()!r} more than once. Drop the repeats.")
    return values


def build_vocabulary(
    df: DataFrame, column: str, *, min_count: int = 1, max_size: int | None = None
) -> Vocabulary:
    """Count the ids in a column or its arrays. Number them from 1 by falling count, then value.

    Args:
        min_count: Ids that occur less often are unknown.
        max_size: The most that `len()` may be, which counts the unknown id.
    """
    return build_vocabularies(df, [column], min_count=min_count, max_size=max_size)[column]


def build_vocabularies(
    df: DataFrame, columns: Sequence[str], *, min_count: int = 1, max_size: int | None = None
) -> dict[str, Vocabulary]:
    """What `build_vocabulary` gives for each of these columns, from one pass over `df`."""
    kinds = {column: id_type(df, column) for column in keys.names("columns", columns)}
    numbered = number(count_ids(df, kinds), list(kinds.values()), min_count, max_size)
    vocabularies = {}
    for (column, kind), found in zip(kinds.items(), numbered, strict=True):
        if found.size == 1:
            raise DataError(f"Column {column!r} has no id that occurs at least {min_count} times.")
        vocabularies[column] = Vocabulary(Facts(kind, found.size, found.unknown_count), found.rows)
    return vocabularies
