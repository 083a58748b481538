"""Each family in plain torch: the specification, and the route wherever kernels cannot run."""

from . import channel, steps
from .calls import around, compute, has_output_steps, measure, staged, track

__all__ = [
    "around",
    "channel",
    "compute",
    "has_output_steps",
    "measure",
    "staged",
    "steps",
    "track",
]
