"""Lengths that travel through an unmodified model. `tensor.py` and `padding.py` explain how."""

from . import rules
from .audit import check
from .batching import as_padded, pad
from .errors import PaddingError
from .exact import exact, undo_exact
from .export import exportable
from .registry import register_rule
from .tensor import PaddedTensor

__all__ = [
    "PaddedTensor",
    "PaddingError",
    "as_padded",
    "check",
    "exact",
    "exportable",
    "pad",
    "register_rule",
    "rules",
    "undo_exact",
]
