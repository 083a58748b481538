"""Replace each norm in a graph, with as many steps around it as is safe, by one call."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from isonorm._internals.graphs import hint

from .call import fused_norm, takes_dtype
from .dataflow import Dataflow
from .matching import readings
from .norm import Norm, equal, same_shape
from .operations import NORMS, example, is_number, is_tensor, operation_of

_RUNNING = "running_mean", "running_var"


def fuse_norms(graph: Graph) -> list[Norm]:
    """Rewrite the graph in place, and return what was found. Every node must have its example.

    Going backwards, the first node that ends a norm is the one that ends most steps.
    """
    flow, fused = Dataflow(graph), []
    replaced: set[Node] = set()
    for last in reversed(list(graph.nodes)):
        for norm in () if last in replaced else readings(flow, last):
            if _is_faithful(norm, last) and (place := _place_for(flow, norm, last)):
                replaced.update(_replace(flow, norm, last, place))
                fused.append(norm)
                break
    return fused[::-1]


def _dtype_of_call(norm: Norm, last: Node) -> torch.dtype:
    """Wide enough for the input and the result, so that the call rounds no more than the nodes."""
    return torch.promote_types(example(norm.input).dtype, example(last).dtype)


def _is_faithful(norm: Norm, last: Node) -> bool:
    """Whether the call gives what the nodes give: the values to rounding, dtypes and strides."""
    x, y, dtype = example(norm.input), example(last), _dtype_of_call(norm, last)
    # Rounding to any other dtype on the way is part of the result, as in fake quantization.
    unnoticed = (x.dtype, y.dtype, torch.float32, torch.float64)
    if any(example(node).dtype not in unnoticed for node in norm.nodes if is_tensor(node)):
        return False
    if not {x.dtype, y.dtype} <= {torch.float16, torch.bfloat16, torch.float32, torch.float64}:
        return False
    if dtype != x.dtype and (operation_of(last) or ("",))[0] == "cast":
        return False  # casting the result costs less than working in the wider dtype
    numbers = [value for name, value in norm.settings.items() if name not in _RUNNING]
    if not all(map(is_number, numbers)) or not equal(x.shape, y.shape):
        return False
    if not equal(x.stride(), y.stride()) and _order(y) is None:
        return False
    if any(map(_has_unknown_strides, norm.nodes)):
        return False
    running = [norm.settings.get(name) for name in _RUNNING]
    if not all(
        r is None or (is_tensor(r) and takes_dtype(dtype, example(r).dtype)) for r in running
    ):
        return False
    if norm.sum is None:
        return True
    h, residual = example(norm.sum), example(norm.residual)
    is_laid_out_alike = equal(x.stride(), h.stride()) and equal(residual.stride(), h.stride())
    return dtype == x.dtype and takes_dtype(dtype, h.dtype) and is_laid_out_alike


def _has_unknown_strides(node: Node) -> bool:
    """The compiler's example of torch's batch norm keeps any layout, but its kernels do not."""
    if node.target is not F.batch_norm or not is_tensor(node):
        return False
    y = example(node)
    order = [dim for dim in _order(y) or () if not equal([y.shape[dim]], [1])]
    channels_last = sorted(order, key=lambda dim: (dim == 1, dim))
    return order != sorted(order) and not (y.dim() in (4, 5) and order == channels_last)


def _place_for(flow: Dataflow, norm: Norm, last: Node) -> Node | None:
    """The node at which the call can run: its last one, or else torch's own call."""
    arguments = [*norm.tensors().values(), *norm.settings.values()]
    arguments = [argument for argument in arguments if isinstance(argument, Node)]
    nodes, kept = set(norm.nodes), _kept(norm, last, arguments)
    # A node that is needed anyway would be computed twice, unless it is only a cast or a view.
    if norm.sum in arguments or any(not _is_free(flow, node) for node in kept):
        return None
    readers = [u for u in norm.sum.users if u not in nodes or u in kept] if norm.sum else []
    # The call's gradient bypasses these. A hook or `autograd.grad` would miss the norm's share.
    if example(last).requires_grad and any(map(flow.escapes, filter(None, [norm.sum, *kept]))):
        return None

    calls = [node for node in norm.nodes if (operation_of(node) or ("",))[0] in NORMS]
    saved = [*norm.tensors().values(), *filter(None, [norm.sum])]
    for place in last, *calls:
        at = flow.position[place]
        if (
            all(flow.position[argument] < at for argument in arguments)
            and all(flow.position[reader] > at for reader in readers)
            and flow.can_move(nodes, at)
            and not (example(last).requires_grad and flow.is_written_after(at, saved, nodes))
        ):
            return place
    return None


def _kept(norm: Norm, last: Node, arguments: list[Node]) -> set[Node]:
    """The norm's nodes that something other than the norm still needs."""
    inner = set(norm.nodes) - {last, norm.sum}
    kept: set[Node] = set()
    for node in sorted(inner, reverse=True):
        if node in arguments or any(u not in norm.nodes or u in kept for u in node.users):
            kept.add(node)
    return kept


def _is_free(flow: Dataflow, node: Node) -> bool:
    found = flow.operation(node)
    return found is not None and found.kind in ("cast", "reshape")


def _replace(flow: Dataflow, norm: Norm, last: Node, place: Node) -> list[Node]:
    """Put the call in, and return the nodes that it made unnecessary."""
    x, y, graph, at = example(norm.input), example(last), last.graph, flow.position[place]
    options: dict[str, Any] = {**norm.tensors(), **norm.settings}
    kept = _kept(norm, last, [value for value in options.values() if isinstance(value, Node)])
    erased = sorted(set(norm.nodes) - kept, reverse=True)
    if norm.activation is not None:
        options["activation"] = norm.activation
    if not equal(x.stride(), y.stride()):
        options["order"] = _order(y)
    if y.requires_grad and (copied := _to_copy(flow, norm)):
        options["copied"] = copied
    returns_sum = norm.sum is not None and not set(norm.sum.users) <= set(erased)
    if returns_sum:
        options["return_residual"] = True

    with graph.inserting_before(place):
        result = graph.call_function(fused_norm, (norm.kind, norm.dims, y.dtype), options)
        flow.insert(result, at, norm.nodes)
        if norm.sum is not None and returns_sum:
            flow.replace(norm.sum, graph.call_function(operator.getitem, (result, 1)), at)
            result = graph.call_function(operator.getitem, (result, 0))
        flow.replace(last, result, at)
    for node in erased:
        flow.erase(node)
    return erased


def _to_copy(flow: Dataflow, norm: Norm) -> tuple[str, ...]:
    """The operands that the call saves for backward, and that the caller is free to overwrite."""
    operands = norm.tensors()
    saved = ["weight", "scale", "gate", *["input"] * (norm.residual is None)]
    is_linear = norm.activation is None and norm.gate is None
    if norm.shift is not None and not (is_linear and same_shape(norm.shift, norm.input)):
        saved.append("shift")
    if norm.weight is None or flow.needs_copy(norm.weight):  # an optimizer writes to both
        saved.append("bias")
    return tuple(name for name in saved if name in operands and flow.needs_copy(operands[name]))


def _order(tensor: Any) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost, if that is known."""
    strides = list(map(hint, tensor.stride()))
    if None in strides:
        return None
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
