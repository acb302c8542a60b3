"""`jaxreturns inspect` and `jaxreturns annotate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Inputs = Annotated[list[str], Argument(metavar="IN...", help="Files, folders or globs.")]
Column = Annotated[str | None, Option(help="The column's name.", metavar="NAME")]
TimeColumn = Annotated[str | None, Option(help="The column of when each step began: numbers or dates.", metavar="NAME")]
DtColumn = Annotated[str | None, Option(help="The column of how long each step took.", metavar="NAME")]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
Cluster = Annotated[str | None, Option(help="Address of a Dask scheduler whose workers see the same files.")]
Workers = Annotated[int | None, Option(help="Tasks at once. By default, one a core and at most 4, or the cluster's.")]
ChunkRows = Annotated[int | None, Option(help="Rows that a task holds in memory.")]


def inspect(
    inputs: Inputs,
    plot: Annotated[Path | None, Option(help="Save histograms of returns, lengths and time gaps.")] = None,
    time_column: TimeColumn = None,
    dt_column: DtColumn = None,
    reward_column: Column = None,
    value_column: Column = None,
    next_value_column: Column = None,
    episode_column: Column = None,
    terminated_column: Column = None,
    truncated_column: Column = None,
    force: Force = False,
    scratch: Annotated[Path | None, Option(help="Folder for working files. A cluster must see it too.")] = None,
    cluster: Cluster = None,
    workers: Workers = None,
    chunk_rows: ChunkRows = None,
) -> None:
    """Describe rollout files: layout, columns, episodes, totals, time gaps and anything suspect."""
    given = {name: value for name, value in locals().items() if value is not None}
    from jaxreturns import files

    print(files.inspect(**given))


def annotate(
    inputs: Inputs,
    output: Annotated[Path, Option("--output", "-o", help="A .parquet, .csv, .jsonl or .npz file.")],
    gamma: Annotated[float | None, Option(help="Discount per step.")] = None,
    lam: Annotated[float | None, Option(help="GAE's lambda, to add advantages and targets.")] = None,
    rate: Annotated[float | None, Option(help="Discount rate, in 1/time.")] = None,
    half_life: Annotated[float | None, Option(help="Time in which a reward loses half its worth.")] = None,
    gamma_per_unit: Annotated[float | None, Option(help="Discount over one unit of time.")] = None,
    reward_kind: Annotated[str | None, Option(help="rate (per unit of time) or amount (per step).")] = None,
    rule: Annotated[str | None, Option(help="When a reward is earned: right (default), left or hold.")] = None,
    time_column: TimeColumn = None,
    dt_column: DtColumn = None,
    reward_column: Column = None,
    value_column: Column = None,
    next_value_column: Column = None,
    episode_column: Column = None,
    terminated_column: Column = None,
    truncated_column: Column = None,
    keep: Annotated[list[str] | None, Option(help="A column to carry along. May be repeated.", metavar="NAME")] = None,
    force: Force = False,
    cluster: Cluster = None,
    workers: Workers = None,
    chunk_rows: ChunkRows = None,
) -> None:
    """Write each step's discounted return, and with --lam its advantage, in the input's order."""
    given = {name: value for name, value in locals().items() if value is not None}
    from jaxreturns import files

    summary = files.annotate(**given)
    print(f"Wrote {summary.steps} steps in {summary.episodes} episodes to {output}.")
    if summary.incomplete_episodes:
        print(
            f"Incomplete: {summary.incomplete_episodes} episodes ({summary.incomplete_steps} steps) stop unterminated "
            "with no successor value. Their last value stands in, or 0 without values."
        )
