"""What a thread knows about the call of an exact model that it is in.

`exact` first tries a method on the batch. If an operation is *refused*, it undoes that try and
*splits* the method, which then runs once for each sample.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isonorm._internals.modes import function_mode_active, pop_function_mode, push_function_mode

if TYPE_CHECKING:
    from .compiled.capture import Compiler
    from .traced import Trace

_Method = tuple[nn.Module, str]


class Mode(TorchFunctionMode):
    """Under `exact`, sends every torch call to `dispatch`, which sets its `__torch_function__`.

    A tensor subclass alone would miss calls that have a `Size` but no `PaddedTensor`, such as
    `table[:T]`. torch turns the mode off while it runs, so a plan's own calls reach the kernels.
    """


def has_mode() -> bool:
    """Whether `Mode` will see the next torch call. It is off while a plan runs."""
    return current.run is not None and function_mode_active()


class Refusal(NamedTuple):
    reason: str
    fix: str
    is_condition: bool = False  # whether it depends on the lengths, so that another batch may pass
    had_padding: bool = False  # whether the refused method was given a padded dimension


@dataclass
class Run:
    """One call of an exact model, from its outermost method on."""

    strict: bool = False
    count: int = 0  # of samples
    # When a method takes a snapshot on entry, so that its try can be undone.
    snapshots: Literal["never", "first time", "always"] = "never"
    tried: set[_Method] = field(default_factory=set)
    # The methods that this call has found to need a split.
    splits: dict[_Method, Refusal] = field(default_factory=dict)
    # The innermost method that must be split and cannot be, with both reasons.
    failure: tuple[_Method, Refusal, Refusal] | None = None
    # Whether a split method is running one of its samples.
    alone: bool = False
    # Why the innermost method must be split. The model may have caught the exception that said so.
    refusal: Refusal | None = None
    # The calls so far that cannot be undone, such as collectives.
    irreversible: list[str] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    # For each saved state, what to call before a write: with the data, and whether it is plain.
    before_write: list[Callable[[Tensor, bool], None]] = field(default_factory=list)
    # For each saved state, what to call before an attribute of a module is set.
    before_setattr: list[Callable[[nn.Module], None]] = field(default_factory=list)
    # The caller's other tensors, if the batch was made from plain ones.
    plain_arguments: Sequence[Tensor] = ()
    # Keeps the index tables of a layer's temporaries alive for the next layer.
    batches: deque[object] = field(default_factory=lambda: deque(maxlen=32))


@dataclass
class PlainCall:
    """The outermost call of an exact model, while none of its modules has been given a batch."""

    arguments: Sequence[object]
    is_generating: bool = False
    # While `generate` runs, the encoder. Its results stay batches, for the decoder's calls.
    encoder: nn.Module | None = None
    # Whether an argument has said where the padding is, or that there is none.
    knows_padding: bool = False
    # Whether the inner modules that make batches return them, so that the code around is exact too.
    keeps_batches: bool = False


class _Current(threading.local):
    run: Run | None = None
    plain_call: PlainCall | None = None
    # Whether a call of an exact model is running as stock.
    wrappers_off = False
    # While `check` runs: (module, reason, whether all of it) for what ran sample by sample.
    notes: list[tuple[nn.Module, str, bool]] | None = None
    # While a graph is recorded.
    trace: "Trace | None" = None
    # Under `torch.compile`, what runs a method in place of Python.
    compiler: "Compiler | None" = None


current = _Current()


@contextlib.contextmanager
def running_in(run: Run) -> Iterator[None]:
    previous = current.run
    try:
        current.run = run
        with Mode():
            yield
    finally:
        current.run = previous


@contextlib.contextmanager
def without_mode() -> Iterator[None]:
    """The user's own modes, such as a default device, stay."""

    def replace(modes: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
        old = []
        while function_mode_active():
            old.append(pop_function_mode())
        for mode in modes:
            push_function_mode(mode)
        return old[::-1]

    modes = replace([])
    replace([mode for mode in modes if type(mode) is not Mode])
    try:
        yield
    finally:
        replace(modes)
