"""The error for code that cannot be given each sample's own result."""

import inspect
import warnings
from typing import NoReturn

from .context import Refusal, current

UNPAD = "Apply it to each sample of .unpad(), or to .filled() if the padding cannot matter."
USE_EXACT = (
    "Move this code into a module under isonorm.exact, which then runs it once per sample. Or use "
    ".unpad() for the samples, .lengths for their sizes and .filled().shape for the padded size."
)
COUNTS = "it counts the samples, of which it would see one at a time"
NO_EXAMPLE = (
    "a graph cannot take a PaddedTensor, and would hold this batch's lengths. Export the exact "
    "model with a mask, or isonorm.exportable(model, dim=...) on (batch.filled(), batch.lengths)."
)


class PaddingError(RuntimeError):
    """Code cannot be given the result that each sample of a `PaddedTensor` gets alone.

    >>> import isonorm, torch
    >>> batch = isonorm.pad([torch.ones(3), torch.ones(2)])
    >>> range(batch.shape[1])  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    isonorm.PaddingError: a size that differs between the samples (3|2) is used as one number...
    """

    __module__ = "isonorm"


class Split(BaseException):
    """Leaves the innermost method of an exact model, past the model's own `except Exception`."""


def warn(message: str) -> None:
    """Warn at the line that has called the model."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("isonorm.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def refuse(reason: str, fix: str = UNPAD, is_condition: bool = False) -> NoReturn:
    """Raise `PaddingError`, or under `exact` have the innermost method run once per sample."""
    run = current.run
    if current.trace is not None:
        current.trace.refusal = current.trace.refusal or reason
    if run is None:
        raise PaddingError(f"{reason}. {fix}")
    run.refusal = Refusal(reason, fix, is_condition)
    raise Split
