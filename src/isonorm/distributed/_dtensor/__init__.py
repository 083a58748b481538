"""Calls on DTensors: check the whole, run the plain call on this rank's shard, and wrap the result.

Shapes and dtypes are checked before anything is cut, so every rank finds the same fault in them.
"""

from isonorm._ops.routing import DTensors

from . import moments, norms

DTensors.norm, DTensors.causal_norm = norms.norm, moments.causal_norm
DTensors.moments = moments.moments
