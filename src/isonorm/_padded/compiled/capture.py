"""Run the methods of an exact model as graphs, where Dynamo can capture them."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isonorm._internals import dynamo
from isonorm._internals.autograd import in_backward, inside_function_forward, open_checkpoint
from isonorm._internals.dynamo import Backend

from ..calls import Function
from ..containers import reachable
from ..context import Run, current, without_mode
from ..errors import PaddingError, warn
from ..indices import MayBeIndex
from ..model.boundary import ATOMS
from ..model.call import Call
from ..model.settings import settings_of
from ..size import Count, Size
from ..tensor import PaddedTensor, data_of
from .graph import Graph, Totals
from .host import UnfitBatchError
from .inputs import RecurrenceInOneNode, inputs_of, require_batch, running, stand_ins


class Compiler:
    """What one backend compiles."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._packing = functools.partial(Graph, backend)
        self._captured = functools.lru_cache(256)(self._capture)
        self.as_stock = functools.lru_cache(256)(self._as_stock)

    def _capture(self, function: Function) -> Function:
        own = with_own_code(_on_stand_ins)
        return torch.compile(own, backend=self._packing, fullgraph=True, dynamic=True)

    def _as_stock(self, function: Function) -> Function:
        """For a call that turns out to have no padding of its own."""

        def stock(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        return torch.compile(with_own_code(stock), backend=self._backend)

    def run(self, run: Run, call: Call) -> Any:
        """The result of a method on batches, from a graph if it can be."""
        settings, found = settings_of(call.module), dict[int, Any]()
        is_first = len({*run.modules}) == 1
        if settings is None or call.name == "__call__" or not (is_first or call.name == "forward"):
            return call.run()
        arguments = _without_batches((call.args, call.kwargs), found)
        batches = [*found.values()]
        inputs = inputs_of([x for x in batches if type(x) is PaddedTensor])
        if not inputs.sizes and not is_first:
            return call.run()
        kind = (
            call.name,
            call.module.training,
            *[x if type(x) is bool else type(x) for x in call.arguments()],
        )
        if kind in settings.uncompiled:
            return call.run()
        if (reason := _obstacle(batches, inputs.sizes)) is not None:
            return _eagerly(run, call, reason)
        running.inputs, running.totals = inputs, Totals(inputs.sizes)
        try:
            with without_mode(), dynamo.every_size_dynamic():
                data = list(map(data_of, inputs.batches))
                captured = self._captured(call.function)
                return captured(
                    call.function,
                    call.module,
                    arguments,
                    running.totals,
                    inputs.key(),
                    data,
                    inputs.lengths(),
                )
        except UnfitBatchError as error:
            reason = str(error)
        except dynamo.COMPILE_ERRORS as error:
            settings.uncompiled.add(kind)
            _warn(run, call, dynamo.reason_for(error), "Its submodules are compiled. ")
        finally:
            del running.inputs, running.totals
        return call.run() if reason is None else _eagerly(run, call, reason)


def with_own_code(function: Any) -> Function:
    """A copy, for which Dynamo keeps graphs and counts recompilations apart from other copies."""
    code = function.__code__.replace()
    return types.FunctionType(code, function.__globals__, None, None, function.__closure__)


class _Slot(NamedTuple):
    """Takes the place of a batch in the arguments that Dynamo sees."""

    number: int


class _Holder(NamedTuple):
    """Takes the place of a tuple, list or dict that holds a batch."""

    items: Any


def _without_batches(value: Any, found: dict[int, Any]) -> Any:
    """`found` gets the batches, and anything else that has lengths, by id."""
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
        if held.sizes or PaddedTensor in map(type, held.tensors):
            found[id(value)] = value
    return value


def _with_batches(value: Any, batches: list[Tensor], copies: list[Any]) -> Any:
    """`copies` gets each container that is rebuilt, with its contents."""
    if type(value) is not _Holder:
        return batches[value.number] if type(value) is _Slot else value
    if type(value.items) is dict:
        copy = {key: _with_batches(x, batches, copies) for key, x in value.items.items()}
    else:
        copy = type(value.items)([_with_batches(x, batches, copies) for x in value.items])
    copies.append((copy, _contents(copy)))
    return copy


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else [*container]


def _on_stand_ins(
    function: Function, module: nn.Module, arguments: Any, totals: Totals, *inputs: Any
) -> Any:
    """Only the guards read `totals`."""
    copies: list[Any] = []
    args, kwargs = _with_batches(arguments, stand_ins(*inputs), copies)
    result = function(module, *args, **kwargs)
    for copy, before in copies:
        now = _contents(copy)
        if len(now) != len(before) or any([x is not y for x, y in zip(now, before)]):  # noqa: B905, C419
            raise PaddingError("it changes a list or dict that holds a batch")
    return result


def inner(function: Function, module: nn.Module, mask: Any, args: Any, kwargs: Any) -> Any:
    """What Dynamo traces for each method of an exact module, while it captures a graph."""
    if mask is not None:
        require_batch(mask)
    if not isinstance(module, nn.RNNBase):
        return function(module, *args, **kwargs)
    with RecurrenceInOneNode():
        return function(module, *args, **kwargs)


def _obstacle(found: list[Any], sizes: list[Size]) -> str | None:
    if any(type(x) is not PaddedTensor or x._total is not None for x in found):
        return "an argument is a cache of a padded batch, or a size or a position in one"
    if any(0 in size.each for size in sizes):
        return "a sample is empty"
    if not sizes or len({x._batch.count for x in found}) > 1:
        return "its arguments have no padded dimension, or different batch sizes"
    if open_checkpoint() or in_backward() or inside_function_forward():
        return "it is inside a checkpoint or an autograd.Function"
    return None


def _eagerly(run: Run, call: Call, reason: str) -> Any:
    _warn(run, call, reason)
    compiler, current.compiler = current.compiler, None
    try:
        return call.run()
    finally:
        current.compiler = compiler


def _warn(run: Run, call: Call, reason: str, more: str = "") -> None:
    """Once for each model."""
    settings = settings_of(run.modules[0])
    if settings is not None and "compile" not in settings.warned:
        settings.warned.add("compile")
        warn(
            f"torch.compile runs {type(call.module).__name__}.{call.name} eagerly: {reason}. "
            f"{more}The result is exact."
        )


_COMPILERS: weakref.WeakValueDictionary[int, Compiler] = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result
def compiler_number() -> int:
    """Dynamo keeps a frame's code for one backend, and the backend alive, which keeps this."""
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
def compiling(number: int, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a method of an exact model in eager mode, in which it then runs as a graph."""
    previous, current.compiler = current.compiler, _COMPILERS[number]
    try:
        return method(*args, **kwargs)
    finally:
        current.compiler = previous
