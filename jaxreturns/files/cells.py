"""A column's cells as numbers, flags, times or labels, or the first cell that is not one."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

pc: Any = pyarrow.compute  # Its functions are made at import, so type checkers cannot see them.

_INTEGER = r"^(0|-?[1-9]\d{0,17})$"


class BadCell(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def tidy(column: Any) -> Any:
    """One plain array. Cells that are lists of one item, as in a column of shape (N, 1), give that item."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type) and not pa.types.is_struct(column.type):
        _require(column, pc.fill_null(pc.equal(pc.list_value_length(column), 1), False), "one value a step")
        return tidy(column.flatten())
    if is_text(column.type):
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        return pc.if_else(pc.equal(text, ""), None, text)
    return column


def numbers(column: Any, decimal_comma: bool, may_be_missing: bool = False) -> np.ndarray:
    """Finite floats, with NaN for a missing one where that is allowed."""
    floats = column
    if column.type not in (pa.float32(), pa.float64()):
        text = _with_points(column) if decimal_comma and is_text(column.type) else column
        floats = _convert(column, text, lambda cells: cells.cast(pa.float64(), safe=False), "a number")
    values = floats.to_numpy(zero_copy_only=False)
    _require(column, ~np.isinf(values) if may_be_missing else np.isfinite(values), "a finite number")
    return values


def flags(column: Any, decimal_comma: bool) -> np.ndarray:
    if pa.types.is_boolean(column.type) and not column.null_count:
        return column.to_numpy(zero_copy_only=False)
    digits = column
    if is_text(column.type):
        digits = pc.utf8_lower(_with_points(column) if decimal_comma else column)
        for words, digit in ((["true", "yes"], "1"), (["false", "no"], "0")):
            digits = pc.if_else(pc.is_in(digits, pa.array(words)), digit, digits)
    expected = "true or false, 1 or 0"
    values = _convert(column, digits, lambda cells: cells.cast(pa.float64()), expected).to_numpy(zero_copy_only=False)
    _require(column, (values == 0) | (values == 1), expected)
    return values == 1


def times(column: Any, decimal_comma: bool) -> tuple[np.ndarray, np.ndarray]:
    """Whole units and fractions, as one float64 cannot hold the gaps between nanosecond stamps. Dates give seconds."""
    _require(column, column.is_valid(), "a time")
    if is_text(column.type) and pc.match_substring_regex(column[0], r":|^\d+[-/.]\d+[-/.]\d").as_py():
        column = _dates(column)
    elif is_text(column.type) and pc.all(pc.match_substring_regex(column, r"^-?\d{1,19}$")).as_py():
        column = _convert(column, column, lambda cells: cells.cast(pa.int64()), "a time")
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[column.type.unit]
        whole, ticks = np.divmod(column.cast(pa.int64()).to_numpy(), per_second)
        return whole, ticks / per_second
    if pa.types.is_integer(column.type):
        return column.to_numpy().astype(np.int64), np.zeros(len(column))
    values = numbers(column, decimal_comma).astype(np.float64)
    _require(column, np.abs(values) < 2**63, "a time")
    whole = np.floor(values)
    return whole.astype(np.int64), values - whole


def labels(column: Any) -> Any:
    """Ids as text, so that 12, 12.0 and "12" in different files are one id."""
    if pa.types.is_floating(column.type):
        return pa.array([format(number, ".17g") for number in column.to_pylist()], pa.string())
    text = column.cast(pa.string())
    return pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1") if is_text(column.type) else text


def require_ids(column: Any) -> None:
    _require(column, pc.invert(column.is_null(nan_is_null=True)), "an id")


def natural_type(column: Any, decimal_comma: bool) -> Any:
    """The narrowest type that loses nothing of a text column. "007" stays text."""
    column = tidy(column)
    if column.null_count == len(column):
        return pa.null()
    point = "," if decimal_comma else r"\."
    decimal = rf"^-?(0|[1-9]\d{{0,14}})({point}\d+)?([eE][-+]?\d+)?$"
    for kind, pattern in ((pa.int64(), _INTEGER), (pa.float64(), decimal), (pa.bool_(), "(?i)^(true|false)$")):
        if pc.all(pc.match_substring_regex(column, pattern)).as_py():
            return kind
    return pa.string()


def as_type(column: Any, kind: Any) -> Any:
    if is_text(column.type) and not is_text(kind):
        column = pc.replace_substring(tidy(column), ",", ".")
    return pa.nulls(len(column)) if kind == pa.null() else column.cast(kind)


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _with_points(text: Any) -> Any:
    no_point = pc.fill_null(pc.invert(pc.match_substring(text, ".")), True)
    _require(text, no_point, "a decimal comma, as the file has semicolons and the column starts without points")
    return pc.replace_substring(text, ",", ".")


def _dates(column: Any) -> Any:
    text = pc.replace_substring_regex(column, r"^(\d{4})/(\d\d)/(\d\d)", r"\1-\2-\3")
    text = pc.replace_substring_regex(text, r"^(\d\d)\.(\d\d)\.(\d{4})", r"\3-\2-\1")
    text = pc.replace_substring_regex(pc.replace_substring(text, ",", "."), r" ?UTC$", "Z")
    zoned = pc.match_substring_regex(text[0], r":.*(Z|[-+]\d\d:?\d\d|[-+]\d\d)$").as_py()
    kind = pa.timestamp("ns", "UTC" if zoned else None)
    expected = "a date such as 2024-02-01 13:45:00.5 (01/02/2024 is ambiguous), with a zone on every row or on none"
    return _convert(column, text, lambda cells: cells.cast(kind), expected)


def _convert(shown: Any, cells: Any, convert: Callable[[Any], Any], expected: str) -> Any:
    def fails_by(row: int) -> bool:
        try:
            convert(cells[: row + 1])
        except pa.ArrowException:
            return True
        return False

    try:
        return convert(cells)
    except pa.ArrowException:
        raise _bad_cell(shown, bisect.bisect_left(range(len(cells)), True, key=fails_by), expected) from None


def _require(column: Any, good: Any, expected: str) -> None:
    good = np.asarray(good)
    if not good.all():
        raise _bad_cell(column, int(good.argmin()), expected)


def _bad_cell(column: Any, row: int, expected: str) -> BadCell:
    cell = column[row].as_py()
    return BadCell(row, f"expected {expected}, but it is {'empty' if cell is None else repr(cell)[:60]}")
