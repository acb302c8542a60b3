"""Kept columns: one type for each over a whole store, with nothing lost on the way."""

import json
from collections.abc import Collection

import pyarrow as pa

from jaxreturns.files import cells
from jaxreturns.files.cells import pc

_EXPONENT = r"([eE][-+]?[012]?\d?\d)?"  # Up to 299, so that a code such as 12e345 does not become infinite.


def natural_type(column: pa.Array, decimal_comma: bool) -> pa.DataType:
    """The narrowest type that holds the values of a text column. "007" stays text."""
    column = cells.tidy(column)
    if column.null_count == len(column):
        return pa.null()
    point = "," if decimal_comma else r"\."
    decimal = rf"^-?((0|[1-9]\d{{0,14}})({point}\d+)?{_EXPONENT}|(?i:nan|inf|infinity))$"
    for kind, pattern in ((pa.int64(), cells.INTEGER), (pa.float64(), decimal), (pa.bool_(), "(?i)^(true|false)$")):
        if cells.all_match(column, pattern):
            return kind
    return pa.string()


def common_type(kinds: Collection[pa.DataType]) -> pa.DataType:
    """A type that holds all of these, or else text."""
    try:
        schema = pa.unify_schemas([pa.schema({"column": kind}) for kind in kinds], promote_options="permissive")
    except pa.ArrowException:
        return pa.string()
    kind = schema[0].type
    return pa.string() if _has_empty_struct(kind) else kind


def as_type(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == kind:
        return column
    if column.null_count == len(column) or kind == pa.null():
        return pa.nulls(len(column), kind)
    if not pa.types.is_dictionary(kind):
        column = cells.whole(column)
    if pa.types.is_nested(column.type) and cells.is_text(kind):
        return as_json(column.to_pylist())
    if cells.is_text(column.type) and not cells.is_text(kind) and not cells.is_bytes(kind):
        column = pc.replace_substring(cells.tidy(column), ",", ".")
    return column.cast(kind)


def as_spelt(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Text cells for a CSV, as they were typed. Only a decimal comma changes, as the output has points."""
    return pc.replace_substring(column, ",", ".") if pa.types.is_floating(kind) else column


def as_json(values: Collection[object]) -> pa.Array:
    """Values that share no type, as text."""
    texts = [x if x is None or isinstance(x, str) else json.dumps(x, ensure_ascii=False, default=str) for x in values]
    return pa.array(texts, pa.string())


def _has_empty_struct(kind: pa.DataType) -> bool:
    """Parquet cannot hold one."""
    inner = [kind.field(place).type for place in range(kind.num_fields)]
    return (pa.types.is_struct(kind) and not inner) or any(map(_has_empty_struct, inner))
