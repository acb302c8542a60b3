"""What a store holds, and what looks wrong in it."""

import collections
import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxreturns._src.call.arrays import names_refusals
from jaxreturns._src.extras import require_extra
from jaxreturns.files import engine, links, store, writers
from jaxreturns.files.chunks import CHUNK_ROWS, FLAGGED, Chunk
from jaxreturns.files.columns import Wanted, named_columns
from jaxreturns.files.paths import PathLike, expand
from jaxreturns.files.readers import READERS
from jaxreturns.files.steps import ChunkSteps

PLOTTED = 100_000
"""About how many values a histogram is drawn from, at most."""


class Spread(NamedTuple):
    """The range and mean of some numbers, and a random sample of them."""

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
            "suspect": "; ".join(f"{problem}: {count}" for problem, count in self.suspects.items()) or "nothing",
        }
        return "\n".join(f"{label:<10} {value}" for label, value in lines.items())


@names_refusals
def inspect(
    inputs: PathLike | Sequence[PathLike],
    *,
    time_column: str | None = None,
    dt_column: str | None = None,
    reward_column: str | None = None,
    value_column: str | None = None,
    next_value_column: str | None = None,
    episode_column: str | None = None,
    terminated_column: str | None = None,
    truncated_column: str | None = None,
    plot: PathLike | None = None,
    force: bool = False,
    scratch: PathLike | None = None,
    cluster: str | None = None,
    workers: int | None = None,
    chunk_rows: int = CHUNK_ROWS,
    progress: bool = True,
) -> Inspection:
    """Describe files, folders or globs. Each keyword is the option of `jaxreturns inspect` with the same name."""
    wanted = Wanted(named_columns(locals()), guess_time=dt_column is None)
    paths = expand(inputs, READERS)
    with contextlib.ExitStack() as stack:
        draft = None
        if plot is not None:
            require_extra("files", "--plot", "matplotlib")
            draft = stack.enter_context(writers.drafting(Path(plot), paths, force))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".jaxreturns-", dir=scratch))).absolute()
        run = stack.enter_context(engine.start(cluster, workers, progress))
        files = store.look_at(paths, wanted, run)
        chunks = store.load(files, folder, chunk_rows, run)
        steps, episodes = sum(chunk.rows for chunk in chunks), sum(run.map("Summarising", _summarize, chunks))
        links.link(chunks, links.pass_values)

        task = functools.partial(_measure, steps=steps, episodes=episodes)
        *spreads, suspects = zip(*run.map("Measuring", task, chunks), strict=True)
        lengths, totals, gaps = map(_merge, spreads)
        layouts = list(dict.fromkeys(file.source.layout for file in files))
        problems = dict(sum(suspects, collections.Counter()))
        found = Inspection(len(files), layouts, files[0].roles, steps, episodes, lengths, totals, gaps, problems)
        if draft is not None:
            _plot(found, draft)
    return found


def _summarize(chunk: Chunk) -> int:
    steps = ChunkSteps(chunk)
    steps.summarize()
    steps.save_pieces()
    return len(steps.end_rows)


def _measure(chunk: Chunk, steps: int, episodes: int) -> tuple[Spread, Spread, Spread, collections.Counter[str]]:
    rows = ChunkSteps(chunk)
    ended = rows.ends[rows.stretch_lasts]
    gaps = rows["dt"] if "dt" in rows.roles else rows.gaps[~rows.ends] if "time" in rows.roles else np.zeros(0)
    finished = np.count_nonzero(~rows.pieces["after"]["present"])
    suspects = {
        "episodes that stop unterminated, with no successor value": np.count_nonzero(ended & ~rows.complete()),
        "end flags before an episode's last row": np.count_nonzero((rows["flags"] & FLAGGED != 0) & ~rows.ends),
        "episodes that reuse an id": len(rows.end_rows) - finished if "episode" in rows.roles else 0,
        "steps after which time runs backwards": np.count_nonzero(gaps < 0),
        "steps that take no time": np.count_nonzero(gaps == 0),
    }
    random = np.random.default_rng([chunk.file.number, chunk.first_row])

    def spread(values: np.ndarray, among: int) -> Spread:
        sample = values[random.random(len(values)) < PLOTTED / among]
        low, high = float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
        return Spread(len(values), low, high, float(values.sum()), sample)

    return (
        spread((rows.so_far("step") + rows.stretch_lengths)[ended], episodes),
        spread((rows.so_far("total") + rows.totals())[ended], episodes),
        spread(gaps, steps),
        collections.Counter({problem: int(count) for problem, count in suspects.items()}),
    )


def _merge(spreads: Sequence[Spread]) -> Spread:
    sizes, lows, highs, totals, samples = zip(*spreads, strict=True)
    return Spread(sum(sizes), min(lows), max(highs), math.fsum(totals), np.concatenate(samples))


def _plot(found: Inspection, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {"episode return": found.totals, "episode length": found.lengths, "time gap": found.gaps}
    panels = {label: spread for label, spread in panels.items() if spread.size}
    figure = Figure(figsize=(4 * len(panels), 3), layout="constrained")
    for axes, (label, spread) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        margin = max(abs(spread.high), 1) * 1e-6
        axes.hist(spread.sample, 30, range=(spread.low - margin, spread.high + margin))
        axes.set(xlabel=label, ylabel="count" if len(spread.sample) == spread.size else "count in a random sample")
    figure.savefig(path, format=path.suffix[1:] or "png")
