"""Driver and child process: the format of checkpoints, and what a `fit` must remember."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf._checkpoints._files import RunRecord, finish_run, open_run
    from sparktf._checkpoints._fit import (
        CheckpointOptions,
        Checkpoints,
        Progress,
        Resumable,
        Training,
    )
    from sparktf._checkpoints._following import follow_checkpoints
    from sparktf._checkpoints._variables import (
        handles_of,
        numeric_variables,
        read_variable,
        write_variable,
    )
else:  # only some of them may import TensorFlow
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "_files": ["RunRecord", "finish_run", "open_run"],
            "_fit": ["CheckpointOptions", "Checkpoints", "Progress", "Resumable", "Training"],
            "_following": ["follow_checkpoints"],
            "_variables": ["handles_of", "numeric_variables", "read_variable", "write_variable"],
        },
    )

__all__ = [
    "CheckpointOptions",
    "Checkpoints",
    "Progress",
    "Resumable",
    "RunRecord",
    "Training",
    "finish_run",
    "follow_checkpoints",
    "handles_of",
    "numeric_variables",
    "open_run",
    "read_variable",
    "write_variable",
]
