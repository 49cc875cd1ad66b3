"""Driver and child process: the format of checkpoints, and what a `fit` must remember."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf._checkpoints._files import (
        Entry,
        RunRecord,
        cannot_use,
        entries,
        finish_run,
        newest,
        open_run,
        read,
    )
    from sparktf._checkpoints._fit import (
        CheckpointOptions,
        Checkpoints,
        Progress,
        Resumable,
        Training,
    )
    from sparktf._checkpoints._following import follow_checkpoints
    from sparktf._checkpoints._numberings import Encoded, Ids, Numbering, TableIds
    from sparktf._checkpoints._parts import Array, Unreadable, chunk_ranges, rows_of
    from sparktf._checkpoints._variables import (
        checksum,
        handles_of,
        numeric_variables,
        read_variable,
        write_rows,
        write_variable,
    )
    from sparktf._checkpoints._warm_start import WarmStart
    from sparktf._checkpoints._weights import describe_weights
    from sparktf._checkpoints._writing import Peers
else:  # only some of them may import TensorFlow
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "_files": [
                "Entry",
                "RunRecord",
                "cannot_use",
                "entries",
                "finish_run",
                "newest",
                "open_run",
                "read",
            ],
            "_fit": ["CheckpointOptions", "Checkpoints", "Progress", "Resumable", "Training"],
            "_following": ["follow_checkpoints"],
            "_numberings": ["Encoded", "Ids", "Numbering", "TableIds"],
            "_parts": ["Array", "rows_of", "Unreadable", "chunk_ranges"],
            "_variables": [
                "checksum",
                "handles_of",
                "numeric_variables",
                "read_variable",
                "write_rows",
                "write_variable",
            ],
            "_warm_start": ["WarmStart"],
            "_weights": ["describe_weights"],
            "_writing": ["Peers"],
        },
    )

__all__ = [
    "Array",
    "CheckpointOptions",
    "Checkpoints",
    "Encoded",
    "Entry",
    "Ids",
    "Numbering",
    "Peers",
    "Progress",
    "Resumable",
    "RunRecord",
    "TableIds",
    "Training",
    "Unreadable",
    "WarmStart",
    "cannot_use",
    "checksum",
    "chunk_ranges",
    "describe_weights",
    "entries",
    "finish_run",
    "follow_checkpoints",
    "handles_of",
    "newest",
    "numeric_variables",
    "open_run",
    "read",
    "read_variable",
    "rows_of",
    "write_rows",
    "write_variable",
]
