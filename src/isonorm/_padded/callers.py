"""Libraries that take a batch where torch offers no hook, so that only the caller tells."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

_TRAINER = ("transformers.trainer_pt_utils", "accelerate.utils.operations")


def _callers() -> Iterator[str]:
    """The names of the modules on the stack, nearest first."""
    frame: Any = sys._getframe()
    while frame is not None:
        yield frame.f_globals.get("__name__") or ""
        frame = frame.f_back


def _caller(*skipped: str) -> str:
    return next((name for name in _callers() if not name.startswith(skipped)), "")


def is_exporter() -> bool:
    """Whether an exporter is looking at its example. It has not called the model yet."""
    outer = ("torch.export", "torch.onnx", "torch.nn.modules.module")
    return next((name for name in _callers() if name.startswith(outer)), outer[2]) != outer[2]


def is_dtensor() -> bool:
    return _caller("isonorm.").startswith("torch.distributed.tensor")


def is_trainer() -> bool:
    """Whether Hugging Face's Trainer is collecting predictions and labels."""
    return _caller("isonorm.", "torch.") in _TRAINER


def for_trainer(value: Any) -> Any:
    """`value` with plain tensors for its batches. The Trainer marks padding with -100."""
    if type(value) is dict:
        return {key: for_trainer(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(for_trainer, value))
    if isinstance(value, Tensor) and hasattr(value, "filled"):
        return value.filled(-100 if value.dtype.is_signed else 0)
    return value
