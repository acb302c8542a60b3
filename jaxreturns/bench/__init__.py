"""Timing estimators beside their peers and the memory floor. `jaxreturns bench` is the way in."""
