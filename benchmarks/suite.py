"""Every estimator on every headline shape, in both layouts, beside every installed peer.

It takes the options of `jaxreturns bench`, and about five minutes on two cores.
"""

import sys

from jaxreturns.bench.cases import FULL_SHAPES
from jaxreturns.cli import main

shapes = [f"--shape={steps}x{batch}" for steps, batch in FULL_SHAPES]
estimators = [] if any(word.startswith("--estimator") for word in sys.argv) else ["--estimator=all"]
sys.argv[1:1] = ["bench", *shapes, *estimators]
main()
