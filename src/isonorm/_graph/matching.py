"""Read a node as a norm and the steps around it, in the order of the fused call.

    activation((normalized(input + residual) · weight + bias) · scale + shift)

Only the arithmetic is checked here. `rewrite` decides whether a match may replace its nodes.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.node import Argument, Node

from isonorm._core.statistics import computed_dtype

from .call import fused_norm
from .dataflow import Dataflow
from .formulas import Reader, folded_norms, normalizing_products
from .norm import TENSORS, Activation, Norm, same_shape
from .operations import NORMS, ROW_NORMS, Operation, constant, example, is_tensor

_MOST_STEPS = 10  # five steps, each with a cast


def matches(flow: Dataflow, node: Node) -> Iterator[Norm]:
    """The norms whose result is `node`. One that takes in its residual comes first."""
    for norm in _ending_at(flow, node, _MOST_STEPS):
        yield from _with_residual(flow, norm)
        yield norm


def _ending_at(flow: Dataflow, node: Node, steps: int) -> Iterator[Norm]:
    if steps == 0 or not is_tensor(node):
        return

    def before(source: Argument, *users: Node) -> Iterator[Norm]:
        """The norms that end at `source`, if only `node` and `users` use it."""
        if is_tensor(source) and set(source.users) <= {node, *users}:
            for norm in _ending_at(flow, source, steps - 1):
                yield norm.extended(node, *users)

    if activated := _activation(flow, node):
        source, activation, nodes = activated
        for norm in before(source, *nodes):
            if _takes_more_steps(norm):
                yield norm._replace(activation=activation)
    found = flow.operation(node)
    if found.kind in NORMS:
        yield from _called(flow, node, found)
    elif found.kind == "cast":
        yield from before(found.args[0])
    elif found.kind in ("add", "mul"):
        for first, second in found.args, found.args[::-1]:
            for norm in before(first):
                yield from (_plus if found.kind == "add" else _times)(flow, norm, second)
            if found.kind == "add":
                yield from (norm.extended(node) for norm in folded_norms(flow, first, second))
    if found.kind in ("mul", "div"):
        for norm, factors in normalizing_products(flow, node):
            norms = [norm]
            for factor in sorted(factors, key=norm.is_parameter, reverse=True):
                norms = [longer for norm in norms for longer in _times(flow, norm, factor)]
            yield from norms


def _takes_more_steps(norm: Norm) -> bool:
    """An activation or a gate is the last step of a call."""
    return norm.activation is None and norm.gate is None


def _activation(flow: Dataflow, node: Node) -> tuple[Node, Activation, list[Node]] | None:
    """The argument of an activation, its name, and its nodes."""
    reader = Reader(flow)
    if found := reader.read(node, "activation", ()):
        return found[0], found[1], reader.nodes
    for x, sigmoid in itertools.permutations(reader.read(node, "mul", ()), 2):
        if flow.operation(sigmoid) == Operation("activation", (x, "sigmoid")):
            return x, "silu", [node, sigmoid]
    return None


def _called(flow: Dataflow, node: Node, found: Operation) -> Iterator[Norm]:
    """A call of one of torch's norms, or of `fused_norm`, which may have some steps already."""
    settings = dict(found.options)
    fields = {name: settings.pop(name) for name in (*TENSORS, "activation") if name in settings}
    if node.target is fused_norm:
        dims: Any = node.args[1]
        settings.pop("order", None)
        yield Norm(found.kind, dims, settings, (node,), **fields)
        return
    called = Norm(found.kind, (1,), settings, (node,), **fields)
    x, weight, bias = called.input, called.weight, called.bias
    if not is_tensor(x) or not all(t is None or is_tensor(t) for t in (weight, bias)):
        return
    if found.kind in ROW_NORMS:
        shape, rank = example(settings.pop("normalized_shape")), example(x).dim()
        if not isinstance(shape, tuple | list):
            return
        called = called._replace(dims=tuple(range(rank - len(shape), rank)))
        if settings["eps"] is None:
            settings["eps"] = torch.finfo(computed_dtype(example(x).dtype)).eps

    reader = Reader(flow)
    x, bias = reader.source(x), bias and reader.source(bias)
    norm = called.extended(*reader.nodes, input=x, bias=bias)
    yield from [norm] if weight is None else _weighted(flow, norm, weight)
    yield called


def _weighted(flow: Dataflow, norm: Norm, weight: Node) -> Iterator[Norm]:
    reader = Reader(flow)
    base, offset = reader.plus_number(weight)
    if norm.kind in ROW_NORMS and constant(offset):
        base, settings = reader.source(base), {**norm.settings, "weight_offset": constant(offset)}
        yield norm.extended(*reader.nodes, weight=base, settings=settings)
    reader = Reader(flow)
    weight = reader.source(weight)
    yield norm.extended(*reader.nodes, weight=weight)


def _times(flow: Dataflow, norm: Norm, factor: Argument) -> Iterator[Norm]:
    if not _takes_more_steps(norm) or not norm.is_operand(factor):
        return
    reader = Reader(flow)
    source = reader.source(factor)
    if (gated := _activation(flow, source)) and same_shape(factor, norm.input):
        gating = Reader(flow)
        gate, nodes = gating.source(gated[0]), (*reader.nodes, *gated[2])
        yield norm.extended(*nodes, *gating.nodes, gate=gate, activation=gated[1])
    if norm.scale is None and norm.shift is None:
        if norm.weight is None and norm.bias is None and norm.is_parameter(factor):
            yield from _weighted(flow, norm, factor)
        else:
            yield norm.extended(*reader.nodes, scale=source)


def _plus(flow: Dataflow, norm: Norm, term: Argument) -> Iterator[Norm]:
    if _takes_more_steps(norm) and norm.shift is None and norm.is_operand(term):
        reader = Reader(flow)
        source = reader.source(term)
        takes_bias = norm.kind != "rms_norm" and norm.bias is None and norm.scale is None
        name = "bias" if takes_bias and norm.is_parameter(term) else "shift"
        yield norm.extended(*reader.nodes, **{name: source})


def _with_residual(flow: Dataflow, norm: Norm) -> Iterator[Norm]:
    """The call gives the sum the residual's dtype, so the wider term becomes the residual."""
    total, found = norm.input, flow.operation(norm.input)
    if found.kind != "add" or norm.residual is not None:
        return
    if all(norm.is_operand(term) and same_shape(term, total) for term in found.args):
        x, residual = sorted(found.args, key=lambda term: example(term).dtype.itemsize)
        if example(residual).dtype == example(total).dtype:
            yield norm.extended(total, input=x, residual=residual, sum=total)
