"""Child process: giving every worker the chief's weights before the first step."""

from __future__ import annotations

import numpy as np

from sparktf._checkpoints import checksum, numeric_variables, read_variable, write_variable
from sparktf._compat import KerasFlavour, Model
from sparktf._training.strategy import Workers, is_total, shards_of


def copy_chiefs_weights(keras: KerasFlavour, model: Model, workers: Workers) -> None:
    """Ranks differ where, say, only the chief loaded a file. They must not train like that."""
    if workers.count == 1:
        return
    variables = [
        v for v in numeric_variables(keras.weights(model)) if not is_total(v) and not shards_of(v)
    ]
    sums = np.zeros((workers.count, len(variables)), np.int64)
    sums[workers.index] = list(map(checksum, variables))
    sums = workers.sum(sums, "checksums")
    for at in np.flatnonzero((sums != sums[0]).any(axis=0)):
        value = read_variable(variables[at])
        wide = np.result_type(value, np.float32 if value.dtype.kind == "f" else np.int64)
        mine = value.astype(wide) if workers.index == 0 else np.zeros(value.shape, wide)
        write_variable(variables[at], workers.sum(mine, "weights"))
