"""`jaxreturns bench`."""

import json
import re
from pathlib import Path
from typing import Annotated

from typer import Option

from jaxreturns._src.call.arrays import Refusal, names_refusals, require_choice
from jaxreturns._src.extras import require_extra


@names_refusals
def bench(
    estimator: Annotated[list[str] | None, Option(help="An estimator's name, or 'all'. May be repeated.")] = None,
    shape: Annotated[list[str] | None, Option(help="STEPSxBATCH, such as 128x1024. May be repeated.")] = None,
    seconds: Annotated[float, Option(help="About how long to time each case for.", min=0)] = 0.5,
    json_file: Annotated[Path | None, Option("--json", help="Save the run as JSON.")] = None,
    plot: Annotated[Path | None, Option(help="Save a plot of the run.")] = None,
) -> None:
    """Time estimators and back ends on this machine, beside the NumPy reference and the installed peers."""
    from jaxreturns.bench import cases, peers, race, report

    if plot is not None:
        require_extra("bench", "--plot", "matplotlib")
    for path in (json_file, plot):
        if path is not None and not path.parent.is_dir():
            raise Refusal(f"{path}: there is no folder {path.parent}.")
    names = cases.ESTIMATORS if estimator and "all" in estimator else estimator or ["gae", "discounted_returns"]
    for name in names:
        require_choice("--estimator", name, cases.ESTIMATORS)

    chosen = cases.grid(names, [_sizes(text) for text in shape] if shape else cases.QUICK_SHAPES)
    run = race.run(chosen, peers.installed, seconds)
    report.show(run)
    if json_file is not None:
        json_file.write_text(json.dumps(run, indent=1))
    if plot is not None:
        report.plot(run, plot)


def _sizes(text: str) -> tuple[int, int]:
    sizes = re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", text.lower())
    if sizes is None:
        raise Refusal(f"--shape is {text!r}. Write steps by batch, such as --shape 128x1024.")
    return int(sizes[1]), int(sizes[2])
