"""How batches enter a captured graph, and the other nodes in it that only `graph.py` can run.

Dynamo calls each of them on its fake tensors, and keeps it in the graph as one node.
"""

import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isonorm._internals.compiler import assume

from ..batch import Block
from ..calls import Arguments, Function, Keywords
from ..context import current
from ..errors import refuse
from ..layout import Layout
from ..packing import padded_shape
from ..rules.recurrent import LAYERS, empty_results
from ..size import Size
from ..tensor import PaddedTensor, from_data

if TYPE_CHECKING:
    from .graph import Totals


class Inputs(NamedTuple):
    """The batches among a call's arguments, and their distinct sizes."""

    batches: list[PaddedTensor]
    sizes: list[Size]
    layouts: list[tuple[Layout, list[int]]]  # of each batch, with the number of each of its sizes

    def key(self) -> str:
        """All that a graph may depend on. Dynamo guards it as any other string."""
        places = [size.places and size.places.is_plain for size in self.sizes]
        return repr((self.layouts, places))

    def lengths(self) -> list[Tensor]:
        """Each is repeated to shape (N, padded size), so that the graph gets a symbol for both."""
        return [x.tensor()[:, None].expand(-1, max(x.padded, *x.each)).data for x in self.sizes]


def inputs_of(batches: list[PaddedTensor]) -> Inputs:
    """The height and width of one batch stay two sizes, even if all of its images are square."""
    found: dict[Hashable, tuple[int, Size]] = {}
    layouts = []
    for x in batches:
        ids = [id(size) for size in x._batch.sizes]
        keys = [(s.each, s.padded, s.places, ids.index(id(s))) for s in x._batch.sizes]
        pairs = zip(keys, x._batch.sizes, strict=True)
        layouts.append((x._layout, [found.setdefault(k, (len(found), s))[0] for k, s in pairs]))
    return Inputs(batches, [size for _, size in found.values()], layouts)


class _Running(threading.local):
    """The call that is being captured or run, for what cannot pass through Dynamo."""

    inputs: Inputs
    totals: "Totals"


running = _Running()


@torch.compiler.allow_in_graph
def stand_ins(key: str, data: Sequence[Tensor], lengths: Sequence[Tensor]) -> list[Tensor]:
    """For Dynamo, plain tensors of the padded shapes. For the rules, the batches."""
    inputs, trace, results = running.inputs, current.trace, []
    for own in lengths:
        assume(own.shape[0] == lengths[0].shape[0])
    if trace is None:
        for x, (layout, numbers) in zip(data, inputs.layouts, strict=True):
            extents = tuple([lengths[k].shape[1] for k in numbers])
            shape = padded_shape(layout, Block((0, 0), lengths[0].shape[0], extents, 0, True))
            results.append(x.new_empty(shape).copy_(x.sum()))  # which passes on `requires_grad`
        return results
    for x, (layout, numbers) in zip(data, inputs.layouts, strict=True):
        own_sizes = [trace.inputs[k] for k in numbers]
        if own_sizes and not layout.is_merged:
            trace.set_total(own_sizes, x.shape[layout.lead])
        batch = trace.batch(own_sizes)
        for size, wanted in zip(x.shape, layout.shape(batch.total), strict=True):
            assume(size == wanted)
        results.append(from_data(x, layout, batch))
    return results


@torch.compiler.allow_in_graph
def require_batch(mask: object) -> None:
    """A submodule with a plain mask of its own, such as a decoder, makes its batches eagerly."""
    if current.trace is not None and type(mask) is not PaddedTensor:
        refuse("a submodule is given a mask of its own")


@torch.compiler.allow_in_graph
def _recurrent_layer(name: str, *args: Any) -> tuple[Tensor, ...]:
    return empty_results(*args) if current.trace is None else getattr(torch, name)(*args)


class RecurrenceInOneNode(TorchFunctionMode):
    """Dynamo would unroll an LSTM's steps, and so specialize the graph on the length."""

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        if func in LAYERS:
            return _recurrent_layer(func.__name__, *args)
        return func(*args, **kwargs or {})
