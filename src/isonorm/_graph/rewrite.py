"""Replace each norm in a graph, with as many steps around it as is safe, by one call."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from isonorm._internals.graphs import hint

from .call import fused_norm, takes_dtype
from .dataflow import Dataflow
from .matching import matches
from .norm import Norm, equal, same_shape
from .operations import NORMS, RUNNING, VIEWS, example, is_number, is_tensor, operation_of


def fuse_norms(graph: Graph) -> list[Norm]:
    """Rewrite the graph in place, and return what was found. Every node must have its example.

    Nodes are visited from last to first, so a norm is first met with all the steps after it.
    """
    flow, fused = Dataflow(graph), []
    replaced: set[Node] = set()
    for last in reversed(list(graph.nodes)):
        for norm in () if last in replaced else matches(flow, last):
            if _gives_same_result(norm, last) and (place := _place_for(flow, norm, last)):
                replaced.update(_replace(flow, norm, last, place))
                fused.append(norm)
                break
    return fused[::-1]


def _gives_same_result(norm: Norm, last: Node) -> bool:
    """Whether the call gives what the nodes give: the values to rounding, dtypes and strides."""
    x, y = example(norm.input), example(last)
    dtype = torch.promote_types(x.dtype, y.dtype)  # what `fused_norm` casts the input to
    # Rounding to any other dtype on the way is part of the result, as in fake quantization.
    harmless = (x.dtype, y.dtype, torch.float32, torch.float64)
    if any(example(node).dtype not in harmless for node in norm.nodes if is_tensor(node)):
        return False
    if not {x.dtype, y.dtype} <= {torch.float16, torch.bfloat16, torch.float32, torch.float64}:
        return False
    if dtype != x.dtype and operation_of(last).kind == "cast":
        return False  # casting the result costs less than working in the wider dtype
    numbers = [value for name, value in norm.settings.items() if name not in RUNNING]
    if not all(map(is_number, numbers)) or not equal(x.shape, y.shape):
        return False
    if not equal(x.stride(), y.stride()) and _dim_order(y) is None:
        return False
    if any(map(_has_unknown_strides, norm.nodes)):
        return False
    running = [r for r in map(norm.settings.get, RUNNING) if r is not None]
    if not all(is_tensor(r) and takes_dtype(dtype, example(r).dtype) for r in running):
        return False
    if norm.sum is None:
        return True
    h, residual = example(norm.sum), example(norm.residual)
    is_laid_out_alike = equal(x.stride(), h.stride()) and equal(residual.stride(), h.stride())
    return dtype == x.dtype and takes_dtype(dtype, h.dtype) and is_laid_out_alike


def _has_unknown_strides(node: Node) -> bool:
    """A fake batch norm keeps any input's strides, but the real one only the usual layouts."""
    if node.target is not F.batch_norm or not is_tensor(node):
        return False
    y = example(node)
    order = [dim for dim in _dim_order(y) or () if not equal([y.shape[dim]], [1])]
    channels_last = sorted(order, key=lambda dim: (dim == 1, dim))
    return order != sorted(order) and not (y.dim() in (4, 5) and order == channels_last)


def _place_for(flow: Dataflow, norm: Norm, last: Node) -> Node | None:
    """The node at which the call can run: its last one, or else torch's own call."""
    nodes, arguments, kept = set(norm.nodes), _arguments(norm), _kept(norm, last)
    # A node that is needed anyway would be computed twice, unless it is only a cast or a view.
    if norm.sum in arguments or any(flow.operation(n).kind not in VIEWS for n in kept):
        return None
    readers = [u for u in norm.sum.users if u not in nodes or u in kept] if norm.sum else []
    # The fused backward bypasses these nodes, so a hook on one would miss the norm's gradient.
    if example(last).requires_grad and any(map(flow.escapes, filter(None, [norm.sum, *kept]))):
        return None

    calls = [node for node in norm.nodes if operation_of(node).kind in NORMS]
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


def _arguments(norm: Norm) -> list[Node]:
    return [a for a in (*norm.tensors().values(), *norm.settings.values()) if isinstance(a, Node)]


def _kept(norm: Norm, last: Node) -> set[Node]:
    """The norm's nodes that something other than the norm still needs."""
    inner, arguments = set(norm.nodes) - {last, norm.sum}, _arguments(norm)
    kept: set[Node] = set()
    for node in sorted(inner, reverse=True):
        if node in arguments or any(u not in norm.nodes or u in kept for u in node.users):
            kept.add(node)
    return kept


def _replace(flow: Dataflow, norm: Norm, last: Node, place: Node) -> list[Node]:
    """Put the call in, and return the nodes that it made unnecessary."""
    x, y, graph, at = example(norm.input), example(last), last.graph, flow.position[place]
    options = {**norm.tensors(), **norm.settings}
    erased = sorted(set(norm.nodes) - _kept(norm, last), reverse=True)
    if norm.activation is not None:
        options["activation"] = norm.activation
    if not equal(x.stride(), y.stride()):
        options["order"] = _dim_order(y)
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


def _dim_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost, if that is known."""
    strides = list(map(hint, tensor.stride()))
    if None in strides:
        return None
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
