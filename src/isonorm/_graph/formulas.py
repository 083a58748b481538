"""Recognize a norm that is written out as arithmetic."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .dataflow import Dataflow
from .norm import Norm, equal, lies_along
from .operations import constant, example, is_number, is_tensor


class Moment(NamedTuple):
    """The mean over `dims` of the square of `x`, or if it is `centred`, the variance."""

    x: Node
    dims: tuple[int, ...]
    centred: bool


class Reader:
    """Reads expressions backwards from their result, and notes the nodes that it has passed."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.nodes: list[Node] = []

    def read(self, node: Any, kind: str, through: tuple[str, ...] = ("cast",)) -> Any:
        """The arguments of `node` if it is of this kind, perhaps under casts. Otherwise None."""
        passed = []
        while (found := self.flow.operation(node)) is not None:
            passed.append(node)
            if found.kind == kind:
                self.nodes += passed
                return found.args
            if found.kind not in through:
                break
            node = found.args[0]
        return None

    def source(self, node: Node) -> Node:
        """The tensor under casts that lose nothing."""
        while (found := self.flow.operation(node)) is not None and found.kind == "cast":
            wide, narrow = example(node).dtype, example(found.args[0]).dtype
            if torch.promote_types(wide, narrow) != wide:
                break
            self.nodes.append(node)
            node = found.args[0]
        return node

    def plus_number(self, node: Any, through: tuple[str, ...] = ("cast",)) -> tuple[Any, Any]:
        """`node` as a tensor and a number that is added to it, which may be 0."""
        start = len(self.nodes)
        terms = self.read(node, "add", through)
        for tensor, number in (terms, terms[::-1]) if terms else ():
            if is_tensor(tensor) and is_number(number):
                return tensor, number
        del self.nodes[start:]
        return node, 0.0

    def factors(self, node: Any, power: int = 1, depth: int = 4) -> list[tuple[Any, int]]:
        """The factors of a product, each with its power, 1 or -1."""
        found = self.flow.operation(node)
        is_shared = depth < 4 and found is not None and len(node.users) > 1
        if found is None or found.kind not in ("mul", "div") or is_shared or depth == 0:
            return [(node, power)]
        self.nodes.append(node)
        first, second = found.args
        sign = 1 if found.kind == "mul" else -1
        return self.factors(first, power, depth - 1) + self.factors(second, sign * power, depth - 1)

    def under_root(self, node: Any, power: float, through: tuple[str, ...] = ("cast",)) -> Any:
        """`v`, if `node` to this power is 1 / sqrt(v)."""
        while power != -0.5:
            if (found := self.read(node, "pow", through)) and found[1] in (0.5, -0.5, -1):
                node, power = found[0], power * found[1]
            elif (
                not found and (found := self.read(node, "div", through)) and constant(found[0]) == 1
            ):
                node, power = found[1], -power
            else:
                return None
        return node

    def mean(self, node: Any) -> tuple[Node, tuple[int, ...]] | None:
        """The tensor that `node` is the mean of, and the dimensions."""
        if found := self.read(node, "mean") or self._of_var_mean(node, 1):
            return _with_dims(*found)
        quotient = self.read(node, "div")
        total = quotient and is_number(quotient[1]) and self.read(quotient[0], "sum")
        if not total or not (found := _with_dims(*total)):
            return None
        count = math.prod(example(found[0]).shape[dim] for dim in found[1])
        return found if equal([example(quotient[1])], [count]) else None

    def deviation(self, node: Any) -> Moment | None:
        """If `node` is x − mean(x), the variance of that `x`."""
        start = len(self.nodes)
        terms = self.read(node, "sub")
        mean = terms and is_tensor(terms[0]) and self.mean(terms[1])
        if mean and (x := self.source(terms[0])) is self.source(mean[0]):
            return Moment(x, mean[1], True)
        del self.nodes[start:]
        return None

    def moment(self, node: Any) -> Moment | None:
        if found := self.read(node, "var") or self._of_var_mean(node, 0):
            found = _with_dims(*found)
            return found and Moment(self.source(found[0]), found[1], True)
        if (mean := self.mean(node)) is None:
            return None
        if (found := self.read(mean[0], "pow")) and found[1] == 2:
            return self.moment_of(found[0], mean[1])
        if not found and (found := self.read(mean[0], "mul")) and all(map(is_tensor, found)):
            first, second = (self.moment_of(factor, mean[1]) for factor in found)
            return first if first == second else None
        return None

    def moment_of(self, node: Node, dims: tuple[int, ...]) -> Moment:
        """What the mean of the square of `node` is."""
        start = len(self.nodes)
        if (variance := self.deviation(node)) and variance.dims == dims:
            return variance
        del self.nodes[start:]
        return Moment(self.source(node), dims, False)

    def _of_var_mean(self, node: Any, index: int) -> Any:
        start = len(self.nodes)
        part = self.read(node, "element")
        if part and part[1] == index and (found := self.read(part[0], "var_mean")):
            return found
        del self.nodes[start:]
        return None


def _with_dims(x: Any, dim: Any) -> tuple[Node, tuple[int, ...]] | None:
    """Only neighbouring dimensions make a row."""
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
            for recognize in _row_norm, _frozen_norm:
                if norm := recognize(Reader(flow), numerator, denominator, power):
                    yield (
                        norm.taking(*product.nodes),
                        [f for f, _ in others[:at] + others[at + 1 :]],
                    )


def _row_norm(reader: Reader, numerator: Node, denominator: Node, power: int) -> Norm | None:
    """x / sqrt(mean(x²) + eps), or the same of x − mean(x)."""
    if (radicand := reader.under_root(denominator, power)) is None:
        return None
    statistic, eps = reader.plus_number(radicand)
    moment = reader.moment(statistic)
    if moment is None or reader.moment_of(numerator, moment.dims) != moment:
        return None
    kind = "layer_norm" if moment.centred else "rms_norm"
    return Norm(kind, moment.dims, {"eps": eps}, tuple(reader.nodes), moment.x)


# Per-channel vectors are reshaped to broadcast, before their arithmetic or after it.
_VIEWS = ("cast", "reshape")


def _frozen_norm(reader: Reader, numerator: Node, denominator: Node, power: int) -> Norm | None:
    """(x − mean) / sqrt(var + eps), with given statistics."""
    radicand = reader.under_root(denominator, power, _VIEWS)
    terms = radicand and reader.read(numerator, "sub")
    if not terms or not all(map(is_tensor, terms)):
        return None
    x, mean = terms
    if not (lies_along(mean, x, (1,)) and lies_along(denominator, x, (1,))):
        return None
    return _with_statistics(reader, x, mean, radicand)


def folded_norms(flow: Dataflow, product: Any, offset: Any) -> Iterator[Norm]:
    """x · scale + (bias − mean · scale), where scale = weight / sqrt(var + eps)."""
    for x_at in 0, 1:
        for mean_at in 0, 1:
            reader = Reader(flow)
            outer, terms = reader.read(product, "mul"), reader.read(offset, "sub", _VIEWS)
            inner = terms and reader.read(terms[1], "mul", _VIEWS)
            if not (outer and inner and all(map(is_tensor, (*outer, *inner, *terms)))):
                return
            x, scale, mean, bias = outer[x_at], outer[1 - x_at], inner[mean_at], terms[0]
            if not (lies_along(scale, x, (1,)) and lies_along(offset, x, (1,))):
                continue
            scale = _under_views(reader, scale)
            if scale is _under_views(reader, inner[1 - mean_at]):
                yield from _with_scale(reader, x, mean, scale, bias)


def _with_scale(reader: Reader, x: Node, mean: Node, scale: Node, bias: Node) -> Iterator[Norm]:
    factors = reader.factors(scale)
    for (weight, sign), (denominator, power) in (factors, factors[::-1]) * (len(factors) == 2):
        attempt = Reader(reader.flow)
        radicand = sign == 1 and attempt.under_root(denominator, power, _VIEWS)
        norm = radicand and _with_statistics(attempt, x, mean, radicand)
        if norm and _is_vector(weight, x) and _is_vector(bias, x):
            weight, offset = _under_views(attempt, weight), _under_views(attempt, bias)
            yield norm.taking(*reader.nodes, *attempt.nodes, weight=weight, bias=offset)


def _with_statistics(reader: Reader, x: Node, mean: Node, radicand: Node) -> Norm | None:
    var, eps = reader.plus_number(radicand, _VIEWS)
    if not all(_is_vector(v, x) and not example(v).requires_grad for v in (mean, var)):
        return None
    mean, var, x = _under_views(reader, mean), _under_views(reader, var), reader.source(x)
    settings = dict(running_mean=mean, running_var=var, training=False, eps=eps)
    return Norm("batch_norm", (1,), settings, tuple(reader.nodes), x)


def _is_vector(node: Any, x: Node) -> bool:
    """Whether it has a value for each channel of `x`."""
    if not is_tensor(node) or example(x).dim() < 2 or example(node).device != example(x).device:
        return False
    return equal([example(node).numel()], example(x).shape[1:2])


def _under_views(reader: Reader, node: Node) -> Node:
    while found := reader.read(node := reader.source(node), "reshape", ()):
        node = found[0]
    return node
