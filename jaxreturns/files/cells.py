"""A column's cells as numbers, flags or ids, or the first cell that is not one."""

import bisect
import importlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa

# Its functions are made at import, so a type checker would miss them after a plain import statement.
pc = importlib.import_module("pyarrow.compute")

INTEGER = r"^(0|-?[1-9]\d{0,17})$"


class BadCell(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, with no dictionary in between."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        values = column.dictionary
        return (values.cast(pa.string()) if is_text(values.type) else values).take(column.indices)
    return column


def tidy(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One plain array, with blank text as null. A list of one item, as in a column of shape (N, 1), gives that item."""
    column = whole(column)
    if isinstance(column, pa.ExtensionArray):
        return tidy(column.storage)
    if pa.types.is_nested(column.type):
        lengths = pc.list_value_length(column).fill_null(0) if is_list(column.type) else np.zeros(len(column))
        require(column, np.asarray(lengths) == 1, "one value a step")
        return tidy(column.flatten())
    if is_text(column.type):
        text = pc.utf8_trim_whitespace(utf8(column))
        return pc.if_else(pc.equal(text, ""), None, text)
    return column


def utf8(column: pa.Array) -> pa.Array:
    """Text, checked: readers leave that until a column is used."""
    raw = column.cast(pa.binary())
    return convert(raw, raw, lambda cells: cells.cast(pa.string()), "text saved as UTF-8")


def numbers(column: pa.Array, decimal_comma: bool, may_be_missing: bool = False) -> np.ndarray:
    """Finite floats, with NaN for a missing one where that is allowed."""
    floats = column
    if column.type not in (pa.float32(), pa.float64()):
        text = _with_points(column) if decimal_comma and is_text(column.type) else column
        floats = convert(column, text, lambda cells: cells.cast(pa.float64(), safe=False), "a number")
    values = floats.to_numpy(zero_copy_only=False)
    require(column, ~np.isinf(values) if may_be_missing else np.isfinite(values), "a finite number")
    return values


def flags(column: pa.Array, decimal_comma: bool, if_missing: bool | None = None) -> np.ndarray:
    if pa.types.is_boolean(column.type) and not column.null_count:
        return column.to_numpy(zero_copy_only=False)
    digits = column
    if is_text(column.type):
        digits = pc.utf8_lower(_with_points(column) if decimal_comma else column)
        for words, digit in ((["true", "yes"], "1"), (["false", "no"], "0")):
            digits = pc.if_else(pc.is_in(digits, pa.array(words)), digit, digits)
    expected = "true or false, 1 or 0"
    floats = convert(column, digits, lambda cells: cells.cast(pa.float64()), expected)
    if if_missing is not None:
        floats = floats.fill_null(float(if_missing))
    values = floats.to_numpy(zero_copy_only=False)
    require(column, (values == 0) | (values == 1), expected)
    return values == 1


def ids(column: pa.Array) -> pa.Array:
    """Integers where all are, or else text. 12, 12.0 and "12" are one id."""
    if column.null_count or pa.types.is_floating(column.type):
        require(column, pc.invert(column.is_null(nan_is_null=True)), "an id")
    if pa.types.is_integer(column.type) and column.type != pa.uint64():
        return column.cast(pa.int64())
    # Text is slow, so only the distinct ids are turned into it.
    coded = (column.cast(pa.float32()) if column.type == pa.float16() else column).dictionary_encode()
    text = _as_text(coded.dictionary)
    return (text.cast(pa.int64()) if all_match(text, INTEGER) else text).take(coded.indices)


def all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def convert(shown: pa.Array, cells: pa.Array, conversion: Callable[[pa.Array], pa.Array], expected: str) -> pa.Array:
    """`conversion(cells)`. Arrow does not say which cell fails, so that is found by bisection."""

    def fails_by(row: int) -> bool:
        try:
            conversion(cells[: row + 1])
        except pa.ArrowException:
            return True
        return False

    try:
        return conversion(cells)
    except pa.ArrowException:
        raise _bad_cell(shown, bisect.bisect_left(range(len(cells)), True, key=fails_by), expected) from None


def require(column: pa.Array, good: np.ndarray | pa.Array, expected: str) -> None:
    good = np.asarray(good)
    if not good.all():
        raise _bad_cell(column, int(good.argmin()), expected)


def _as_text(distinct: pa.Array) -> pa.Array:
    if pa.types.is_floating(distinct.type):
        return pa.array([format(number, ".17g") for number in distinct.to_pylist()], pa.string())
    if is_bytes(distinct.type):
        return pa.array([raw.decode(errors="backslashreplace") for raw in distinct.to_pylist()], pa.string())
    return pc.replace_substring_regex(distinct.cast(pa.string()), r"^(-?\d+)[.,]0+$", r"\1")


def _with_points(text: pa.Array) -> pa.Array:
    no_point = pc.fill_null(pc.invert(pc.match_substring(text, ".")), True)
    require(text, no_point, "a decimal comma, as the file has semicolons and the column starts without points")
    return pc.replace_substring(text, ",", ".")


def _bad_cell(column: pa.Array, row: int, expected: str) -> BadCell:
    cell = column[row].as_py()
    return BadCell(row, f"expected {expected}, but it is {'empty' if cell is None else repr(cell)[:60]}")
