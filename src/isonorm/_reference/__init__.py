"""Each family in plain torch: the specification in float64, and the fallback in float32."""

from . import channel, steps
from .calls import around, compute, has_output_steps, measure, staged, track
from .common import as_fallback

__all__ = [
    "around",
    "as_fallback",
    "channel",
    "compute",
    "has_output_steps",
    "measure",
    "staged",
    "steps",
    "track",
]
