"""Copies that stand for views.

A sample's part of a batch is a copy, so a view of it is no view of the batch. That only shows
when one of the two is written and the other is read afterwards, which is then refused.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from isonorm._core import torch_internals

from .per_sample import memory_of
from .sizes import refuse


def storage_of(tensor: Tensor) -> Any:
    """An object that all views of this memory share. What has no plain memory is its own."""
    with torch_internals.overrides_ignored():
        try:
            return tensor.untyped_storage()
        except (NotImplementedError, RuntimeError):  # sparse, or wrapped by a transform
            return _Opaque()


class _Opaque:
    pass


class _Copy:
    def __init__(self, family: list["_Copy"]) -> None:
        self.family, self.is_stale = family, False
        family.append(self)


class Aliases:
    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Any, _Copy] = weakref.WeakKeyDictionary()
        self.has_stale = False

    def link(self, sources: Iterable[Tensor], copies: Iterable[Tensor]) -> None:
        """Note that in each sample's own run, `copies` and `sources` are the same memory."""
        storages = [storage_of(x) for x in sources]
        source = next((self._copies[s] for s in storages if s in self._copies), None) or _Copy([])
        for storage in storages:
            self._copies.setdefault(storage, source)
        copy = _Copy(source.family)
        for x in copies:
            self._copies.setdefault(storage_of(x), copy)

    def hand_over(self, old: Tensor, new: Tensor) -> None:
        """`new` takes the place of `old`."""
        if self._copies and (copy := self._copies.get(storage_of(old))):
            self._copies[storage_of(new)] = copy

    def note_write(self, storage: Any) -> None:
        written = self._copies.get(storage)
        for copy in written.family if written else ():
            if copy is not written:
                copy.is_stale = self.has_stale = True

    def require_fresh(self, values: Iterable[Any]) -> None:
        tensors = [x for x in values if isinstance(x, Tensor)] if self.has_stale else []
        for x in [part for tensor in tensors for part in memory_of(tensor)]:
            copy = self._copies.get(storage_of(x))
            if copy and copy.is_stale:
                refuse("it reads a tensor after a write to a view of it, which is a copy here")
