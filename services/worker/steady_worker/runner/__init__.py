"""Runs forward passes and draws tokens, on any back end. It needs only torch and numpy."""

from steady_worker.runner.passes import Drawn, Pass
from steady_worker.runner.runner import Capacity, Runner
from steady_worker.runner.slots import Sampling

__all__ = ["Capacity", "Drawn", "Pass", "Runner", "Sampling"]
