"""Recognize a norm that is written out as arithmetic."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx.node import Argument, Node

from .dataflow import Dataflow
from .norm import Norm, equal, lies_along
from .operations import VIEWS, constant, example, is_number, is_tensor

_CASTS: tuple[str, ...] = ("cast",)


class SecondMoment(NamedTuple):
    """The mean over `dims` of the square of `x`, or if it is `centred`, the variance."""

    x: Node
    dims: tuple[int, ...]
    centred: bool


class Reader:
    """Reads expressions backwards from their result, and notes the nodes that it has passed."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.nodes: list[Node] = []

    def read(self, node: Argument, kind: str, through: tuple[str, ...] = _CASTS) -> tuple[Any, ...]:
        """The arguments of `node` if it is of this kind, or else (). Skips kinds in `through`."""
        passed = []
        while isinstance(node, Node):
            passed.append(node)
            found = self.flow.operation(node)
            if found.kind == kind:
                self.nodes += passed
                return found.args
            if found.kind not in through:
                break
            node = found.args[0]
        return ()

    def source(self, node: Node) -> Node:
        """The tensor that `node` is a lossless cast of, or else `node`."""
        while (found := self.flow.operation(node)).kind == "cast":
            wide, narrow = example(node).dtype, example(found.args[0]).dtype
            if torch.promote_types(wide, narrow) != wide:
                break
            self.nodes.append(node)
            node = found.args[0]
        return node

    def plus_number(self, node: Node, through: tuple[str, ...] = _CASTS) -> tuple[Node, Argument]:
        """`node` as a tensor and a number that is added to it, which may be 0."""
        start = len(self.nodes)
        for tensor, number in itertools.permutations(self.read(node, "add", through), 2):
            if is_tensor(tensor) and is_number(number):
                return tensor, number
        del self.nodes[start:]
        return node, 0.0

    def factors(self, node: Any, power: int = 1, depth: int = 4) -> list[tuple[Any, int]]:
        """The nodes and numbers in a product, each with its power, 1 or -1."""
        found = self.flow.operation(node)
        if found.kind not in ("mul", "div") or depth == 0 or (depth < 4 and len(node.users) > 1):
            return [(node, power)]
        self.nodes.append(node)
        first, second = found.args
        sign = 1 if found.kind == "mul" else -1
        return self.factors(first, power, depth - 1) + self.factors(second, sign * power, depth - 1)

    def radicand(self, node: Node, power: float, through: tuple[str, ...] = _CASTS) -> Node | None:
        """`v`, if `node` to this power is 1 / sqrt(v)."""
        while power != -0.5:
            if found := self.read(node, "pow", through):
                if found[1] not in (0.5, -0.5, -1):
                    return None
                node, power = found[0], power * found[1]
            elif (found := self.read(node, "div", through)) and constant(found[0]) == 1:
                node, power = found[1], -power
            else:
                return None
        return node

    def mean(self, node: Argument) -> tuple[Node, tuple[int, ...]] | None:
        """The tensor that `node` is the mean of, and the dimensions."""
        if found := self.read(node, "mean") or self._of_var_mean(node, 1):
            return _with_dims(*found)
        quotient = self.read(node, "div")
        total = self.read(quotient[0], "sum") if quotient and is_number(quotient[1]) else ()
        if not total or not (summed := _with_dims(*total)):
            return None
        x, dims = summed
        count = math.prod(example(x).shape[dim] for dim in dims)
        return summed if equal([example(quotient[1])], [count]) else None

    def deviation(self, node: Argument) -> SecondMoment | None:
        """If `node` is x − mean(x), the variance of that `x`."""
        start = len(self.nodes)
        terms = self.read(node, "sub")
        mean = self.mean(terms[1]) if terms and is_tensor(terms[0]) else None
        if mean and (x := self.source(terms[0])) is self.source(mean[0]):
            return SecondMoment(x, mean[1], True)
        del self.nodes[start:]
        return None

    def moment(self, node: Node) -> SecondMoment | None:
        """`node` as a variance, or as the mean of a square."""
        if found := self.read(node, "var") or self._of_var_mean(node, 0):
            reduced = _with_dims(*found)
            return SecondMoment(self.source(reduced[0]), reduced[1], True) if reduced else None
        if (mean := self.mean(node)) is None:
            return None
        if (found := self.read(mean[0], "pow")) and found[1] == 2:
            return self.moment_of(found[0], mean[1])
        if not found and (found := self.read(mean[0], "mul")) and all(map(is_tensor, found)):
            first, second = (self.moment_of(factor, mean[1]) for factor in found)
            return first if first == second else None
        return None

    def moment_of(self, node: Node, dims: tuple[int, ...]) -> SecondMoment:
        """The mean of the square of `node`, which is a variance if `node` is x − mean(x)."""
        start = len(self.nodes)
        if (variance := self.deviation(node)) and variance.dims == dims:
            return variance
        del self.nodes[start:]
        return SecondMoment(self.source(node), dims, False)

    def _of_var_mean(self, node: Argument, index: int) -> tuple[Any, ...]:
        """The arguments of `torch.var_mean`, if `node` is this one of its two results."""
        start = len(self.nodes)
        part = self.read(node, "element")
        if part and part[1] == index and (found := self.read(part[0], "var_mean")):
            return found
        del self.nodes[start:]
        return ()


def _with_dims(x: Argument, dim: Any) -> tuple[Node, tuple[int, ...]] | None:
    """A reduction's input and its sorted dimensions. None unless those are adjacent."""
    dims = list(dim) if isinstance(dim, tuple | list) else [dim]
    if not (is_tensor(x) and example(x).dim() and dims and all(type(d) is int for d in dims)):
        return None
    dims = sorted(d % example(x).dim() for d in dims)
    return (x, tuple(dims)) if dims == list(range(dims[0], dims[-1] + 1)) else None


def normalizing_products(flow: Dataflow, node: Node) -> Iterator[tuple[Norm, list[Node]]]:
    """The ways to read `node` as a norm times further factors, in whatever order."""
    product = Reader(flow)
    factors = [(f, power) for f, power in product.factors(node) if constant(f) != 1]
    if not all(is_tensor(factor) for factor, _ in factors):
        return
    for root, (denominator, power) in enumerate(factors):
        others = factors[:root] + factors[root + 1 :]
        if any(other_power != 1 for _, other_power in others):
            continue
        for at, (numerator, _) in enumerate(others):
            rest = [factor for factor, _ in others[:at] + others[at + 1 :]]
            for recognize in _row_norm, _frozen_norm:
                if norm := recognize(Reader(flow), numerator, denominator, power):
                    yield norm.extended(*product.nodes), rest


def _row_norm(reader: Reader, numerator: Node, denominator: Node, power: int) -> Norm | None:
    """x / sqrt(mean(x²) + eps), or the same of x − mean(x)."""
    if (radicand := reader.radicand(denominator, power)) is None:
        return None
    statistic, eps = reader.plus_number(radicand)
    moment = reader.moment(statistic)
    if moment is None or reader.moment_of(numerator, moment.dims) != moment:
        return None
    kind = "layer_norm" if moment.centred else "rms_norm"
    return Norm(kind, moment.dims, {"eps": eps}, tuple(reader.nodes), moment.x)


# Per-channel vectors are reshaped to broadcast, before their arithmetic or after it. So from here
# on, reading passes through `VIEWS`.
def _frozen_norm(reader: Reader, numerator: Node, denominator: Node, power: int) -> Norm | None:
    """(x − mean) / sqrt(var + eps), with given statistics."""
    radicand = reader.radicand(denominator, power, VIEWS)
    terms = reader.read(numerator, "sub")
    if radicand is None or not terms or not all(map(is_tensor, terms)):
        return None
    x, mean = terms
    if not (lies_along(mean, x, (1,)) and lies_along(denominator, x, (1,))):
        return None
    return _with_statistics(reader, x, mean, radicand)


def folded_norms(flow: Dataflow, product: Node, offset: Node) -> Iterator[Norm]:
    """x · scale + (bias − mean · scale), where scale = weight / sqrt(var + eps)."""
    for x_at, mean_at in itertools.product((0, 1), repeat=2):
        reader = Reader(flow)
        outer, terms = reader.read(product, "mul"), reader.read(offset, "sub", VIEWS)
        inner = terms and reader.read(terms[1], "mul", VIEWS)
        if not (outer and inner and all(map(is_tensor, (*outer, *inner, *terms)))):
            return
        x, scale, mean, bias = outer[x_at], outer[1 - x_at], inner[mean_at], terms[0]
        if not (lies_along(scale, x, (1,)) and lies_along(offset, x, (1,))):
            continue
        scale = _source_of_views(reader, scale)
        if scale is _source_of_views(reader, inner[1 - mean_at]):
            yield from _with_scale(reader, x, mean, scale, bias)


def _with_scale(reader: Reader, x: Node, mean: Node, scale: Node, bias: Node) -> Iterator[Norm]:
    factors = reader.factors(scale)
    if len(factors) != 2:
        return
    for (weight, sign), (denominator, power) in factors, factors[::-1]:
        attempt = Reader(reader.flow)
        radicand = attempt.radicand(denominator, power, VIEWS) if sign == 1 else None
        norm = radicand and _with_statistics(attempt, x, mean, radicand)
        if norm and _is_vector(weight, x) and _is_vector(bias, x):
            weight, offset = _source_of_views(attempt, weight), _source_of_views(attempt, bias)
            yield norm.extended(*reader.nodes, *attempt.nodes, weight=weight, bias=offset)


def _with_statistics(reader: Reader, x: Node, mean: Node, radicand: Node) -> Norm | None:
    var, eps = reader.plus_number(radicand, VIEWS)
    if not all(_is_vector(v, x) and not example(v).requires_grad for v in (mean, var)):
        return None
    mean, var, x = _source_of_views(reader, mean), _source_of_views(reader, var), reader.source(x)
    settings = dict[str, Argument](running_mean=mean, running_var=var, training=False, eps=eps)
    return Norm("batch_norm", (1,), settings, tuple(reader.nodes), x)


def _is_vector(node: Argument, x: Node) -> bool:
    """Whether it has a value for each channel of `x`."""
    if not is_tensor(node) or example(x).dim() < 2 or example(node).device != example(x).device:
        return False
    return equal([example(node).numel()], example(x).shape[1:2])


def _source_of_views(reader: Reader, node: Node) -> Node:
    while found := reader.read(node := reader.source(node), "reshape", ()):
        node = found[0]
    return node
