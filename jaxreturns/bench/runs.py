"""A run as it is saved: JSON, whose fields docs/benchmarking.md lists."""

import json
from pathlib import Path
from typing import Any

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.bench.cases import Case
from jaxreturns.bench.timing import WIDE_SPREAD

Row = dict[str, Any]
Run = dict[str, Any]

FORMAT = 2


def load(path: Path) -> Run:
    """A saved run of this or an earlier format, in today's."""
    try:
        run = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(run, dict) or not {"machine", "rows"} <= run.keys():
        raise Refusal(f"{path} is no run of this command. Save one with --json.")
    if run.get("format", 1) > FORMAT:
        raise Refusal(f"{path} has format {run['format']}, from a later jaxreturns. Upgrade this one.")
    if "format" not in run:
        for row in run["rows"]:
            if "seconds" in row:
                row |= {"noisy": row["spread"] > WIDE_SPREAD, "best_share": 1.0}
        run |= {"format": FORMAT, "peers": {}, "sizes": [], "overheads": []}
    return run


def case_of(row: Row) -> Case:
    return Case(row["estimator"], row["steps"], row["batch"], row["time_axis"])


def by_case(rows: list[Row]) -> dict[Case, list[Row]]:
    cases: dict[Case, list[Row]] = {}
    for row in rows:
        cases.setdefault(case_of(row), []).append(row)
    return cases


def machine_name(run: Run) -> str:
    """One line. Release 0.1 saved less."""
    machine = run["machine"]
    if "driver" in machine:
        parts = [machine["device"], f"driver {machine['driver']}"]
    elif "processor" in machine:
        parts = [machine["processor"], f"{machine['vector_bits']}-bit vectors", f"{machine['threads']} threads"]
    else:
        parts = [machine["device"], machine["architecture"], f"{machine['cores']} cores"]
    return ", ".join([*parts, machine.get("date", "no date")])


def versions(run: Run) -> str:
    packages = {name: run["machine"][name] for name in ("jaxreturns", "jax")} | run["peers"]
    return ", ".join(f"{name} {version}" for name, version in packages.items())
