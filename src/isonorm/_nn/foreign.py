"""Another library's norm after `convert`: the same object, of a subclass with a fused forward."""

import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from isonorm._core.collectives import Group, copy_sharing_group
from isonorm._graph.recognition import program_for
from isonorm._internals.modes import graph_being_recorded
from isonorm.distributed import sync_batch_norm

from .base import Layer

_MEMBERS = "forward", "_foreign_class", "_is_synced", "_abc_impl"


class Converted:
    """The first base of such a subclass. It keeps nothing on the layer but a `process_group`."""

    _foreign_class: ClassVar[type[nn.Module]]
    _is_synced: ClassVar[bool]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Pickle cannot find the subclass by its name."""
        return _blank, (self._foreign_class, self._is_synced), self.__getstate__()

    __prepare_scriptable__ = Layer.__prepare_scriptable__


def converted_class(cls: type[nn.Module], is_synced: bool) -> type[nn.Module]:
    """It is named like `cls`, as libraries choose by name what to initialize, decay or shard."""
    for subclass in type.__subclasses__(cls):
        if subclass.__bases__ == (Converted, cls) and vars(subclass)["_is_synced"] == is_synced:
            return subclass
    members = dict(__module__=__name__, _foreign_class=cls, _is_synced=is_synced)
    members["forward"] = _forward(cls, is_synced)
    if is_synced:
        members["__deepcopy__"] = copy_sharing_group
    return types.new_class(cls.__name__, (Converted, cls), {}, lambda body: body.update(members))


def _blank(cls: type[nn.Module], is_synced: bool) -> nn.Module:
    """Pickles name this function, so it must stay here."""
    return object.__new__(converted_class(cls, is_synced))


def _forward(cls: type[nn.Module], is_synced: bool) -> Callable[..., object]:
    def forward(self: Any, *args: object, **kwargs: object) -> object:
        syncs = is_synced and self.training
        # A compiler or an exporter sees the layer as it was written.
        if not (torch.compiler.is_compiling() or graph_being_recorded() or _is_patched(type(self))):
            program, tensors = program_for(self, cls, args, kwargs)
            if program is not None:
                return program.run(_synced(self.process_group) if syncs else None, *tensors)
        if not syncs:
            return cls.forward(self, *args, **kwargs)
        with _SyncedBatchNorms(self.process_group):
            return cls.forward(self, *args, **kwargs)

    return functools.wraps(cls.forward)(forward)


def _is_patched(subclass: type) -> bool:
    """Whether the user set an attribute on the subclass. The trace has only seen its base."""
    return any(name not in _MEMBERS and name[:2] != "__" for name in vars(subclass))


def _synced(group: Group) -> Callable[..., object]:
    return functools.partial(sync_batch_norm, process_group=group)


class _SyncedBatchNorms(TorchFunctionMode):
    """Keeps a layer synced in a call for which it has no fused program."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return (_synced(self.group) if func is F.batch_norm else func)(*args, **(kwargs or {}))
