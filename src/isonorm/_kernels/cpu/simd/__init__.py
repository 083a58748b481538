"""The small language that the CPU kernels are written in: vectors, spans and typed pointers."""

from .arguments import Data, Doubles, Flags, Integers, Pointer, Real
from .functions import at_least, choose, exp, largest, log, magnitude, sqrt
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
    "at_least",
    "choose",
    "clear",
    "count_valid",
    "exp",
    "filled",
    "largest",
    "log",
    "magnitude",
    "masked",
    "only_if",
    "prefetch",
    "rounded",
    "spans",
    "sqrt",
    "total",
    "where",
    "wide",
]
