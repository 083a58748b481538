"""The state before a call, kept cheaply: a tensor is copied only when it is about to be written."""

import functools
import itertools
import operator
import random
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from isonorm._internals.autograd import forget_saved, open_checkpoint, saved_count
from isonorm._internals.modes import overrides_ignored
from isonorm._internals.modules import buffers_of
from isonorm._internals.tensors import is_alias, storage_id

from ..containers import Contents, contents, context_values, holds, put, reachable, values_of
from ..context import Run
from ..tensor import PaddedTensor
from ..views import after_write, stored
from .call import Call

_SMALL = 2**14  # values in a tensor, up to which a copy costs less than a search of the model
_Copies: TypeAlias = list[tuple[object, Contents]]  # containers, each with its old contents


class _Saved(NamedTuple):
    tensor: Tensor
    data: Tensor  # `.data` may be assigned
    values: Tensor
    grad_fn: object


class Snapshot:
    """What a call can reach. Until it is closed, `run` tells it of each write before it happens.

    With `is_shared`, it covers random state and what hooks collect. A split method leaves those
    out, so that each sample goes on from the one before.

    With `is_partial`, the model is not searched. Only the tensors that are written are saved, and
    the modules that get an attribute set.
    """

    def __init__(
        self, call: Call, run: Run, is_shared: bool = True, is_partial: bool = False
    ) -> None:
        roots = [*call.arguments(), *context_values()]
        with overrides_ignored():
            found = reachable(roots if is_partial else [call.module, *roots], is_shared)
            self.containers: _Copies = [(x, contents(x)) for x in found.containers]
            self._random = _RandomState(found.batches) if is_shared else None
        self.modules, self.tensors, self.is_partial = set(found.modules), found.tensors, is_partial
        self.saved: dict[int, _Saved] = {}
        # The first write moves the tensors from the list to the dict.
        self._unlisted = list(found.tensors)
        self._by_storage: dict[int, list[Tensor]] = {}
        self._unsearched = call.module if is_partial else None
        self._run, self._irreversible = run, len(run.irreversible)
        self._checkpoint = checkpoint = open_checkpoint()
        self._saved_count = saved_count(checkpoint) if checkpoint else 0
        run.before_write.append(self._save)
        run.before_setattr.append(self._save_attributes)

    def close(self) -> None:
        self._run.before_write.remove(self._save)
        self._run.before_setattr.remove(self._save_attributes)

    def _save_attributes(self, module: nn.Module) -> None:
        if self.is_partial and module not in self.modules:
            self.modules.add(module)
            vars(self).pop("_flattened", None)
            self.containers += [(own, own.copy()) for own in (vars(module), buffers_of(module))]

    def _save(self, written: Tensor, is_plain: bool) -> None:
        with overrides_ignored():
            if is_plain and self._unsearched is not None:
                if written.numel() <= _SMALL and not written.requires_grad:
                    saved = _Saved(written, written.data, written.clone(), None)
                    self.saved.setdefault(id(written), saved)
                    return
                self._unlisted = reachable([self._unsearched]).tensors + self._unlisted
                self._unsearched = None
            while self._unlisted:
                x = self._unlisted.pop()
                data = stored(x) if type(x) is PaddedTensor else x
                self._by_storage.setdefault(storage_id(data), []).append(data)
            for x in self._by_storage.get(storage_id(written), ()):
                if id(x) not in self.saved and not nn.parameter.is_lazy(x):
                    self.saved[id(x)] = _Saved(x, x.data, x.detach().clone(), x.grad_fn)

    def changed(self) -> _Copies:
        dicts, lengths, values, others = self._flattened
        now = itertools.chain.from_iterable(map(dict.values, dicts))
        # Most of a model is dicts that have not changed, which one pass in C shows.
        is_same = list(map(len, dicts)) == lengths and all(map(operator.is_, now, values))
        suspects = others if is_same else self.containers
        with overrides_ignored():
            return [(x, old) for x, old in suspects if not holds(x, old)]

    @functools.cached_property
    def _flattened(self) -> tuple[list[dict[object, object]], list[int], list[object], _Copies]:
        """The dicts, their old lengths, all of their old values, and the other containers."""
        dicts = [(c, old) for c, old in self.containers if type(c) is dict]
        others = [(c, old) for c, old in self.containers if type(c) is not dict]
        values = [x for _, old in dicts for x in values_of(old)]
        return [c for c, _ in dicts], [len(old) for _, old in dicts], values, others

    def obstacle(self) -> str | None:
        """Why `restore` could not undo everything, or None."""
        if len(self._run.irreversible) > self._irreversible:
            return f"{self._run.irreversible[-1]} has run"
        with overrides_ignored():
            if any(x.grad_fn is not grad_fn for x, _, _, grad_fn in self.saved.values()):
                return "it has written in place to an input that needs a gradient"
        return None

    def restore(self, changed: _Copies | None = None) -> None:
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
    if x.shape != values.shape or x.dtype != values.dtype:  # as when an observer resizes a buffer
        x.data = values
    elif x.is_inference():
        with torch.inference_mode():
            after_write(x.copy_(values))
    elif 0 not in x.stride() or x.numel() < 2:  # an expanded view changes with what it views
        x.detach().copy_(values)


class _RandomState:
    """Python's generator, NumPy's, and torch's for the CPU and for the device of the batch."""

    def __init__(self, batches: list[PaddedTensor]) -> None:
        self.python, self.numpy = random.getstate(), np.random.get_state()
        self.cpu, self.backend = torch.get_rng_state(), None
        if batches and batches[0].device.type not in ("cpu", "meta"):
            self.device = batches[0].device
            self.backend = torch.get_device_module(self.device)
            self.own = self.backend.get_rng_state(self.device)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.backend:
            self.backend.set_rng_state(self.own, self.device)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
