"""Lengths that travel through an unmodified model.

Start with `layout.py` for how a batch is stored, `dispatch.py` for the path of a call, and
`plans.py` for what a rule says. Throughout the package:

- A *plain* tensor is any that is no `PaddedTensor`.
- *Stock* is what torch or the model would do without isonorm.
- *Alone* is in a batch of one, without padding.
- The *caller* is who passed the padded inputs, which may have their padding on any side.
"""

from . import dispatch, size_operators  # noqa: F401 (they set methods of our classes)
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
    "exact",
    "exportable",
    "is_pipeline",
    "pad",
    "register_rule",
    "undo_exact",
    "without_exact",
]
