"""A summary of all that a layer's forward can depend on, and a layer built from only that.

That layer is the *stand-in*. It is traced in place of the user's layer, which is never called, and
one trace serves all layers with an equal summary.
"""

import enum
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

from isonorm._internals.modules import buffers_of, children_of, has_call_hooks, parameters_of
from isonorm._internals.tensors import is_dtensor, suits_kernels

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size, type)
CONSTANT_TYPES = frozenset[type]([*_SCALARS, types.FunctionType, types.BuiltinFunctionType])
MAX_ITEMS = 32  # of the lists and dictionaries that are summarized in every call


class Refusal(BaseException):
    """Why a layer is left alone. It is no `Exception`, so that the layer cannot catch it."""


def cannot_watch(kind: type) -> Refusal:
    return Refusal(f"it uses a {kind.__name__}, which could change unnoticed")


class _TensorSummary(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_plain: bool  # it is of no subclass, or a DTensor
    is_parameter: bool
    dictionary_of: Callable[[nn.Module], dict[str, Tensor]]  # where the layer keeps it
    attributes: object


# A summary is made in every call, so it holds only bare tuples, which are the quickest to build.
Summary: TypeAlias = tuple[
    type[nn.Module],
    tuple[tuple[str, object], ...],  # the attributes, from `to_key`
    tuple[tuple[str, tuple[Any, ...]], ...],  # the tensors, with the fields of `_TensorSummary`
    tuple[tuple[str, "Summary", bool], ...],  # the children, and whether each has hooks
]


def summary(layer: nn.Module, cls: type[nn.Module], tensors: list[Tensor]) -> Summary:
    """Summarize the layer as an instance of `cls`. Its tensors are appended to `tensors`."""
    attributes, own, children = [], [], []
    named: list[Any] = [(*item, parameters_of) for item in parameters_of(layer).items()]
    named += [(*item, buffers_of) for item in buffers_of(layer).items()]
    for name, value in vars(layer).items():
        if name in _BOOKKEEPING:
            continue
        if type(value) in CONSTANT_TYPES:
            attributes.append((name, value))
        elif isinstance(value, Tensor):
            named.append((name, value, vars))
        else:
            attributes.append((name, to_key(value)))
    for name, t, dictionary_of in named:
        if t is None:
            attributes.append((name, None))
        else:
            is_plain = suits_kernels(t) or is_dtensor(t)  # our norms take both
            kind = is_plain, isinstance(t, nn.Parameter), dictionary_of, to_key(vars(t))
            own.append((name, (t.shape, t.dtype, t.device, t.requires_grad, *kind)))
            tensors.append(t)
    for name, child in children_of(layer).items():
        if child is None:
            attributes.append((name, None))
        else:
            children.append((name, summary(child, type(child), tensors), has_call_hooks(child)))
    return cls, tuple(attributes), tuple(own), tuple(children)


def to_key(value: Any, depth: int = 3) -> object:
    """A hashable copy of a constant or a small container. Any other object leaves only its type."""
    kind = type(value)
    if kind in CONSTANT_TYPES or isinstance(value, enum.Enum):
        return value
    if kind in (tuple, list, dict) and len(value) <= MAX_ITEMS and depth:
        if kind is not dict:
            return kind, tuple([to_key(item, depth - 1) for item in value])
        if all(type(key) is str for key in value):
            return kind, tuple([(key, to_key(item, depth - 1)) for key, item in value.items()])
    return kind, None


def from_key(value: object) -> Any:
    if type(value) is not tuple:
        return value
    kind, items = value
    if items is None:
        return _Unknown(kind)
    return (
        {key: from_key(item) for key, item in items} if kind is dict else kind(map(from_key, items))
    )


def stand_in(layer_summary: Summary, generator: torch.Generator, drawn: list[Tensor]) -> nn.Module:
    """A layer with this summary, no hooks, and random tensors, which are appended to `drawn`."""
    cls, attributes, tensors, children = layer_summary
    layer = object.__new__(cls)
    vars(layer).update(vars(nn.Module()), **{name: from_key(value) for name, value in attributes})
    for name, fields in tensors:
        wanted = _TensorSummary(*fields)
        if not wanted.is_plain:
            raise Refusal("one of its tensors is of a subclass")
        tensor = torch.rand(wanted.shape, generator=generator) + 0.5
        tensor = tensor.to(wanted.device, wanted.dtype).requires_grad_(wanted.requires_grad)
        if wanted.is_parameter:
            tensor = nn.Parameter(tensor, wanted.requires_grad)
        vars(tensor).update(from_key(wanted.attributes))
        wanted.dictionary_of(layer)[name] = tensor
        drawn.append(tensor)
    for name, child, is_hooked in children:
        if is_hooked or "forward" in dict(child[1]):
            raise Refusal(f"its {name} has hooks, which a fused call would skip")
        children_of(layer)[name] = stand_in(child, generator, drawn)
    return layer


def on_cpu(layer_summary: Summary, training: bool) -> Summary:
    """The summary that the layer would have in this mode, on the CPU and in float32."""
    cls, attributes, tensors, children = layer_summary

    def moved(tensor: _TensorSummary) -> _TensorSummary:
        dtype = torch.float32 if tensor.dtype.is_floating_point else tensor.dtype
        return tensor._replace(dtype=dtype, device=torch.device("cpu"), is_plain=True)

    return (
        cls,
        tuple((name, training if name == "training" else value) for name, value in attributes),
        tuple((name, moved(_TensorSummary(*fields))) for name, fields in tensors),
        tuple((name, on_cpu(child, training), is_hooked) for name, child, is_hooked in children),
    )


def tensor_shapes(layer_summary: Summary) -> list[torch.Size]:
    return [_TensorSummary(*fields).shape for _, fields in layer_summary[2]]


def feature_shapes(layer_summary: Summary) -> Iterator[tuple[int, ...]]:
    """The sizes that the layer may expect of its input: its tensors', and its integers."""
    for value in *tensor_shapes(layer_summary), *dict(layer_summary[1]).values():
        sizes = value[1] or () if type(value) is tuple else value  # as `to_key` made it
        sizes = sizes if isinstance(sizes, tuple) else (sizes,)
        if all(type(size) is int for size in sizes):
            yield from filter(None, [tuple(size for size in sizes if size > 1)])


class _Unknown:
    """Stands for an object that could change without changing the summary."""

    def __init__(self, kind: type) -> None:
        object.__setattr__(self, "_kind", kind)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise cannot_watch(object.__getattribute__(self, "_kind"))

    __getattr__ = __setattr__ = __call__ = __bool__ = __getitem__ = __setitem__ = _refuse
    __eq__ = __ne__ = __iter__ = __len__ = __float__ = __index__ = __str__ = _refuse

    def __hash__(self) -> int:
        self._refuse()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # what `isinstance` asks last
        return object.__getattribute__(self, "_kind")
