"""What `annotate` works out for one chunk, in its second and third passes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaxreturns._src.call.arrays import Refusal
from jaxreturns._src.durations import ContinuousDiscount
from jaxreturns._src.estimators.on_policy import discounted_returns, gae
from jaxreturns.files import cells
from jaxreturns.files.chunks import Chunk
from jaxreturns.files.padded import call_padded
from jaxreturns.files.steps import ChunkSteps


class Summary(NamedTuple):
    """What was written. An incomplete episode stops unterminated, with no successor value in the file."""

    steps: int
    episodes: int
    incomplete_episodes: int
    incomplete_steps: int


@dataclasses.dataclass(frozen=True)
class Job:
    gamma: float | ContinuousDiscount
    lam: float | None

    @property
    def columns(self) -> dict[str, Any]:
        number = pa.float64()
        always = {"episode": None, "step": pa.int64(), "reward": number, "returns": number, "complete": pa.bool_()}
        return always if self.lam is None else always | {"advantages": number, "targets": number}

    def schema(self, chunks: Sequence[Chunk]) -> Any:
        whole_ids = all(chunk.types["episode"] == pa.int64() for chunk in chunks)
        fields = self.columns | {"episode": pa.int64() if whole_ids else pa.string()}
        for name in chunks[0].file.kept:
            kinds = {chunk.types.get(f"kept {name}", pa.null()) for chunk in chunks}
            schemas = [pa.schema({name: kind}) for kind in kinds]
            try:
                fields[name] = pa.unify_schemas(schemas, promote_options="permissive")[0].type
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
                    f"{steps.locate(int(backwards[0]))}, column {steps.roles['time']!r}: time runs backwards "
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
