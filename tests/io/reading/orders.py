"""The order of shuffled rows in many settings. Run as a module, it prints their digests."""

import json
import tempfile
import zlib

import numpy as np
import pandas as pd

import sparktf

ROWS = 6000


def frame():
    ids = np.arange(ROWS)
    return pd.DataFrame(
        {
            "id": ids,
            "flag": ids % 3 == 0,
            "small": (ids % 100).astype("int8"),
            "pair": list(np.stack([ids, -ids], 1).astype("int32")),
            "image": list(np.add.outer(ids, np.arange(300)).astype("float32")),
            # The long ones lie together, so that some windows fill early.
            "text": [str(n) * (1500 if n < 500 else 1) for n in ids],
            "history": [np.arange(n % 4) + n for n in ids],
        }
    )


def epochs(folder):
    """For each setting, its name and the batches of two epochs."""
    frame().to_parquet(f"{folder}/rows", row_group_size=700)
    table = sparktf.make_spark_converter(f"{folder}/rows")
    for columns in (["id"], ["id", "image"], ["id", "text"], table.columns):
        for window, shard in ((20_000, (0, 1)), (700_000, (0, 1)), (2 << 20, (1, 2))):
            options = {"shuffle": True, "seed": 3, "shard": shard, "shuffle_bytes": window}
            dataset = table.dataset(998, features=columns, **options)
            yield f"{len(columns)} {columns[-1]} {window}", [*dataset, *dataset]


def digest(batches):
    return zlib.crc32(np.concatenate([batch["id"] for batch in batches]).tobytes())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({name: digest(batches) for name, batches in epochs(scratch)}, indent=2))
