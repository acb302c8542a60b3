"""A column of times or durations as numbers."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from jaxreturns.files import cells
from jaxreturns.files.cells import BadCell, pc

TimeUnit = Literal["s", "ms", "us", "ns", "days"]
SECONDS: dict[str, float] = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400}

DAY_FIRST, MONTH_FIRST = "day first", "month first"

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_A_DATE = "a date such as 2024-02-01 13:45:00.5 with a year of four digits, and a zone on every row or on none"
_EITHER_ORDER = r"^(\d\d?)[-/](\d\d?)[-/](\d{4})"
_TIME_OF_DAY = r"^\d{4}-\d\d-\d\d[ T]"


class Times(NamedTuple):
    """Whole units and fractions, as one float64 cannot hold the gaps between nanosecond stamps."""

    wholes: dict[str, np.ndarray]
    """The whole units under each order of day and month that the cells allow."""
    fractions: np.ndarray
    in_seconds: bool
    """False for plain numbers, whose unit is not known."""


def times(column: pa.Array, decimal_comma: bool) -> Times:
    cells.require(column, column.is_valid(), "a time")
    if cells.is_text(column.type):
        if cells.all_match(column[:1], r":|^\d+[-/.]\d+[-/.]\d|[A-Za-z]{3}"):
            return _dates(column)
        if cells.all_match(column, r"^-?\d{1,19}$"):
            column = cells.convert(column, column, lambda text: text.cast(pa.int64()), "a time")
    in_seconds = pa.types.is_temporal(column.type)
    if in_seconds:
        wholes, fractions = _seconds(column)
    elif pa.types.is_integer(column.type):
        wholes, fractions = column.to_numpy().astype(np.int64), np.zeros(len(column))
    else:
        values = cells.numbers(column, decimal_comma).astype(np.float64)
        cells.require(column, np.abs(values) < 2**63, "a time")
        wholes, fractions = np.floor(values).astype(np.int64), values - np.floor(values)
    return Times({DAY_FIRST: wholes, MONTH_FIRST: wholes}, fractions, in_seconds)


def durations(column: pa.Array, decimal_comma: bool) -> np.ndarray:
    if pa.types.is_duration(column.type):
        cells.require(column, column.is_valid(), "a duration")
        values = np.add(*_seconds(column))
    else:
        values = cells.numbers(column, decimal_comma)
    cells.require(column, values >= 0, "a duration of 0 or more")
    return values


def _seconds(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    if pa.types.is_time(column.type):
        column = column.cast(pa.time64("ns"))
    per_second = round(1 / SECONDS[column.type.unit])
    wholes, ticks = np.divmod(column.cast(pa.int64()).to_numpy(), per_second)
    return wholes, ticks / per_second


def _dates(column: pa.Array) -> Times:
    """Under each order that fits. Which is right may only show in another part of the column."""
    try:
        wholes, fractions = _seconds(_parse(column))
        return Times({DAY_FIRST: wholes, MONTH_FIRST: wholes}, fractions, True)
    except pa.ArrowInvalid:
        text = _respelt(column)
    readings, failures, fractions = {}, [], np.zeros(0)
    for order, year_first in ((DAY_FIRST, r"\3-\2-\1"), (MONTH_FIRST, r"\3-\1-\2")):
        iso = _two_digits(pc.replace_substring_regex(text, _EITHER_ORDER, year_first))
        try:
            wholes, fractions = _seconds(cells.convert(column, _on_24_hours(iso), _parse, _A_DATE))
            readings[order] = wholes
        except BadCell as bad:
            failures.append(bad)
    if not readings:
        raise max(failures, key=lambda bad: bad.row)
    return Times(readings, fractions, True)


def _parse(iso: pa.Array) -> pa.Array:
    zoned = cells.all_match(iso[:1], r":.*(Z|[-+]\d\d:?\d\d|[-+]\d\d)$")
    return iso.cast(pa.timestamp("ns", "UTC" if zoned else None))


def _respelt(text: pa.Array) -> pa.Array:
    """Closer to ISO 8601, wherever the spelling leaves no doubt."""
    changes = [
        (r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +", ""),
        (r"^(\d{4})[/.](\d\d?)[/.](\d\d?)", r"\1-\2-\3"),
        (r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1"),
    ]
    for number, month in enumerate(_MONTHS, 1):
        if pc.any(pc.match_substring(text, month, ignore_case=True)).as_py():
            name, day = rf"{month}[a-z]*\.?", r"(\d\d?)(?:st|nd|rd|th|\.)?"
            changes.append((rf"(?i)^{day}[-/ ]{name},?[-/ ](\d{{4}})", rf"\2-{number}-\1"))
            changes.append((rf"(?i)^{name}[-/ ]{day},?[-/ ](\d{{4}})", rf"\2-{number}-\1"))
            changes.append((rf"(?i)^(\d{{4}})[-/ ]{name}[-/ ]{day}", rf"\1-{number}-\2"))
    changes += [(r"(,| at)? +(\d\d?:)", r" \2"), (r"(:\d\d),", r"\1."), (r" ?(UTC|GMT)$", "Z"), (r" ([-+]\d)", r"\1")]
    for pattern, replacement in changes:
        text = pc.replace_substring_regex(text, pattern, replacement, max_replacements=-1)
    return text


def _two_digits(text: pa.Array) -> pa.Array:
    for before, after in ((r"^\d{4}-", "-"), (r"^\d{4}-\d\d-", r"$|\D"), (_TIME_OF_DAY, ":")):
        text = pc.replace_substring_regex(text, rf"({before})(\d)({after})", r"\10\2\3")
    return text


def _on_24_hours(text: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(text, "(?i)[ap]m")).as_py():
        return text
    for half, added in (("am", 0), ("pm", 12)):
        for hour in range(1, 13):
            pattern = rf"(?i)({_TIME_OF_DAY}){hour:02}(:[\d:.]+)\s*{half}"
            text = pc.replace_substring_regex(text, pattern, rf"\1{hour % 12 + added:02}\2")
    return text
