"""Calls on DTensors: check the whole, run the plain call on this rank's shard, and wrap the result.

Shapes and dtypes are checked on the DTensors, so every rank finds the same fault in them.
"""

from . import moments, norms  # noqa: F401  they register their overrides
