"""The state before a call, kept cheaply: a tensor is copied only when it is about to be written."""

import functools
import itertools
import operator
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from isonorm._internals.autograd import forget_saved, open_checkpoint, saved_count
from isonorm._internals.modes import overrides_ignored
from isonorm._internals.modules import buffers_of
from isonorm._internals.tensors import is_alias, storage_id

from ..containers import contents, holds, put, reachable
from ..context import Run
from ..tensor import PaddedTensor
from ..views import after_write, stored

_SMALL = 2**14  # a tensor of this many values is copied sooner than a model is searched for it


class _Saved(NamedTuple):
    tensor: Tensor
    data: Tensor  # `.data` may be assigned
    values: Tensor
    grad_fn: object


class Snapshot:
    """Until it is closed, it hears of every write in `run`.

    With `is_shared`, it covers what a split method's samples go on from, one after the other:
    random state, and what hooks collect. Of a `steady` model, whose calls have not been changing
    it, it saves only the tensors that are written and the modules that get an attribute set.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        run: Run,
        is_shared: bool = True,
        steady: nn.Module | None = None,
    ) -> None:
        with overrides_ignored():
            found = reachable(roots, is_shared)
            self.containers = [(container, contents(container)) for container in found.containers]
            self._random = _RandomState(found.tensors) if is_shared else None
        self.modules, self.tensors, self._steady = set(found.modules), found.tensors, steady
        self.saved: dict[int, _Saved] = {}
        self._by_storage: dict[int, list[Tensor]] = {}  # is filled at the first write
        self._unlisted, self._unsearched = list(found.tensors), steady
        self._run, self._irreversible = run, len(run.irreversible)
        self._checkpoint = checkpoint = open_checkpoint()
        self._saved_count = saved_count(checkpoint) if checkpoint else 0
        run.before_write.append(self._save)
        run.before_setattr.append(self._save_attributes)

    @property
    def is_partial(self) -> bool:
        return self._steady is not None

    def close(self) -> None:
        self._run.before_write.remove(self._save)
        self._run.before_setattr.remove(self._save_attributes)

    def _save_attributes(self, module: nn.Module) -> None:
        if self._steady is not None and module not in self.modules:
            self.modules.add(module)
            vars(self).pop("_flattened", None)
            self.containers += [(own, own.copy()) for own in (vars(module), buffers_of(module))]

    def _save(self, written: Tensor, is_plain: bool) -> None:
        with overrides_ignored():
            if is_plain and self._unsearched is not None:
                if written.numel() <= _SMALL and not written.requires_grad:
                    self.saved.setdefault(
                        id(written), _Saved(written, written.data, written.clone(), None)
                    )
                    return
                self._unlisted, self._unsearched = (
                    reachable([self._unsearched]).tensors + self._unlisted,
                    None,
                )
            while self._unlisted:
                x = self._unlisted.pop()
                data = stored(x) if type(x) is PaddedTensor else x
                self._by_storage.setdefault(storage_id(data), []).append(data)
            for x in self._by_storage.get(storage_id(written), ()):
                if id(x) not in self.saved and not nn.parameter.is_lazy(x):
                    self.saved[id(x)] = _Saved(x, x.data, x.detach().clone(), x.grad_fn)

    def changed(self) -> list[tuple[Any, Any]]:
        dicts, lengths, values, others = self._flattened
        now = itertools.chain.from_iterable(map(dict.values, dicts))
        # Most of a model is dicts that have not changed, which one pass in C shows.
        is_same = list(map(len, dicts)) == lengths and all(map(operator.is_, now, values))
        with overrides_ignored():
            return [
                (c, old) for c, old in (others if is_same else self.containers) if not holds(c, old)
            ]

    @functools.cached_property
    def _flattened(self) -> tuple[list[Any], list[int], list[Any], list[Any]]:
        dicts = [(c, old) for c, old in self.containers if type(c) is dict]
        others = [(c, old) for c, old in self.containers if type(c) is not dict]
        values = [x for _, old in dicts for x in old.values()]
        return [c for c, _ in dicts], [len(old) for _, old in dicts], values, others

    def obstacle(self) -> str | None:
        """Why `restore` would leave a trace, if it would."""
        if len(self._run.irreversible) > self._irreversible:
            return f"{self._run.irreversible[-1]} has run"
        with overrides_ignored():
            if any(x.grad_fn is not grad_fn for x, _, _, grad_fn in self.saved.values()):
                return "it has written in place to an input that needs a gradient"
        return None

    def restore(self, changed: list[tuple[Any, Any]] | None = None) -> None:
        for container, old in self.changed() if changed is None else changed:
            put(container, old)
        with overrides_ignored():
            for x, data, values, _ in reversed(self.saved.values()):
                if not is_alias(x, data):
                    x.data = data
                overwrite(x, values)
            self.saved = {}
            if self._random is not None:
                self._random.restore()
                if self._checkpoint is not None:
                    forget_saved(self._checkpoint, self._saved_count)


def overwrite(x: Tensor, values: Tensor) -> None:
    if x.shape != values.shape or x.dtype != values.dtype:  # as observers resize theirs
        x.data = values
    elif x.is_inference():
        with torch.inference_mode():
            after_write(x.copy_(values))
    elif 0 not in x.stride() or x.numel() < 2:  # an expanded view changes with what it views
        x.detach().copy_(values)


class _RandomState:
    """Python's generator, NumPy's, and torch's for the CPU and for the device of the batch."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.device = next(
            (x.device for x in tensors if type(x) is PaddedTensor), torch.device("cpu")
        )
        self.backend = (
            None if self.device.type in ("cpu", "meta") else torch.get_device_module(self.device)
        )
        self.cpu, self.own = (
            torch.get_rng_state(),
            self.backend and self.backend.get_rng_state(self.device),
        )
        self.python, self.numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.backend:
            self.backend.set_rng_state(self.own, self.device)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
