"""The state before a call, kept cheaply: a tensor is copied only when it is about to be written."""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from isonorm._core import torch_internals

from ..containers import contents, holds, put, reachable
from .aliases import storage_of


def _version(x: Tensor) -> int:
    return -1 if nn.parameter.is_lazy(x) or x.is_inference() else torch_internals.version(x)


class _Saved(NamedTuple):
    tensor: Tensor
    data: Tensor  # `.data` may be assigned
    values: Tensor
    grad_fn: Any


class Snapshot:
    def __init__(self, roots: Iterable[Any], ambient: bool = False) -> None:
        with torch_internals.overrides_ignored():
            found, self.tensors = reachable(roots, ambient)
            self.containers = {id(c): (c, contents(c)) for c in found}
            self._versions = list(map(_version, self.tensors))
        self._by_storage: dict[Any, list[Tensor]] | None = None
        self.saved: dict[int, _Saved] = {}

    def tensors_in(self, storage: Any) -> list[Tensor]:
        if self._by_storage is None:
            self._by_storage = {}
            for x in self.tensors:
                self._by_storage.setdefault(storage_of(x), []).append(x)
        return self._by_storage.get(storage, [])

    def save(self, storage: Any) -> None:
        """Call it before any write to this storage."""
        with torch_internals.overrides_ignored():
            for x in self.tensors_in(storage):
                if id(x) not in self.saved:
                    self.saved[id(x)] = _Saved(x, x.data, x.detach().clone(), x.grad_fn)

    def changed(self) -> list[Any]:
        with torch_internals.overrides_ignored():
            return [c for c, old in self.containers.values() if not holds(c, old)]

    def still_has(self, containers: Iterable[Any]) -> bool:
        """Whether all of them were there, and are unchanged."""
        with torch_internals.overrides_ignored():
            return all(
                id(c) in self.containers and holds(*self.containers[id(c)]) for c in containers
            )

    def obstacle(self) -> str | None:
        """Why `restore` would leave a trace, if it would."""
        with torch_internals.overrides_ignored():
            for x, version in zip(self.tensors, self._versions, strict=True):
                if id(x) in self.saved:
                    if x.grad_fn is not self.saved[id(x)].grad_fn:
                        return "a write in place has entered an input's or a buffer's gradient"
                elif version not in (-1, _version(x)):
                    return "an input or a buffer was written by a call that hides its writes"
        return None

    def restore(self) -> None:
        for container in self.changed():
            put(*self.containers[id(container)])
        with torch_internals.overrides_ignored():
            for x, data, values, _ in self.saved.values():
                if storage_of(x) is not storage_of(data):
                    x.data = data
                overwrite(x, values)
            self.saved = {}
            self._versions = list(map(_version, self.tensors))


def overwrite(x: Tensor, values: Tensor) -> None:
    if x.shape != values.shape or x.dtype != values.dtype:  # as observers resize theirs
        x.data = values
    elif x.is_inference():
        with torch.inference_mode():
            x.copy_(values)
    elif 0 not in x.stride() or x.numel() < 2:  # an expanded view changes with what it views
        x.detach().copy_(values)


class RandomState:
    """torch's generators for the CPU and for `device`, and if `whole`, Python's and NumPy's."""

    def __init__(self, device: torch.device, whole: bool = False) -> None:
        self.device = device
        self.backend = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        with torch_internals.overrides_ignored():
            self.cpu = torch.get_rng_state()
            self.own = self.backend and self.backend.get_rng_state(device)
        self.others: Any = (random.getstate(), np.random.get_state()) if whole else None

    def others_unchanged(self) -> bool:
        python, numpy = self.others
        now: Any = np.random.get_state()
        return python == random.getstate() and all(map(np.array_equal, numpy, now))

    def restore(self) -> None:
        with torch_internals.overrides_ignored():
            torch.set_rng_state(self.cpu)
            if self.backend:
                self.backend.set_rng_state(self.own, self.device)
        if self.others:
            random.setstate(self.others[0])
            np.random.set_state(self.others[1])
