"""Lengths that travel through an unmodified model. Start with `layout.py` and `plans.py`."""

from . import dispatch
from .audit import check
from .batching import as_padded, pad
from .errors import PaddingError
from .export import exportable
from .model import exact, is_pipeline, undo_exact, without_exact
from .registry import register_rule
from .tensor import PaddedTensor

__all__ = [
    "PaddedTensor",
    "PaddingError",
    "as_padded",
    "check",
    "dispatch",
    "exact",
    "exportable",
    "is_pipeline",
    "pad",
    "register_rule",
    "undo_exact",
    "without_exact",
]
