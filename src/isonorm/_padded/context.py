"""Whether a model that `exact` has wrapped is running on this thread."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

from isonorm._core import torch_internals

if TYPE_CHECKING:
    from .exact.alone import Alone
    from .exact.run import Run

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Current(threading.local):
    run: "Run | None" = None  # while it runs on the batch
    alone: "Alone | None" = None  # while one of its modules runs on one sample
    notes: list[Any] | None = None  # where `check` collects what ran sample by sample
    for_graph: bool = False  # while `exportable` runs it on the rules alone
    is_plain: bool = False  # while it runs on plain tensors


current = _Current()


def under_exact() -> bool:
    """Under `exact` the batch dimension is always tracked, and no rule may work along it."""
    return not torch.compiler.is_compiling() and current.run is not None


def for_graph() -> bool:
    """Whether the model runs for export, where no rule may read lengths or loop over samples."""
    if torch.compiler.is_dynamo_compiling():
        return torch_internals.exporting()
    return current.for_graph


class switched:
    """A context that sets fields of `current`."""

    def __init__(self, **fields: Any) -> None:
        self.fields = fields

    def __enter__(self) -> None:
        self.before = {name: getattr(current, name) for name in self.fields}
        vars(current).update(self.fields)

    def __exit__(self, *_: object) -> None:
        vars(current).update(self.before)


def on_whole_batch(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For the public ways in and out of a batch, which a model under `exact` may use too."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if not under_exact():
            return function(*args, **kwargs)
        run = current.run
        assert run is not None
        with switched(run=None):
            result = function(*args, **kwargs)
            run.plain.admit(result, escapes=True)
        return result

    return call
