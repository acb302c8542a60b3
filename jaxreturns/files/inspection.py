"""What a store holds, and what looks wrong in it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxreturns._src.call.arrays import names_refusals
from jaxreturns._src.extras import require_extra
from jaxreturns.files import drafts, engine, opening
from jaxreturns.files.chunks import CHUNK_ROWS
from jaxreturns.files.clocks import TimeUnit
from jaxreturns.files.columns import Wanted
from jaxreturns.files.episodes import Episodes, Placed
from jaxreturns.files.links import Link
from jaxreturns.files.paths import PathLike
from jaxreturns.files.scratch import Scratch, working_folder
from jaxreturns.files.signs import Files
from jaxreturns.files.store import Settings, Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from narwhals.typing import IntoDataFrame

PLOTTED = 100_000
"""About how many values a panel is drawn from, at most."""


class Spread(NamedTuple):
    """The range and mean of some numbers, and a random sample of them in the input's order."""

    size: int
    low: float
    high: float
    total: float
    sample: np.ndarray

    @property
    def mean(self) -> float:
        return self.total / self.size if self.size else math.nan

    def __str__(self) -> str:
        return f"min {self.low:.7g}, mean {self.mean:.7g}, max {self.high:.7g}"


class Measured(NamedTuple):
    """One block's spread, with the place in the input of each sampled value."""

    spread: Spread
    rows: np.ndarray


@dataclasses.dataclass(frozen=True)
class Inspection:
    """What `inspect` found. `totals` are undiscounted returns, and `suspects` maps a problem to its count."""

    files: int
    layouts: list[str]
    columns: dict[str, str]
    steps: int
    episodes: int
    lengths: Spread
    totals: Spread
    gaps: Spread
    suspects: dict[str, int]
    skipped_rows: dict[str, int]
    passed_over: dict[str, str]

    def __str__(self) -> str:
        lines = {
            "files": self.files,
            "layout": "; ".join(self.layouts),
            "columns": ", ".join(f"{role} = {name}" for role, name in self.columns.items()),
            "steps": self.steps,
            "episodes": self.episodes,
            "lengths": self.lengths,
            "totals": self.totals,
            "time gaps": self.gaps if self.gaps.size else "no clock found; name one with --time-column",
            "suspect": list_counts(self.suspects) or "nothing",
            "no steps": list_counts(self.skipped_rows),
            "not read": list_reasons(self.passed_over),
        }
        return "\n".join(f"{label:<10} {value}" for label, value in lines.items() if value != "")


def list_counts(counts: dict[str, int]) -> str:
    return "; ".join(f"{what}: {count}" for what, count in counts.items())


def list_reasons(reasons: dict[str, str]) -> str:
    """The first few names for each reason."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    parts = []
    for reason, names in by_reason.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        parts.append(f"{', '.join(names[:3])}{more} ({reason})")
    return "; ".join(parts)


@names_refusals
def inspect(
    inputs: "PathLike | Sequence[PathLike] | IntoDataFrame",
    *,
    time_column: str | None = None,
    dt_column: str | None = None,
    time_unit: TimeUnit | None = None,
    reward_column: str | None = None,
    value_column: str | None = None,
    next_value_column: str | None = None,
    episode_column: str | None = None,
    step_column: str | None = None,
    env_column: str | Sequence[str] = (),
    agent_column: str | None = None,
    terminated_column: str | None = None,
    truncated_column: str | None = None,
    done_column: str | Sequence[str] = (),
    start_column: str | None = None,
    ignore_column: str | Sequence[str] = (),
    files: Files | None = None,
    plot: PathLike | None = None,
    force: bool = False,
    scratch: PathLike | None = None,
    cluster: str | None = None,
    workers: int | None = None,
    chunk_rows: int = CHUNK_ROWS,
    progress: bool = True,
) -> Inspection:
    """Describe a store. It finds the episodes that `annotate` does, and refuses where that would be in doubt of them.

    Args:
        inputs: files, folders or globs, or a pandas, Polars or Arrow table.

    Each keyword is the option of `jaxreturns inspect` with the same name.

    Returns:
        An `Inspection`, which prints as a report.
    """
    wanted = Wanted.from_keywords(locals())
    settings = Settings(wanted, files, time_unit, chunk_rows).checked()
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(engine.start(cluster, workers, progress))
        sources, passed_over = opening.open_sources(inputs, wanted, cluster, run)
        paths, described = opening.paths_of(sources), opening.describe(sources, wanted)
        draft = folder = None
        if plot is not None:
            require_extra("files", "--plot", "matplotlib")
            draft = stack.enter_context(drafts.drafting(Path(plot), paths, force))
        if paths:
            folder = stack.enter_context(working_folder(None if scratch is None else Path(scratch)))
        store = Store(described, settings, Scratch(folder), run)

        task = functools.partial(_measure, steps=store.steps, episodes=store.episodes)
        measured = run.map("Measuring", task, list(zip(store.blocks, store.links, strict=True)))
        lengths, totals, gaps = map(_merge, zip(*measured, strict=True))
        found = Inspection(
            files=len(paths),
            layouts=list(dict.fromkeys(source.layout for source in sources)),
            columns={role: " and ".join(names) for role, names in described[0].roles.items()},
            steps=store.steps,
            episodes=store.episodes,
            lengths=lengths,
            totals=totals,
            gaps=gaps,
            suspects=store.judge.suspects(),
            skipped_rows=store.skipped_rows(),
            passed_over=passed_over,
        )
        if draft is not None:
            draw(found).savefig(draft, format=draft.suffix[1:] or "png")
    return found


def _measure(block: tuple[Placed, Link], steps: int, episodes: int) -> tuple[Measured, Measured, Measured]:
    placed, link = block
    found, random = Episodes(placed), np.random.default_rng(placed.first_row)

    def measure(values: np.ndarray, rows: np.ndarray, among: int) -> Measured:
        sampled = random.random(len(values)) < PLOTTED / among
        low, high = float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
        spread = Spread(len(values), low, high, float(values.sum()), values[sampled])
        return Measured(spread, found.input_rows(rows[sampled]))

    lengths, totals = found.lengths.astype(float), np.add.reduceat(found["reward"], found.firsts, dtype=np.float64)
    lengths[0] += link.steps_before
    totals[0] += link.total_before
    gaps = found.measured_durations() if placed.signs.has("dt") or placed.signs.has("whole") else np.zeros(0)
    timed, lasts = np.flatnonzero(~np.isnan(gaps)), found.lasts[found.ended]
    return (
        measure(lengths[found.ended], lasts, episodes),
        measure(totals[found.ended], lasts, episodes),
        measure(gaps[timed], timed, steps),
    )


def _merge(blocks: Sequence[Measured]) -> Spread:
    sizes, lows, highs, totals, samples = zip(*(block.spread for block in blocks), strict=True)
    order = np.argsort(np.concatenate([block.rows for block in blocks]))
    return Spread(sum(sizes), min(lows), max(highs), math.fsum(totals), np.concatenate(samples)[order])


def draw(found: Inspection) -> "Figure":
    """Each episode's total in order, and histograms of totals, lengths and time gaps."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    histograms = {"episode return": found.totals, "episode length": found.lengths, "time gap": found.gaps}
    histograms = {label: spread for label, spread in histograms.items() if spread.size}
    figure = Figure(figsize=(4 * (len(histograms) + 1), 3), layout="constrained")
    in_order, *others = figure.subplots(1, len(histograms) + 1)

    totals = found.totals.sample
    sampled = "" if len(totals) == found.episodes else " (a random sample)"
    in_order.plot(np.linspace(0, found.episodes - 1, len(totals)), totals, ".", markersize=4)
    in_order.set(xlabel=f"episode, in order of ending{sampled}", ylabel="episode return")
    in_order.xaxis.set_major_locator(MaxNLocator("auto", integer=True))

    for axes, (label, spread) in zip(others, histograms.items(), strict=True):
        if spread is found.lengths:
            low, high = spread.low - 2.5, spread.high + 2.5
            bins = min(30, round(high - low))
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        else:
            # Values that differ only by rounding would give an axis of noise.
            all_equal = math.isclose(spread.low, spread.high, rel_tol=1e-4)
            margin = (abs(spread.high) / 2 or 1) if all_equal else 0
            low, high, bins = spread.low - margin, spread.high + margin, 31
        axes.hist(spread.sample, bins, range=(low, high))
        axes.set(xlabel=label, ylabel="count" if len(spread.sample) == spread.size else "count in a random sample")
    return figure
