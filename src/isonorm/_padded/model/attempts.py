"""Try a method on the batch. If it needs one number, undo the try and split it.

A snapshot before every method would cost more than many models do, so only a model's first call
takes those. Later calls take one before the outermost method. If an inner method then turns out to
need a split, the model starts again, with all snapshots. Once calls leave the model as it was, even
the outermost snapshot is partial, and a fingerprint shows whether a try has changed anything else.
"""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from isonorm._internals.autograd import close_checkpoints
from isonorm._internals.modes import function_mode_active

from ..containers import fingerprint
from ..context import Mode, Refusal, Run, current, running_in
from ..errors import UNPAD, USE_EXACT, PaddingError, Split, warn
from ..tensor import PaddedTensor
from .call import Call, has_padding
from .outputs import drop_batches_in_model, require_clear_batch
from .settings import History, settings_of
from .snapshot import Snapshot
from .split import sample_by_sample

_MOVE_OUT = "Move what needs one sample's size into a submodule of its own, or use .unpad()."
_STEADY_CALLS = 32  # after which a steady model is searched again, in case its owner has changed it


class _Restart(BaseException):
    """Leaves the model, because only the outermost snapshot can undo an inner method's try."""


def run_outermost(call: Call, plain_arguments: Sequence[Tensor] = ()) -> object:
    """Start a `Run`. If its batches were made from plain tensors, `plain_arguments` has those."""
    if current.trace is not None:
        with running_in(Run(plain_arguments=plain_arguments)):
            return call.run()
    root, settings = call.module, call.settings
    kind = call.signature.name, root.training, *[k for k, x in call.kwargs.items() if x is True]
    history = settings.histories.get(kind)
    run = Run(settings.options.strict, plain_arguments=plain_arguments)
    run.snapshots = "never" if history else "first time"
    run.count = next((x._batch.count for x in _given(call) if type(x) is PaddedTensor), 0)
    is_steady = history is not None and history.is_steady and history.calls % _STEADY_CALLS > 0
    snapshot = Snapshot(call, run, is_partial=is_steady)
    try:
        output = _with_restarts(run, call, snapshot, history)
    finally:
        snapshot.close()
    if history is not None and is_steady and not snapshot.modules:
        history.calls += 1
    else:
        settings.histories[kind] = History(root, history)
    _remember(run, root)
    return output


def _given(call: Call) -> Iterator[object]:
    for x in call.arguments():
        yield from x.values() if isinstance(x, Mapping) else [x]


def _with_restarts(run: Run, call: Call, snapshot: Snapshot, history: History | None) -> object:
    while True:
        try:
            with running_in(run):
                output = run_inner(run, call)
            drop_batches_in_model(snapshot)
            return output
        except (Split, _Restart) as error:
            close_checkpoints(error)
            is_final = type(error) is Split or run.strict
        obstacle = snapshot.obstacle()
        if obstacle is None:
            snapshot.restore()
            if snapshot.is_partial and history and fingerprint(call.module) != history.fingerprint:
                obstacle = "it may have changed the model's lists, dicts, arrays or hooks"
                history.is_steady = False
        if is_final or obstacle is not None:
            raise _explained(run, call.module, None if is_final else obstacle)
        run.refusal, run.snapshots = None, "always"


def run_inner(run: Run, call: Call) -> object:
    """Run a method on the batch, or sample by sample if it needs that, now or as found before."""
    if run.refusal is not None:  # the calling method has caught the exception
        raise Split
    if current.trace is not None:  # a graph cannot split a method
        return call.run()
    if not function_mode_active():  # as when a backward inside the model runs a checkpoint again
        with Mode():
            return run_inner(run, call)

    module, settings, signature, function, args, kwargs = call
    key, snapshot, is_retry = (module, signature.name), None, False
    reason = run.splits.get(key)
    if reason is None and settings.splits and not run.strict:
        reason = settings.splits.get((signature.name, module.training))
        if reason is not None and reason.had_padding and not has_padding(call.arguments()):
            reason = None  # as in a step of decoding, after the prompt
        if reason is not None and reason.is_condition:  # on which this batch's samples may agree
            settings.splits.pop((signature.name, module.training), None)
            reason, is_retry = None, True
    run.modules.append(module)
    try:
        if reason is not None:
            return _split(run, call, reason)
        is_first_try = run.snapshots == "first time" and key not in run.tried
        if is_retry or is_first_try or run.snapshots == "always":
            run.tried.add(key)
            snapshot = Snapshot(call, run)
        try:
            if current.compiler is None:
                output = function(module, *args, **kwargs)
            else:
                output = current.compiler.run(run, call)
            if len(run.modules) == 1:
                require_clear_batch(output)
            if run.refusal is None:
                return output
        except Split as error:
            close_checkpoints(error)
        except (TypeError, RuntimeError):  # C code and vmap turn a `Split` into these
            if run.refusal is None:
                raise
        finally:
            if snapshot is not None:
                snapshot.close()

        assert run.refusal is not None
        reason = run.splits[key] = run.refusal._replace(had_padding=has_padding(call.arguments()))
        run.refusal = None
        if run.strict or snapshot is None or snapshot.obstacle():
            raise _Restart
        snapshot.restore()
        return _split(run, call, reason)
    finally:
        run.modules.pop()


def _split(run: Run, call: Call, reason: Refusal) -> object:
    """Run a method sample by sample. If that is refused too, the calling method is split."""
    key = call.module, call.signature.name
    try:
        output = sample_by_sample(run, call)
    except Split:
        assert run.refusal is not None
        run.splits.pop(key, None)
        run.failure = run.failure or (key, reason, run.refusal)
        why = f"{reason.reason}, in a {type(call.module).__name__} that cannot be split by itself"
        run.refusal = Refusal(why, reason.fix)
        raise
    run.failure = None
    if current.notes is not None:
        current.notes.append((call.module, reason.reason, True))
    return output


def _where(root: nn.Module, module: nn.Module, method: str) -> str:
    name = next((name for name, own in root.named_modules() if own is module), None)
    where = f"module {name!r}" if name else "the model itself" if name == "" else "a module"
    return f"{where} ({type(module).__name__}.{method})"


def _explained(run: Run, root: nn.Module, obstacle: str | None) -> PaddingError:
    if run.failure is not None and obstacle is None:
        key, reason, why = run.failure
        fix = _MOVE_OUT if why.fix in (UNPAD, USE_EXACT) else why.fix
        return PaddingError(
            f"{_where(root, *key)} must run sample by sample, because {reason.reason}. "
            f"But it cannot, because {why.reason}. {fix}"
        )
    key, reason = next(reversed(run.splits.items()))
    needs = f"{_where(root, *key)} must run sample by sample, because {reason.reason}."
    if obstacle is None:
        return PaddingError(f"{needs} Rewrite that code with tensors, or leave out strict=True.")
    run.splits[key] = reason._replace(is_condition=False)
    _remember(run, root)
    return PaddingError(
        f"{needs} But its first try cannot be undone, since {obstacle}. What that try has changed "
        "stays changed. Call the model again: it now splits that method at once."
    )


def _remember(run: Run, root: nn.Module) -> None:
    """Keep the call's new splits, and warn once for each kind of module."""
    kinds: dict[tuple[type, str], list[tuple[nn.Module, str]]] = {}
    for (module, name), reason in run.splits.items():
        if (settings := settings_of(module)) is not None:
            settings.splits[name, module.training] = reason
            if name in settings.warned:
                continue
            settings.warned.add(name)
        kinds.setdefault((type(module), name), []).append((module, name))
    for first, *others in kinds.values():
        more = f", as do {len(others)} more of its kind" if others else ""
        warn(
            f"{_where(root, *first)} runs sample by sample{more}, because "
            f"{run.splits[first].reason}. That is exact, but slower."
        )
