"""Libraries that take a batch where torch offers no hook, so that only the caller tells."""

import sys
from typing import Any

from torch import Tensor

_TRAINER = ("transformers.trainer_pt_utils", "accelerate.utils.operations")


def _caller(*skipped: str) -> str:
    """The name of the nearest module on the stack that is not in one of these packages."""
    frame: Any = sys._getframe()
    while frame is not None:
        name = frame.f_globals.get("__name__") or ""
        if not name.startswith(skipped):
            return name
        frame = frame.f_back
    return ""


def is_dtensor() -> bool:
    return _caller("isonorm.").startswith("torch.distributed.tensor")


def is_trainer() -> bool:
    """Whether Hugging Face's Trainer is collecting predictions and labels."""
    return _caller("isonorm.", "torch.") in _TRAINER


def for_trainer(value: Any) -> Any:
    """It keeps them in plain arrays, and marks the padding with -100."""
    if type(value) is dict:
        return {key: for_trainer(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(for_trainer, value))
    if isinstance(value, Tensor) and hasattr(value, "filled"):
        return value.filled(-100 if value.dtype.is_signed else 0)
    return value
