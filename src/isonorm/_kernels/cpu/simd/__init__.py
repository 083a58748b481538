"""The small language that the CPU kernels are written in: vectors, spans and typed pointers."""

from .arguments import Data, Doubles, Flags, Integers, Pointer, Real
from .lanes import count_valid, masked, spans, where
from .pointers import clear, filled, only_if, prefetch, rounded
from .vectors import LANES, total, wide

__all__ = [
    "LANES",
    "Data",
    "Doubles",
    "Flags",
    "Integers",
    "Pointer",
    "Real",
    "clear",
    "count_valid",
    "filled",
    "masked",
    "only_if",
    "prefetch",
    "rounded",
    "spans",
    "total",
    "where",
    "wide",
]
