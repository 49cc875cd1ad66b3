"""Child process: the replicas and their devices, and what we change in tf.distribute."""

from sparktf._training.strategy._batches import (
    any_size,
    assemble_batch,
    cut_batch,
    fingerprint,
    fixed_rows,
    no_rows,
    rows_of,
    scaled_spec,
    take_rows,
)
from sparktf._training.strategy._collectives import REPLICAS_KEY, Group, Workers, instance_key_terms
from sparktf._training.strategy._comparing import differ, from_each, require_same
from sparktf._training.strategy._devices import all_workers, group_of, workers_of
from sparktf._training.strategy._install import patch_keras, patch_tensorflow
from sparktf._training.strategy._replica import (
    StepContext,
    WholeBatchReplica,
    current_replica,
    is_in_step,
    is_total,
)
from sparktf._training.strategy._shards import (
    Shards,
    answer_remaining_requests,
    beyond_table,
    free_unused_tables,
    has_sharded_tables,
    shards_of,
)
from sparktf._training.strategy._variables import create_eagerly, mirrored_of

__all__ = [
    "REPLICAS_KEY",
    "Group",
    "Shards",
    "StepContext",
    "WholeBatchReplica",
    "Workers",
    "all_workers",
    "answer_remaining_requests",
    "any_size",
    "assemble_batch",
    "beyond_table",
    "create_eagerly",
    "current_replica",
    "cut_batch",
    "differ",
    "fingerprint",
    "fixed_rows",
    "free_unused_tables",
    "from_each",
    "group_of",
    "has_sharded_tables",
    "instance_key_terms",
    "is_in_step",
    "is_total",
    "mirrored_of",
    "no_rows",
    "patch_keras",
    "patch_tensorflow",
    "require_same",
    "rows_of",
    "scaled_spec",
    "shards_of",
    "take_rows",
    "workers_of",
]
