"""A run as tables and as a plot."""

import statistics
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]

NEAR_FLOOR = 1.3


def show(run: dict[str, Any]) -> None:
    console = Console(width=max(Console().width, 110), highlight=False)
    console.print(", ".join(f"{key} {value}" for key, value in run["machine"].items()))
    for title, rows in _by_case(run).items():
        table = Table("", title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
        for heading in ("µs", "spread", "Msteps/s", "GB/s", "of floor", "compile s", "error"):
            table.add_column(heading, justify="right")
        for row in rows:
            table.add_row(row["contender"] + " *" * row["scaled"], *_cells(row), style="bold" * (row["kind"] == "ours"))
        console.print(table, "")
    if any(row["scaled"] for row in run["rows"]):
        console.print("* A Python loop, timed on the last rows and scaled up.\n")

    table = Table("geometric means", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("× fastest peer", "worst", "× rlax", "× reference", "time / floor", f"within {NEAR_FLOOR}× floor"):
        table.add_column(heading, justify="right")
    for estimator in dict.fromkeys(row["estimator"] for row in run["rows"]):
        cases = [rows for rows in _by_case(run).values() if rows[0]["estimator"] == estimator]
        peer, rlax, reference, floor = (
            [ratio for rows in cases if (ratio := speedup(rows, rival))]
            for rival in ("peer", "rlax", "reference", "floor")
        )
        near = f"{sum(ratio * NEAR_FLOOR >= 1 for ratio in floor)} of {len(floor)}"
        worst = f"{min(peer):.2f}" if peer else "-"
        table.add_row(estimator, _mean(peer), worst, _mean(rlax), _mean(reference), _mean([1 / x for x in floor]), near)
    console.print(table)


def speedup(rows: list[Row], rival: str) -> float | None:
    """How many times faster jaxreturns is than the fastest contender of that kind or name."""
    ours, theirs = (
        [row["seconds"] for row in rows if name in (row["kind"], row["contender"]) and "seconds" in row]
        for name in ("ours", rival)
    )
    return min(theirs) / ours[0] if ours and theirs else None


def plot(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    cases = _by_case(run)
    figure = Figure(figsize=(10, 1.5 + 0.28 * len(cases)), layout="constrained")
    axes = figure.subplots()
    shown = [row for row in run["rows"] if "seconds" in row and row["kind"] in ("ours", "peer", "reference")]
    for number, name in enumerate(dict.fromkeys(row["contender"] for row in shown)):
        rows = [row for row in shown if row["contender"] == name]
        places = [list(cases).index(_title(row)) for row in rows]
        style: Any = {"c": "black", "s": 70, "marker": "D", "zorder": 3} if number == 0 else {"s": 30}
        axes.scatter([1 / row["share_of_floor"] for row in rows], places, label=name, **style)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="time over the memory floor (less is better)", ylim=(len(cases), -1))
    axes.set_yticks(range(len(cases)), list(cases))
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=90)


def _title(row: Row) -> str:
    return f"{row['estimator']}, {row['steps']} × {row['batch']}, {row['layout']}"


def _by_case(run: dict[str, Any]) -> dict[str, list[Row]]:
    cases: dict[str, list[Row]] = {}
    for row in run["rows"]:
        cases.setdefault(_title(row), []).append(row)
    return cases


def _cells(row: Row) -> list[str]:
    error = "" if row["error"] is None else f"{row['error']:.0e}"
    if "seconds" not in row:
        return ["wrong", *[""] * 5, error]
    return [
        f"{row['seconds'] * 1e6:,.0f}",
        f"{row['spread']:.0%}",
        f"{row['steps_per_second'] / 1e6:,.1f}",
        f"{row['gigabytes_per_second']:.1f}",
        f"{row['share_of_floor']:.0%}",
        "" if row["compile_seconds"] is None else f"{row['compile_seconds']:.2f}",
        error,
    ]


def _mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else "-"
