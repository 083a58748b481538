"""Run the methods of an exact model as graphs, where Dynamo can capture them."""

import functools
import types
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isonorm._internals import dynamo
from isonorm._internals.autograd import in_backward, inside_function_forward, open_checkpoint
from isonorm._internals.dynamo import Backend

from ..calls import Arguments, Function, Keywords
from ..containers import Contents, reachable
from ..context import Run, current, without_mode
from ..errors import PaddingError, warn
from ..indices import MayBeIndex
from ..model.call import ATOMS, Call
from ..model.settings import settings_of
from ..size import Count, Size
from ..tensor import PaddedTensor, data_of
from .graph import Graph, Totals
from .host import UnfitBatchError
from .inputs import Inputs, RecurrenceInOneNode, inputs_of, require_batch, running, stand_ins


class Compiler:
    """The graphs of exact models' methods, for one of the user's backends."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._packing_backend = functools.partial(Graph, backend)
        self._captured = functools.lru_cache(256)(self._capture)
        self.as_stock = functools.lru_cache(256)(self._as_stock)

    def _capture(self, function: Function) -> Function:
        own = _with_own_code(_on_stand_ins)
        return torch.compile(own, backend=self._packing_backend, fullgraph=True, dynamic=True)

    def _as_stock(self, function: Function) -> Function:
        """An ordinary compiled function, for a call that turns out to have no padding."""

        def stock(*args: object, **kwargs: object) -> object:
            return function(*args, **kwargs)

        return torch.compile(_with_own_code(stock), backend=self._backend)

    def run(self, run: Run, call: Call) -> object:
        """The result of a method on batches, from a graph if it can be captured."""
        module, name, function = call.module, call.signature.name, call.function
        is_outermost = len({*run.modules}) == 1
        if name == "__call__" or not (is_outermost or name == "forward"):
            return call.run()
        found: dict[int, object] = {}
        arguments = _without_batches((call.args, call.kwargs), found)
        inputs = inputs_of([x for x in found.values() if type(x) is PaddedTensor])
        if not inputs.sizes and not is_outermost:
            return call.run()
        kind = name, module.training, *[x if type(x) is bool else type(x) for x in call.arguments()]
        if kind in call.settings.uncompiled:
            return call.run()
        if (reason := _obstacle(inputs, has_others=len(found) > len(inputs.batches))) is not None:
            return _eagerly(run, call, reason)

        totals = Totals(inputs.sizes)
        running.inputs, running.totals = inputs, totals
        try:
            with without_mode(), dynamo.every_size_dynamic():
                packed = inputs.key(), list(map(data_of, inputs.batches)), inputs.lengths()
                return self._captured(function)(function, module, arguments, totals, *packed)
        except UnfitBatchError as error:
            reason = str(error)
        except dynamo.COMPILE_ERRORS as error:
            call.settings.uncompiled.add(kind)
            _warn(run, call, dynamo.reason_for(error), "Its submodules are compiled. ")
        finally:
            del running.inputs, running.totals
        return call.run() if reason is None else _eagerly(run, call, reason)


def _with_own_code(function: Function) -> Function:
    """A copy, for which Dynamo keeps graphs and counts recompilations apart from other copies."""
    code = function.__code__.replace()
    return types.FunctionType(code, function.__globals__, None, None, function.__closure__)


class _Slot(NamedTuple):
    """Takes the place of a batch in the arguments that Dynamo sees."""

    number: int


class _Holder(NamedTuple):
    """Takes the place of a tuple, list or dict that holds a batch."""

    items: Any


def _without_batches(value: Any, found: dict[int, object]) -> object:
    """The value with `_Slot`s. `found` gets the batches, and all else that has lengths, by id."""
    kind = type(value)
    if kind in (tuple, list, dict):
        given = value if kind is dict else dict(enumerate(value))
        own = {key: _without_batches(x, found) for key, x in given.items()}
        if all(own[key] is x for key, x in given.items()):
            return value
        return _Holder(own if kind is dict else kind(own.values()))
    if kind in (PaddedTensor, Size, Count, MayBeIndex):
        found[id(value)] = value
        return _Slot([*found].index(id(value)))
    if kind not in ATOMS and not isinstance(value, nn.Module):
        held = reachable([value])
        if held.sizes or held.batches:
            found[id(value)] = value
    return value


def _with_batches(
    value: object, batches: list[Tensor], copies: list[tuple[Contents, list[object]]]
) -> Any:
    """The inverse. `copies` gets each container that is rebuilt, with its keys and values."""
    if type(value) is not _Holder:
        return batches[value.number] if type(value) is _Slot else value
    if type(value.items) is dict:
        copy = {key: _with_batches(x, batches, copies) for key, x in value.items.items()}
    else:
        copy = type(value.items)([_with_batches(x, batches, copies) for x in value.items])
    copies.append((copy, _contents(copy)))
    return copy


def _contents(container: Contents) -> list[object]:
    return [*container, *container.values()] if type(container) is dict else [*container]


def _on_stand_ins(
    function: Function, module: nn.Module, arguments: object, totals: Totals, *inputs: Any
) -> object:
    """The frame that Dynamo captures. Only its guards read `totals`, by that name."""
    copies: list[tuple[Contents, list[object]]] = []
    args, kwargs = _with_batches(arguments, stand_ins(*inputs), copies)
    result = function(module, *args, **kwargs)
    for copy, before in copies:
        now = _contents(copy)
        if len(now) != len(before) or any([x is not y for x, y in zip(now, before)]):  # noqa: B905, C419
            raise PaddingError("it changes a list or dict that holds a batch")
    return result


def inner(
    function: Function, module: nn.Module, mask: object, args: Arguments, kwargs: Keywords
) -> object:
    """What Dynamo traces for each method of an exact module, while it captures a graph."""
    if mask is not None:
        require_batch(mask)
    if not isinstance(module, nn.RNNBase):
        return function(module, *args, **kwargs)
    with RecurrenceInOneNode():
        return function(module, *args, **kwargs)


def _obstacle(inputs: Inputs, has_others: bool) -> str | None:
    """Why a call cannot run as a graph. `has_others` tells of lengths outside of its batches."""
    batches, sizes, _ = inputs
    if has_others or any(x._total is not None for x in batches):
        return "an argument is a cache of a padded batch, or a size or a position in one"
    if any(0 in size.each for size in sizes):
        return "a sample is empty"
    if not sizes or len({x._batch.count for x in batches}) > 1:
        return "its arguments have no padded dimension, or different batch sizes"
    if open_checkpoint() or in_backward() or inside_function_forward():
        return "it is inside a checkpoint or an autograd.Function"
    return None


def _eagerly(run: Run, call: Call, reason: str) -> object:
    _warn(run, call, reason)
    compiler, current.compiler = current.compiler, None
    try:
        return call.run()
    finally:
        current.compiler = compiler


def _warn(run: Run, call: Call, reason: str, more: str = "") -> None:
    """Once for each model."""
    settings = settings_of(run.modules[0])
    if settings is not None and "not compiled" not in settings.warned:
        settings.warned.add("not compiled")
        warn(
            f"torch.compile runs {type(call.module).__name__}.{call.signature.name} eagerly: "
            f"{reason}. {more}The result is exact."
        )


_COMPILERS: weakref.WeakValueDictionary[int, Compiler] = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result
def compiler_number() -> int:
    """The key of the current backend's `Compiler`, as a constant that traced code can pass on.

    The backend holds the compiler, and Dynamo holds the backend for as long as the traced code.
    """
    backend = dynamo.current_backend()
    compiler = vars(backend).setdefault("isonorm_compiler", Compiler(backend))
    _COMPILERS[id(compiler)] = compiler
    return id(compiler)


@torch.compiler.assume_constant_result
def is_capturing() -> bool:
    return hasattr(running, "inputs")


is_fullgraph = torch.compiler.assume_constant_result(dynamo.is_fullgraph)


@torch.compiler.disable(
    reason="isonorm reads the padding between graphs. Leave out fullgraph=True: the model is still "
    "captured as one graph, or a warning says why not."
)
def compiling(number: int, method: Function, args: Arguments, kwargs: Keywords) -> object:
    """Call a method's wrapper again, outside Dynamo. It makes the batches, and runs a graph."""
    previous, current.compiler = current.compiler, _COMPILERS[number]
    try:
        return method(*args, **kwargs)
    finally:
        current.compiler = previous
