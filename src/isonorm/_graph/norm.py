"""A norm that was found in a graph, with the steps around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from torch import SymBool
from torch.fx.node import Argument, Node

from .operations import example, is_tensor

Activation: TypeAlias = str | tuple[str, float]  # a name, or a name and its slope
TENSORS = ("input", "weight", "bias", "residual", "scale", "shift", "gate")


class Norm(NamedTuple):
    """The arguments of one fused call, and the nodes that the call can replace."""

    kind: str  # the name of a function in `functional`
    dims: tuple[int, ...]  # those that the weight lies along
    settings: dict[str, Argument]  # the arguments that have no field below
    nodes: tuple[Node, ...]
    input: Node
    weight: Node | None = None
    bias: Node | None = None
    residual: Node | None = None
    scale: Node | None = None
    shift: Node | None = None
    gate: Node | None = None
    activation: Activation | None = None
    sum: Node | None = None  # input + residual

    def extended(self, *nodes: Node, **changes: Any) -> "Norm":
        """A copy that also replaces `nodes`, and has these fields changed."""
        return self._replace(nodes=(*self.nodes, *nodes), **changes)

    def tensors(self) -> dict[str, Node]:
        return {name: node for name in TENSORS if (node := getattr(self, name)) is not None}

    def is_parameter(self, node: Node) -> bool:
        """Whether it broadcasts against the input as a weight or a bias does."""
        return lies_along(node, self.input, self.dims)

    def is_operand(self, node: Argument) -> TypeGuard[Node]:
        """Whether it is a tensor on the input's device, which broadcasts to the input's shape."""
        if not is_tensor(node) or example(node).device != example(self.input).device:
            return False
        sizes, wanted = example(node).shape, example(self.input).shape
        pairs = zip(reversed(sizes), reversed(wanted), strict=False)
        broadcasts = (_is_known(a == b) or _is_known(a == 1) for a, b in pairs)
        return len(sizes) <= len(wanted) and all(broadcasts)


def equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether sizes or strides are equal in every call of the graph. It adds no guard."""
    if len(first) != len(second):
        return False
    return all(_is_known(a == b) for a, b in zip(first, second, strict=True))


def _is_known(condition: bool | SymBool) -> bool:
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def same_shape(first: Node, second: Node) -> bool:
    return equal(example(first).shape, example(second).shape)


def lies_along(node: Node, x: Node, dims: tuple[int, ...]) -> bool:
    """Whether, broadcast against `x`, it has the sizes of `x` in `dims` and 1 elsewhere."""
    sizes, shape = example(node).shape, example(x).shape
    wanted = [size if dim in dims else 1 for dim, size in enumerate(shape)]
    return equal([*[1] * (len(shape) - len(sizes)), *sizes], wanted)
