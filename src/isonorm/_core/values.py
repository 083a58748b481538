"""Checks on what a tensor holds, which must not make a GPU wait or a compiler break its graph."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from isonorm._internals.compiler import exporting
from isonorm._internals.modes import graph_being_recorded, transform_active
from isonorm._internals.operators import assert_async
from isonorm._internals.tensors import suits_kernels, unwrapped

from .devices import has_assertions
from .errors import ArgumentError

# `require`, or a synced call's version of it, which raises on all ranks.
Require: TypeAlias = Callable[[Tensor, Tensor, str, str], None]


def require(ok: Tensor, values: Tensor, rule: str, fix: str) -> None:
    """Raise unless all of `ok` is True. On a GPU or in a graph, that is an asynchronous assert."""
    if torch.compiler.is_compiling() or graph_being_recorded():
        if not transform_active():  # the assertion has no rule for vmap
            assert_async(ok.all(), f"{rule}. {fix}")
        return
    flags = unwrapped(ok)
    is_read = flags.is_cpu or not has_assertions(flags.device)
    if not (is_read and suits_kernels(flags)):
        assert_async(flags.all(), f"{rule}. {fix}")
    elif not flags.all():
        bad = values.detach().masked_fill(ok, 0)  # under vmap this broadcasts as `ok` does
        culprit = unwrapped(bad)[~flags][0].item()
        raise ArgumentError(f"{rule}: got {culprit}. {fix}")


def zero_or_error(ok: Tensor) -> Tensor:
    """0 if all of `ok` is True, and else an index error. For graphs that drop assertions."""
    zeros = torch.zeros(1, dtype=torch.int64, device=ok.device)
    return zeros.index_select(0, (~ok).long().sum().clamp(max=1)[None])[0]


def drops_assertions() -> bool:
    """Whether the graph being traced would lose an assert: ONNX, TorchScript, compiled `vmap`."""
    if torch.compiler.is_dynamo_compiling():
        return exporting() or transform_active()
    return graph_being_recorded()


def known_true(condition: bool) -> bool:
    """A condition on sizes. It is false where a compiler cannot know them, as in `x[keep]`."""
    if torch.compiler.is_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

        return guard_or_false(condition)
    return condition
