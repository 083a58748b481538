"""Record the operations of a layer's forward as a graph, and stop at any that no norm has."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument, map_aggregate
from torch.overrides import TorchFunctionMode

from isonorm._internals.graphs import HARMLESS_CALLS, SETS_GRAD_MODE

from .operations import UNKNOWN, operation_of
from .stand_in import Refusal

# What a forward may ask of a tensor: the answers are the same wherever its trace is used.
_METADATA = (
    *("dtype", "device", "ndim", "dim", "ndimension", "requires_grad", "layout", "is_nested"),
    *("is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_meta", "element_size"),
)
_READS_VALUES = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__")


class Recorder(TorchFunctionMode):
    """While it is active, each operation is added to `graph` before it runs.

    An unknown one never runs, so tracing draws no random numbers and sends nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.kinds: set[str] = set()  # of the operations so far
        self.read_sizes: set[int] = set()
        self.tensors: dict[int, tuple[Tensor, Node]] = {}
        self._grad_enabled = torch.is_grad_enabled()

    def add_inputs(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._note(tensor, self.graph.placeholder(f"tensor_{len(self.graph.nodes)}"))

    def node_of(self, value: Argument) -> Argument:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self.tensors:
            raise Refusal("it uses a tensor that is neither its own nor an argument")
        return self.tensors[id(value)][1]

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        name = func.__name__
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _METADATA or (name in HARMLESS_CALLS and not any(map(torch.is_tensor, args))):
            return func(*args, **kwargs)
        if name in ("shape", "size", "numel", "__len__"):
            return self._size(name, *args, **kwargs)
        if name in _READS_VALUES:
            raise Refusal("what it does depends on the values of a tensor")
        if torch.is_grad_enabled() != self._grad_enabled or name == SETS_GRAD_MODE:
            raise Refusal("it has a backward of its own, or turns gradients off")

        args, kwargs = map_aggregate(
            (args, kwargs), lambda a: torch.Size(a) if isinstance(a, _Sizes) else a
        )
        arguments = map_aggregate((_without_sizes(args), _without_sizes(kwargs)), self.node_of)
        if getattr(Tensor, name, None) is func or func is Tensor.__pow__:
            node = self.graph.call_method(name, *arguments)
        else:
            node = self.graph.call_function(func, *arguments)
        if (found := operation_of(node)) is UNKNOWN:
            raise Refusal(f"it calls {name} in a way that is no part of a norm")
        self.kinds.add("root" if found.kind == "pow" and found.args[1] != 2 else found.kind)

        result = func(*args, **kwargs)
        if isinstance(result, tuple):
            node.meta["example_value"] = tuple(map(_example, result))
            for index, part in enumerate(result):
                self._note(part, self.graph.call_method("__getitem__", (node, index)))
        elif isinstance(result, Tensor):
            self._note(result, node)
        else:
            raise Refusal(f"it calls {name} in a way that is no part of a norm")
        return result

    def _note(self, tensor: Tensor, node: Node) -> None:
        node.meta["example_value"] = _example(tensor)
        known = self.tensors.get(id(tensor))
        # A cast to the same dtype returns its input. Later uses must still refer to the input.
        if known and operation_of(node).kind == "cast" and node.target != "contiguous":
            self.graph.erase_node(node)
        else:
            self.tensors[id(tensor)] = tensor, node

    def _size(self, name: str, tensor: Tensor, dim: int | None = None) -> object:
        sizes = _Sizes(tensor.shape, self.read_sizes)
        if name == "numel":
            return sizes[:].numel()
        return sizes[0] if name == "__len__" else sizes if dim is None else sizes[dim]


def _example(tensor: Tensor) -> Tensor:
    """Another tensor on the same storage, so that the graph keeps no traced tensor alive."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _without_sizes(arguments: Any) -> Any:
    """`torch.fx` would write a `torch.Size` as a name that it does not import."""
    if isinstance(arguments, dict):
        return {name: _without_sizes(value) for name, value in arguments.items()}
    return tuple(map(_without_sizes, arguments)) if isinstance(arguments, tuple) else arguments


class _Sizes:
    """A shape that notes which of its sizes are read, since a trace holds only for those."""

    def __init__(self, shape: torch.Size, read: set[int]) -> None:
        self._shape, self._read = shape, read

    def __len__(self) -> int:
        return len(self._shape)

    def __getitem__(self, index: int | slice) -> Any:
        part = self._shape[index]
        self._read.update(part if isinstance(part, tuple) else [part])
        return part

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __eq__(self, other: object) -> bool:
        return bool(self[:] == (other[:] if isinstance(other, _Sizes) else other))

    def __hash__(self) -> int:
        return hash(self[:])

    def __repr__(self) -> str:
        return repr(self[:])

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # what `isinstance` asks last
        return torch.Size
