"""A summary of all that a layer's forward can depend on, and a layer built from only that.

Layers with equal summaries compute alike, so they are traced once, and never themselves.
"""

import enum
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from isonorm._internals.modules import buffers_of, children_of, has_call_hooks, parameters_of
from isonorm._internals.tensors import is_dtensor, suits_kernels

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size, type)
ATOMS = frozenset[type]([*_PLAIN, types.FunctionType, types.BuiltinFunctionType])
LONGEST = 32  # of the lists and dictionaries that are summarized in every call


class Refusal(BaseException):
    """Why a layer is left alone. It is no `Exception`, so that the layer cannot catch it."""


def unnoticed(kind: type) -> Refusal:
    return Refusal(f"it uses a {kind.__name__}, which could change unnoticed")


# The summaries are plain tuples, since one is made in every call.
class TensorFacts(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_plain: bool
    is_parameter: bool
    home: Callable[[nn.Module], dict[str, Any]]  # gives the layer's dictionary that holds it
    attributes: Any


class LayerFacts(NamedTuple):
    cls: type[nn.Module]
    attributes: tuple[tuple[str, Any], ...]
    tensors: tuple[tuple[str, Any], ...]
    children: tuple[tuple[str, Any, bool], ...]  # the last says whether it has hooks


def summary(layer: nn.Module, tensors: list[Tensor]) -> tuple[Any, ...]:
    """The fields of `LayerFacts`. The layer's tensors are appended to `tensors`."""
    attributes, own, children = [], [], []
    named: list[Any] = [(*item, parameters_of) for item in parameters_of(layer).items()]
    named += [(*item, buffers_of) for item in buffers_of(layer).items()]
    for name, value in vars(layer).items():
        if name in _BOOKKEEPING:
            continue
        if type(value) in ATOMS:
            attributes.append((name, value))
        elif isinstance(value, Tensor):
            named.append((name, value, vars))
        else:
            attributes.append((name, frozen(value)))
    for name, t, home in named:
        if t is None:
            attributes.append((name, None))
        else:
            is_plain = suits_kernels(t) or is_dtensor(t)  # our norms take both
            kind = is_plain, isinstance(t, nn.Parameter), home, frozen(vars(t))
            own.append((name, (t.shape, t.dtype, t.device, t.requires_grad, *kind)))
            tensors.append(t)
    for name, child in children_of(layer).items():
        if child is None:
            attributes.append((name, None))
        else:
            children.append((name, summary(child, tensors), has_call_hooks(child)))
    return type(layer), tuple(attributes), tuple(own), tuple(children)


def frozen(value: Any, depth: int = 3) -> Any:
    """A hashable form of a plain value. Of any other object, only the type is kept."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, enum.Enum):
        return value
    if kind in (tuple, list, dict) and len(value) <= LONGEST and depth:
        if kind is not dict:
            return kind, tuple([frozen(item, depth - 1) for item in value])
        if all(type(key) is str for key in value):
            return kind, tuple([(key, frozen(item, depth - 1)) for key, item in value.items()])
    return kind, None


def thawed(value: Any) -> Any:
    if type(value) is not tuple:
        return value
    kind, items = value
    if items is None:
        return _Unknown(kind)
    return {key: thawed(item) for key, item in items} if kind is dict else kind(map(thawed, items))


def stand_in(facts: tuple[Any, ...], draw: Callable[[TensorFacts], Tensor]) -> nn.Module:
    """A layer with this summary, no hooks, and tensors from `draw`."""
    cls, attributes, tensors, children = facts
    layer = object.__new__(cls)
    vars(layer).update(vars(nn.Module()), **{name: thawed(value) for name, value in attributes})
    for name, tensor in tensors:
        own = TensorFacts(*tensor)
        own.home(layer)[name] = drawn = draw(own)
        vars(drawn).update(thawed(own.attributes))
    for name, child, is_hooked in children:
        if is_hooked or any(attribute == "forward" for attribute, _ in child[1]):
            raise Refusal(f"its {name} has hooks, which a fused call would skip")
        children_of(layer)[name] = stand_in(child, draw)
    return layer


def feature_shapes(facts: tuple[Any, ...]) -> Iterator[tuple[int, ...]]:
    """The sizes that the layer may expect of its input: its tensors', and its whole numbers."""
    layer = LayerFacts(*facts)
    for value in [tensor[0] for _, tensor in layer.tensors] + [v for _, v in layer.attributes]:
        sizes = value[1] or () if type(value) is tuple else value  # as `frozen` made it
        sizes = sizes if isinstance(sizes, tuple) else (sizes,)
        if all(type(size) is int for size in sizes):
            yield from filter(None, [tuple(size for size in sizes if size > 1)])


class _Unknown:
    """Stands for an object that could change without changing the summary."""

    def __init__(self, kind: type) -> None:
        object.__setattr__(self, "_kind", kind)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unnoticed(object.__getattribute__(self, "_kind"))

    __getattr__ = __setattr__ = __call__ = __bool__ = __getitem__ = __setitem__ = _refuse
    __eq__ = __ne__ = __iter__ = __len__ = __float__ = __index__ = __str__ = _refuse

    def __hash__(self) -> int:
        self._refuse()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # what `isinstance` asks last
        return object.__getattribute__(self, "_kind")
