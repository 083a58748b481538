"""Rough costs, in multiply-adds, from which the sizes decide how a call runs.

A decision depends on nothing else, so the same batch always takes the same way.
"""

from typing import NamedTuple

from torch import Tensor


class Costs(NamedTuple):
    start: float  # of packing at all. If it is 0, every call with a packed form packs.
    turn: float  # of one turn of a Python loop over the samples
    move: float  # of copying one value
    large: float  # the number of values from which a sample is better left in memory of its own


CPU = Costs(start=2e7, turn=3e6, move=30, large=2**18)
# Estimated, not measured: a launch costs as much as on a CPU, and the arithmetic far less.
ACCELERATOR = Costs(start=4e9, turn=1e9, move=100, large=2**26)


def costs_on(x: Tensor) -> Costs:
    return CPU if x.is_cpu else ACCELERATOR
