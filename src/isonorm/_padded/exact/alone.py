"""Run a module on one sample after the other, each from the state before the call."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from isonorm._core import torch_internals

from ..containers import contents, context_values, put, reachable
from ..context import switched
from ..registry import Function
from ..tensor import PaddedTensor
from .aliases import storage_of
from .calls import Call
from .per_sample import TRACKED
from .run import Run
from .sizes import refuse
from .snapshot import Snapshot, overwrite
from .splitting import Split
from .trees import ATOMS, leaves, mapped, replace


class Alone:
    """Watches the calls of one sample's run, on plain tensors."""

    def __init__(self, run: Run, state: Snapshot, data: list[Tensor]) -> None:
        self.run, self.state = run, state
        self.failure: Exception | None = None
        # The sample's own tensors and all that is computed from them, but not from sizes alone.
        self.data = weakref.WeakValueDictionary({id(x): x for x in data})

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call(function, args, kwargs)
        if self.run.samples > 1:
            self._require_alone(call)
        for target in call.written:
            self.state.save(storage_of(target))
            self.run.note_write(target)
        result = function(*args, **kwargs)
        if any(id(x) in self.data for x in call.sources):
            made = [*leaves([result]), *call.written, *[x._base for x in call.written]]
            self.data.update({id(x): x for x in made if isinstance(x, Tensor)})
        return result

    def _require_alone(self, call: Call) -> None:
        effects = call.effects
        if effects.sees_whole_batch(call.args, call.kwargs):
            kind = "train-mode batch norm" if effects.is_batch_norm else effects.name
            refuse(f"it calls {kind}, which must see the whole batch")
        if effects.is_collective:
            refuse(f"it calls {effects.name}, which the other ranks call only once")
        for x in call.values:
            is_own = type(x) is PaddedTensor and x._padding.samples == 1
            if (type(x) in TRACKED and not is_own) or self._is_uncut(x):
                refuse("it uses the whole batch, which reaches it other than as an argument")

    def _is_uncut(self, x: Any) -> bool:
        return self.run.plain.is_noted(x) and x.dim() > 0


def sample_by_sample(
    run: Run, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    arguments = (*args, *kwargs.values())
    state = Snapshot([module, *arguments, *context_values()])
    held = [
        saved.values() if type(saved) is dict else saved for _, saved in state.containers.values()
    ]
    with torch_internals.overrides_ignored():
        values = [*arguments, *leaves(arguments), *leaves([list(items) for items in held])]
        run.aliases.require_fresh(values)
    with torch_internals.modes_ignored():
        split = Split(run, values)
    data = [key for key, x in split.tensors.items() if not x._from_sizes]

    outputs, changes, writes, watchers = [], [], [], []
    for n in range(run.samples):
        own = split.own(n)
        watchers.append(Alone(run, state, [split.parts[key][n] for key in data]))
        try:
            for container, _ in state.containers.values():
                replace(container, own)
            own_args, own_values = mapped(own, (args, tuple(kwargs.values())), mutable=False)
            with switched(run=None, alone=watchers[-1]):
                outputs.append(forward(*own_args, **dict(zip(kwargs, own_values, strict=True))))
            if watchers[-1].failure is not None:
                raise watchers[-1].failure
            if obstacle := state.obstacle():
                refuse(obstacle)
            changes.append({id(container): contents(container) for container in state.changed()})
            with torch_internals.overrides_ignored():
                writes.append(
                    {key: (x, x.detach().clone()) for key, (x, *_) in state.saved.items()}
                )
        finally:
            state.restore()

    with torch_internals.overrides_ignored():
        _require_same(writes)
    with switched(run=run), torch_internals.modes_ignored():
        output = split.join(outputs, as_batch=True)
        ends = {}
        for key in {key for change in changes for key in change}:
            container, saved = state.containers[key]
            each = [change.get(key, saved) for change in changes]
            ends[key] = container, _joined_state(split, each, saved, watchers)
        for x in reachable([output, *[end for _, end in ends.values()]])[1]:
            _mark_origin(split, x, watchers)
        split.write_back()
    for container, end in ends.values():
        put(container, end)
    with torch_internals.overrides_ignored():
        for x, written in writes[0].values():
            overwrite(x, written)
    return output


def _require_same(writes: list[dict[int, tuple[Tensor, Tensor]]]) -> None:
    for written in writes[1:]:
        if written.keys() != writes[0].keys() or not all(
            _equal(values, writes[0][key][1]) for key, (_, values) in written.items()
        ):
            refuse("it leaves a different value for each sample in a buffer or a plain argument")


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _joined_state(split: Split, each: list[Any], saved: Any, watchers: list[Alone]) -> Any:
    """A container's contents after the call. A cache that only some samples filled stays empty."""
    if type(saved) is dict:
        known = {id(x) for x in leaves([saved])}
        new = [[x for x in leaves([end]) if id(x) not in known] for end in each]
        found = zip(new, watchers, strict=True)
        is_cache = any(new) and not any(id(x) in w.data for xs, w in found for x in xs)
        if is_cache and len({(*end, *map(type, end.values())) for end in each}) > 1:
            same = [
                k
                for k, v in each[0].items()
                if type(v) in ATOMS
                and all(type(e.get(k)) is type(v) and e.get(k) == v for e in each)
            ]
            return saved | {key: each[0][key] for key in same}
    return split.join_contents(each, as_batch=True)


def _mark_origin(split: Split, x: Any, watchers: list[Alone]) -> None:
    parts = split.parts_behind(x)
    if parts is not None:
        found = zip(parts, watchers, strict=True)
        x._from_sizes = not any(id(part) in watcher.data for part, watcher in found)
