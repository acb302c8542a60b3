"""Writing each step's return and advantage beside it."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaxreturns import inputs as rules
from jaxreturns.arrays import Refusal, names_refusals
from jaxreturns.continuous import ContinuousDiscount, RewardKind, Rule, continuous_discount
from jaxreturns.estimators.on_policy import discounted_returns, gae
from jaxreturns.files import cells, engine, links, store, writers
from jaxreturns.files.chunks import CHUNK_ROWS, Chunk
from jaxreturns.files.columns import Wanted, named_columns
from jaxreturns.files.padded import call_padded
from jaxreturns.files.paths import PathLike, expand
from jaxreturns.files.readers import READERS
from jaxreturns.files.steps import ChunkSteps


class Summary(NamedTuple):
    """What was written. An incomplete episode stops unterminated, with no successor value in the file."""

    steps: int
    episodes: int
    incomplete_episodes: int
    incomplete_steps: int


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
    job = _Job(
        _discount(gamma, speed, reward_kind, rule, wanted), None if lam is None else rules.convert("lam", lam, None)
    )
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


@dataclasses.dataclass(frozen=True)
class _Job:
    gamma: float | ContinuousDiscount
    lam: float | None

    @property
    def columns(self) -> dict[str, Any]:
        floats = dict.fromkeys(() if self.lam is None else ("advantages", "targets"), pa.float64())
        number = pa.float64()
        return {
            "episode": None,
            "step": pa.int64(),
            "reward": number,
            "returns": number,
            "complete": pa.bool_(),
        } | floats

    def schema(self, chunks: Sequence[Chunk]) -> Any:
        whole_ids = all(chunk.types["episode"] == pa.int64() for chunk in chunks)
        fields = self.columns | {"episode": pa.int64() if whole_ids else pa.string()}
        for name in chunks[0].file.kept:
            kinds = {chunk.types.get(f"kept {name}", pa.null()) for chunk in chunks}
            try:
                fields[name] = pa.unify_schemas([pa.schema({name: k}) for k in kinds], promote_options="permissive")[
                    0
                ].type
            except pa.ArrowException:
                fields[name] = pa.string()
        return pa.schema(fields)

    def summarize(self, chunk: Chunk) -> tuple[float, float]:
        """Store each piece's spans. Returns the chunk's first and last gap in time, or NaN."""
        # A clock is checked on every row.
        steps, gaps = ChunkSteps(chunk, only_linked="time" not in chunk.file.roles), np.array([math.nan])
        if "time" in steps.roles:
            if len(backwards := np.flatnonzero(steps.gaps < 0)):
                raise Refusal(
                    f"{steps.locate(backwards[0])}, column {steps.roles['time']!r}: time runs backwards "
                    "from this step to the next of its episode."
                )
            gaps = steps.in_input_order(steps.gaps)
            gaps = gaps[~np.isnan(gaps)] if len(steps.end_rows) < chunk.rows else gaps
        steps.summarize()
        if steps.continued.any():  # Otherwise no earlier chunk waits for this one.
            gamma, lengths, cut = self._gamma(steps, 0), steps.pieces["length"], steps.ends_in_piece > 0
            if isinstance(gamma, ContinuousDiscount):
                gain = np.exp(-gamma.rate * np.add.reduceat(gamma.dt, steps.firsts))
            else:
                gain = gamma**lengths
            results = self._estimate(steps, gamma)
            steps.set_span("returns", results["returns"][steps.firsts], gain, cut)
            if self.lam is not None:
                steps.set_span("advantages", results["advantages"][steps.firsts], gain * self.lam**lengths, cut)
        steps.save_pieces()
        return gaps[0], gaps[-1]

    def solve(self, item: tuple[Chunk, float], schema: Any) -> tuple[Any, Summary]:
        chunk, earlier_gap = item
        steps = ChunkSteps(chunk)
        complete, lengths = steps.complete(), steps.stretch_lengths
        first_steps = steps.so_far("step").astype(np.int64)
        by_row = {
            "step": np.arange(chunk.rows) + np.repeat(first_steps - steps.stretch_firsts, lengths),
            "reward": steps.rewards,
            "complete": np.repeat(complete, lengths),
            **self._estimate(steps, self._gamma(steps, earlier_gap)),
        }
        columns = {name: steps.in_input_order(x) for name, x in by_row.items()}
        columns["episode"] = _episode_ids(steps, schema.field("episode").type)
        for name in schema.names[len(self.columns) :]:
            columns[name] = cells.as_type(steps.table[f"kept {name}"], schema.field(name).type)
        unfinished = int((~complete & steps.ends[steps.stretch_lasts]).sum())
        return pa.table(columns, schema=schema), Summary(
            chunk.rows, len(steps.end_rows), unfinished, int(lengths[~complete].sum())
        )

    def _gamma(self, steps: ChunkSteps, earlier_gap: float) -> Any:
        if isinstance(self.gamma, ContinuousDiscount):
            return dataclasses.replace(self.gamma, dt=steps.durations(earlier_gap))
        return self.gamma

    def _estimate(self, steps: ChunkSteps, gamma: Any) -> dict[str, np.ndarray]:
        """A piece is solved as if truncated, bootstrapping from what the next piece hands back: 0 until linked."""
        going_on = ~steps.ends[steps.lasts]
        rows, pieces = steps.lasts[going_on], steps.pieces[going_on]
        common = {"rewards": steps.rewards, "gamma": gamma, "terminated": steps.terminated, "truncated": steps.stops}
        next_values, results = steps.next_values(), {}
        if self.lam is not None:
            next_values[rows] += self.lam * pieces["advantages"]["incoming"]
            operands = common | {"values": steps["value"], "next_values": next_values}
            results = call_padded(gae, operands, lam=self.lam)._asdict()
        next_values[rows] = pieces["returns"]["incoming"]
        return results | {"returns": call_padded(discounted_returns, common | {"next_values": next_values})}


def _episode_ids(steps: ChunkSteps, kind: Any) -> Any:
    """The file's ids, or else a count from 0."""
    if "episode" in steps.roles:
        labels, lengths = steps.chunk.load("labels")["episode"].cast(kind), steps.pieces["length"]
        if kind != pa.int64():
            return labels.take(steps.in_input_order(np.repeat(np.arange(len(labels)), lengths)))
        return steps.in_input_order(np.repeat(labels.to_numpy(), lengths))
    earlier = steps.pieces["episode"]["incoming"].astype(np.int64) - steps.first_stretches
    counts = np.arange(len(steps.stretch_lasts)) + np.repeat(earlier, steps.last_stretches + 1 - steps.first_stretches)
    return steps.in_input_order(np.repeat(counts, steps.stretch_lengths))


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
        return rules.convert("gamma", gamma, None)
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
