"""Each family in plain torch: the specification, and the route wherever kernels cannot run."""

from . import channel
from .calls import compute, track

__all__ = ["channel", "compute", "track"]
