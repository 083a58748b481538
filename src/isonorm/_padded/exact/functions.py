"""The `autograd.Function`s that are running, found from within.

torch shows `apply` to no mode, and from 2.14 it has no Python frame either. What is left to see is
the frame of `forward`, and that forward-mode AD is switched off.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from isonorm._core import torch_internals


class Running(NamedTuple):
    """`inputs` is None if no frame shows them, as when torch makes a view of a returned input."""

    home: str  # the module that defines it, or else the one that calls it
    name: str
    ctx: Any  # None if it has `setup_context`
    inputs: list[Any] | None


def running_functions(outermost: int = 0) -> list[Running]:
    """Call it inside a forward. `outermost` is the id of the frame at which the search ends."""
    frames = list(_frames_from(sys._getframe(1), outermost))
    found = [_running(kind, frame) for frame in frames if (kind := _owner_of(frame.f_code))]
    homes = (frame.f_globals.get("__name__", "") for frame in frames)
    callers = (home for home in homes if not home.startswith(("isonorm.", "torch.autograd.")))
    return found or [Running(next(callers, ""), "an autograd.Function", None, None)]


def _frames_from(frame: FrameType | None, outermost: int) -> Iterator[FrameType]:
    while frame is not None and id(frame) != outermost:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _owner_of(code: CodeType) -> type | None:
    """A Function whose `forward` this is. Those under one decorator share its code."""
    kinds: list[Any] = [torch.autograd.Function]
    for kind in kinds:
        if getattr(kind.forward, "__code__", None) == code:
            return kind
        kinds += kind.__subclasses__()
    return None


def _running(kind: type, frame: FrameType) -> Running:
    _, rest, _, values = inspect.getargvalues(frame)
    named = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    inputs, ctx = [*map(values.get, named), *values.get(rest or "", ())], None
    if inputs and issubclass(type(inputs[0]), BackwardCFunction):
        ctx = inputs.pop(0)
        kind = torch_internals.function_of(ctx)
    return Running(kind.__module__, kind.__name__, ctx, inputs)
