"""Find the mutable state that hangs on a model or an argument, and read and write it."""

import contextvars
import functools
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from operator import is_, is_not
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from isonorm._internals.modules import buffers_of, children_of, forward_hooks_of, parameters_of

from .size import Size
from .tensor import PaddedTensor

# A copy of what a container holds. For an array or a generator, a list with its state.
Contents: TypeAlias = dict[Any, Any] | list[Any]
_CONSTANTS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device})
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DEPTH = 3  # of objects within objects: enough for a cache of caches of layers
_MANY = 1000  # a longer container is listed, but not searched
_is_not_none = functools.partial(is_not, None)


class Reachable(NamedTuple):
    containers: list[object]  # an object's attributes are a container too
    tensors: list[Tensor]
    sizes: list[Size]
    modules: list[nn.Module]

    @property
    def batches(self) -> list[PaddedTensor]:
        return [x for x in self.tensors if type(x) is PaddedTensor]


def reachable(roots: Iterable[object], with_hooks: bool = False) -> Reachable:
    """All that the roots hold. `with_hooks` adds hooks, what they refer to, and generators."""
    found = containers, tensors, sizes, modules = Reachable([], [], [], [])
    seen: set[int] = set()
    pending: list[tuple[Any, int]] = [(root, 0) for root in roots][::-1]
    while pending:
        value, depth = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind: Any = type(value)  # `isinstance` would believe the `__class__` of a proxy
        inside: Iterable[object] = ()
        if issubclass(kind, nn.Module):
            own, buffers = value.__dict__, buffers_of(value)
            modules.append(value)
            containers += own, buffers
            stored: Any = (*parameters_of(value).values(), *buffers.values())
            tensors += filter(_is_not_none, stored)
            added = map(own.get, own.keys() - _MODULE_ATTRIBUTES)
            inside, depth = [*added, *children_of(value).values()], 0
            if with_hooks:
                hooks = forward_hooks_of(value)
                containers += hooks
                for hook in (*hooks[0].values(), *hooks[1].values()):
                    inside += [hook, *_held_by(hook)]
        elif issubclass(kind, Tensor):
            tensors.append(value)
        elif kind is Size:
            sizes.append(value)
        elif issubclass(kind, (dict, list, deque, set, tuple)):
            if not issubclass(kind, tuple):
                containers.append(value)
            if len(value) <= _MANY:
                inside = value.values() if issubclass(kind, dict) else value
                inside = [*inside, getattr(value, "__dict__", None)] if kind is not dict else inside
        elif issubclass(kind, _GENERATORS):
            containers += [value] if with_hooks and kind is not random.SystemRandom else []
        elif kind is np.ndarray:
            if value.flags.writeable and not value.dtype.hasobject:
                containers.append(value)
        elif depth < _DEPTH and is_record(kind):
            inside, depth = [getattr(value, "__dict__", None)], depth + 1
            if _slots_of(kind):
                containers.append(value)
                inside += values_of(contents(value))
        pending += [(item, depth) for item in inside if type(item) not in _CONSTANTS]
    return found


def fingerprint(root: nn.Module) -> int:
    """A hash that changes if the model's containers do, and keeps nothing in them alive."""

    def marks(container: object) -> tuple[object, ...]:
        values = values_of(contents(container))
        return tuple([x if type(x) in _CONSTANTS else id(x) for x in values])

    found = reachable([root], with_hooks=True).containers
    return hash(tuple([marks(x) for x in found if not isinstance(x, _GENERATORS)]))


def context_values() -> list[object]:
    """The values of the context variables, in which libraries collect what their hooks see."""
    return list(contextvars.copy_context().values())


def _held_by(function: object) -> list[object]:
    """The objects that a hook can reach, and in which it may collect what it sees."""
    if isinstance(function, MethodType):
        return [function.__self__]
    if isinstance(function, functools.partial):
        return [*_held_by(function.func), *function.args, *function.keywords.values()]
    if not isinstance(function, FunctionType):
        return []
    held = [function.__globals__.get(name) for name in function.__code__.co_names]
    held = [value for value in held if isinstance(value, dict | list | deque | set)]
    for cell in function.__closure__ or ():
        if cell != type(cell)():  # an empty one can't be read
            held.append(cell.cell_contents)
    return [*held, *(function.__defaults__ or ())]


@functools.lru_cache(maxsize=1024)
def is_record(kind: type) -> bool:
    """Whether a class's attributes hold state. Those of Python's own, as of a logger, do not."""
    package = str(kind.__module__).partition(".")[0]
    is_foreign = package not in sys.stdlib_module_names and package != "isonorm"
    return kind is SimpleNamespace or (is_foreign and not issubclass(kind, type))


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [x for base in classes for x in vars(base).values() if type(x) is MemberDescriptorType]


def contents(container: object) -> Contents:
    if type(container) is dict:
        return container.copy()
    if isinstance(container, dict):
        return dict(dict.items(container) if not isinstance(container, OrderedDict) else container)
    if isinstance(container, list | deque | set):
        return list(container)
    if isinstance(container, np.ndarray):
        return [container.tobytes()]
    if isinstance(container, torch.Generator):
        return [container.get_state().numpy().tobytes()]
    if isinstance(container, random.Random):
        return [container.getstate()]
    if isinstance(container, np.random.Generator):
        return [container.bit_generator.state]
    if isinstance(container, np.random.RandomState):
        return [container.get_state(legacy=False)]
    kind: type = type(container)
    return {s: s.__get__(container) for s in _slots_of(kind) if hasattr(container, s.__name__)}


def values_of(held: Contents) -> Collection[object]:
    return held.values() if type(held) is dict else held


def with_items(old: tuple[object, ...], items: list[object]) -> tuple[object, ...]:
    """A tuple of the same class with these items, which is `old` itself if it has them."""
    if all(map(is_, items, old)):
        return old
    return getattr(type(old), "_make", type(old))(items)


def put(container: object, new: Any) -> None:
    """Give it these contents, by the base class's methods: a subclass may forbid writes."""
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        for key in [key for key in container if key not in new]:
            base.__delitem__(container, key)
        for key, value in new.items():
            base.__setitem__(container, key, value)
    elif isinstance(container, list | deque | set):
        base = next(kind for kind in (list, deque, set) if isinstance(container, kind))
        base.clear(container)
        getattr(base, "update" if base is set else "extend")(container, new)
    elif isinstance(container, np.ndarray):
        container[...] = np.frombuffer(new[0], container.dtype).reshape(container.shape)
    elif isinstance(container, torch.Generator):
        container.set_state(torch.frombuffer(bytearray(new[0]), dtype=torch.uint8))
    elif isinstance(container, random.Random):
        container.setstate(new[0])
    elif isinstance(container, np.random.Generator):
        container.bit_generator.state = new[0]
    elif isinstance(container, np.random.RandomState):
        container.set_state(new[0])
    else:
        for slot in {*contents(container)} - new.keys():
            slot.__delete__(container)
        for slot, value in new.items():
            slot.__set__(container, value)


def holds(container: Any, old: Contents) -> bool:
    """Whether it still has these contents."""
    if type(container) is not dict:
        if isinstance(container, (np.ndarray, *_GENERATORS)):
            return repr(contents(container)) == repr(old)
        container = contents(container)
    if len(container) != len(old):
        return False
    if type(old) is dict:
        return all(map(is_, container.values(), old.values())) and container.keys() == old.keys()
    return all(map(is_, container, old))
