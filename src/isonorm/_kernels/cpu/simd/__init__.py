"""The small language that the CPU kernels are written in: vectors, spans and typed pointers."""

from .arguments import Data, Doubles, Flags, Integers, Pointer, Real
from .functions import (
    at_least,
    at_most,
    choose,
    every,
    exp,
    largest,
    log,
    magnitude,
    power_of_two_below,
    sqrt,
)
from .lanes import count_valid, in_full, masked, spans, where, whole_spans
from .pointers import AHEAD, CACHE_LINE, clear, filled, move, on_stack, only_if, prefetch, rounded
from .vectors import LANES, both_totals, total, wide

__all__ = [
    "AHEAD",
    "CACHE_LINE",
    "LANES",
    "Data",
    "Doubles",
    "Flags",
    "Integers",
    "Pointer",
    "Real",
    "at_least",
    "at_most",
    "both_totals",
    "choose",
    "clear",
    "count_valid",
    "every",
    "exp",
    "filled",
    "in_full",
    "largest",
    "log",
    "magnitude",
    "masked",
    "move",
    "on_stack",
    "only_if",
    "power_of_two_below",
    "prefetch",
    "rounded",
    "spans",
    "sqrt",
    "total",
    "where",
    "whole_spans",
    "wide",
]
