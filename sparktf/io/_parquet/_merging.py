"""Driver or executor: one type for a column that two files store differently, with no loss."""

from __future__ import annotations

import pyarrow as pa

from sparktf._platform import arrow
from sparktf.errors import DataError


def common_type(
    name: str, one: pa.DataType, other: pa.DataType, file: str, ignore_case: bool
) -> pa.DataType:
    if one == other:
        return one
    one, other = arrow.plain_type(one), arrow.plain_type(other)
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other):
        # INT96 names no zone. A zone does not change the number that is stored, or the tensor.
        one, other = (pa.timestamp(kind.unit, "UTC") for kind in (one, other))
    try:
        if _merges_safely(one, other, ignore_case):
            schemas = [pa.schema([(name, kind)]) for kind in (one, other)]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        pass
    raise DataError(
        f"Column {name!r} is {other} in {file} and {one} in other files. "
        "Read them with Spark, cast the column, and pass the DataFrame."
    )


def _merges_safely(one: pa.DataType, other: pa.DataType, ignore_case: bool) -> bool:
    """Arrow would also widen integers to floats or decimals, and tensors of those round ids."""
    one, other = arrow.plain_type(one), arrow.plain_type(other)
    if pa.types.is_null(one) or pa.types.is_null(other):
        return True
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        fold = str.lower if ignore_case else str
        fields = {fold(field.name): field for field in one}
        return all(
            (same := fields.get(fold(field.name), field)).name == field.name
            and _merges_safely(same.type, field.type, ignore_case)
            for field in other
        )
    if arrow.is_sequence(one) and arrow.is_sequence(other):
        return _merges_safely(arrow.item_type(one), arrow.item_type(other), ignore_case)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return all(is_kind(one) == is_kind(other) for is_kind in kinds)
