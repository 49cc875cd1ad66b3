"""Any process with TensorFlow: an error for an id beyond its table, where a GPU gives zeros."""

from __future__ import annotations

import itertools

import numpy as np
import tensorflow as tf

from sparktf._training.step._captures import variable_spec

_COPIES = ("Identity", "Cast")


def _rows_of_table(op: tf.Operation) -> int | None:
    """If `op` takes rows of a variable."""
    if op.type not in ("ResourceGather", "GatherV2") or op.get_attr("batch_dims"):
        return None
    if op.type == "ResourceGather":
        handles = (outer for outer, inner in op.graph.captures if inner is op.inputs[0])
        return next((spec.shape[0] for spec in map(variable_spec, handles) if spec), None)
    source = op.inputs[0].op
    while source.type in _COPIES:
        source = source.inputs[0].op
    is_table = source.type == "ReadVariableOp" and tf.get_static_value(op.inputs[2]) == 0
    return op.inputs[0].shape[0] if is_table else None


@tf.autograph.experimental.do_not_convert
def check_lookups() -> None:
    """Add a check to each lookup that the function which is being traced has made so far.

    A check works entry by entry, so a step stays split. It waits for its lookup, whose own error
    on a CPU names the id.
    """
    ops = tf.compat.v1.get_default_graph().get_operations()
    for op in list(itertools.takewhile(lambda op: not op.name.startswith("gradient"), ops)):
        if rows := _rows_of_table(op):
            ids = op.inputs[1]
            with tf.control_dependencies([op]):
                tf.debugging.check_numerics(
                    tf.where((ids >= 0) & (ids < rows), 0.0, np.inf),
                    f"An id is beyond a table of {rows:,} rows. Give the Embedding more rows, or "
                    "number the ids with a Vocabulary",
                )
