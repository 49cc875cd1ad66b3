"""Any process: the one mapping between column types and tensors."""

from sparktf.io._schema._columns import (
    STRING,
    Flat,
    Leaf,
    flatten_leaf,
    is_row,
    nulls_message,
    plan_columns,
    plan_leaves,
    require_columns,
    require_fill,
    require_supported,
)
from sparktf.io._schema._from_tensors import arrow_type, named_parts, tensor_to_arrow
from sparktf.io._schema._profile import (
    FLOAT32_LIMIT,
    ITEM,
    FieldPath,
    Profile,
    ValueFacts,
    merge_facts,
    observe_values,
)

__all__ = [
    "FLOAT32_LIMIT",
    "ITEM",
    "STRING",
    "FieldPath",
    "Flat",
    "Leaf",
    "Profile",
    "ValueFacts",
    "arrow_type",
    "flatten_leaf",
    "is_row",
    "merge_facts",
    "named_parts",
    "nulls_message",
    "observe_values",
    "plan_columns",
    "plan_leaves",
    "require_columns",
    "require_fill",
    "require_supported",
    "tensor_to_arrow",
]
