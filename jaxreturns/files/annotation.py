"""Writing each step's return and advantage beside it."""

import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxreturns._src.call import kinds
from jaxreturns._src.call.arrays import Refusal, names_refusals
from jaxreturns._src.durations import RewardKind
from jaxreturns._src.durations import Timing as Rule
from jaxreturns._src.helpers.horizons import continuous_discount
from jaxreturns.files import engine, links, store, writers
from jaxreturns.files.chunks import CHUNK_ROWS
from jaxreturns.files.columns import Wanted, named_columns
from jaxreturns.files.job import Job, Summary
from jaxreturns.files.paths import PathLike, expand
from jaxreturns.files.readers import READERS


@names_refusals
def annotate(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    gamma: float | None = None,
    lam: float | None = None,
    rate: float | None = None,
    half_life: float | None = None,
    gamma_per_unit: float | None = None,
    reward_kind: RewardKind | None = None,
    rule: Rule | None = None,
    time_column: str | None = None,
    dt_column: str | None = None,
    reward_column: str | None = None,
    value_column: str | None = None,
    next_value_column: str | None = None,
    episode_column: str | None = None,
    terminated_column: str | None = None,
    truncated_column: str | None = None,
    keep: str | Sequence[str] = (),
    force: bool = False,
    cluster: str | None = None,
    workers: int | None = None,
    chunk_rows: int = CHUNK_ROWS,
    progress: bool = True,
) -> Summary:
    """Write a row for each step of the inputs, in their order, with its return and, given `lam`, its advantage.

    `inputs` are files, folders or globs, and the extension of `output` picks its format. Each
    keyword is the option of `jaxreturns annotate` with the same name.
    """
    wanted = Wanted(named_columns(locals()), (keep,) if isinstance(keep, str) else tuple(keep))
    speed = {"rate": rate, "half_life": half_life, "gamma_per_unit": gamma_per_unit}
    job = Job(_discount(gamma, speed, reward_kind, rule, wanted), None if lam is None else _in_range("lam", lam))
    if clashes := set(wanted.keep) & set(job.columns):
        raise Refusal(f"--keep {clashes.pop()} would clash with the result's column of that name.")
    paths, write = expand(inputs, READERS), writers.writer_for(Path(output))

    with writers.drafting(Path(output), paths, force) as draft, engine.start(cluster, workers, progress) as run:
        files = store.look_at(paths, wanted, run)
        if lam is not None and "value" not in files[0].roles:
            raise Refusal(f"{paths[0]}: --lam needs values, and there is no such column. Name it with --value-column.")
        chunks = store.load(files, draft.parent, chunk_rows, run)
        edge_gaps = list(run.map("Summarising", job.summarize, chunks))
        links.link(chunks, links.pass_values)

        schema, counts = job.schema(chunks), []
        items = list(zip(chunks, _earlier_gaps(edge_gaps, wanted), strict=True))

        def tables() -> Iterator[Any]:
            for table, summary in run.map("Writing", functools.partial(job.solve, schema=schema), items, 1):
                counts.append(summary)
                yield table

        write(_one_ahead(tables()), schema, draft)
    return Summary(*map(sum, zip(*counts, strict=True)))


def _discount(gamma: Any, speed: dict[str, Any], reward_kind: Any, rule: Any, wanted: Wanted) -> Any:
    given = [f"--{name.replace('_', '-')}" for name, x in ({"gamma": gamma} | speed).items() if x is not None]
    clocks = wanted.named.keys() & {"time", "dt"}
    if len(given) != 1:
        raise Refusal(
            f"got {' and '.join(given) or 'no discount'}. Give one of --gamma, --rate, --half-life, --gamma-per-unit."
        )
    if gamma is not None:
        if clocks or reward_kind or rule:
            raise Refusal(
                "--gamma discounts per step and ignores time. To use a clock, give --gamma-per-unit or --rate."
            )
        return _in_range("gamma", gamma)
    if reward_kind is None:
        raise Refusal(f"{given[0]} needs --reward-kind: rate if rewards are per unit of time, amount if per step.")
    if len(clocks) != 1:
        raise Refusal(f"{given[0]} needs exactly one of --time-column and --dt-column.")
    return continuous_discount(0, reward_kind=reward_kind, rule=rule or "right", **speed)


def _earlier_gaps(edge_gaps: Sequence[tuple[float, float]], wanted: Wanted) -> list[float]:
    """For each chunk, the last gap in time before it, or the first of all."""
    gap, earlier = next((first for first, _ in edge_gaps if not math.isnan(first)), math.nan), []
    if math.isnan(gap) and "time" in wanted.named:
        raise Refusal("every episode has one step, so no step's duration is known. Give --dt-column instead.")
    for _, last in edge_gaps:
        earlier.append(gap)
        gap = gap if math.isnan(last) else last
    return earlier


def _one_ahead(tables: Iterator[Any]) -> Iterator[Any]:
    """Work out the next table while this one is being written."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, tables, None)
        while (table := coming.result()) is not None:
            coming = pool.submit(next, tables, None)
            yield table


def _in_range(name: str, discount: float) -> float:
    kinds.require_range(name, kinds.DISCOUNT, float(discount), None)
    return float(discount)
