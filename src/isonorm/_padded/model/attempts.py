"""Try a method on the batch. If it needs one number, undo the try and split it.

Saving the state before every method would cost more than many models do. So that happens in a
model's first call. In later ones only the outermost method's is saved, and a method that turns out
to need a split starts the model again. Once calls leave the model as it was, not even that is
searched: a fingerprint shows afterwards whether the try has changed anything unsaved.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from isonorm._internals.autograd import close_checkpoints
from isonorm._internals.modes import function_mode_active

from ..calls import Function
from ..containers import context_values, fingerprint
from ..context import Mode, Refusal, Run, current, running_in
from ..errors import UNPAD, USE_EXACT, PaddingError, Split, warn
from ..tensor import PaddedTensor
from .boundary import has_padding, require_clear_batch, settle
from .call import Call
from .settings import History, Settings, settings_of
from .snapshot import Snapshot
from .split import sample_by_sample

_MOVE_OUT = "Move what needs one sample's size into a submodule of its own, or use .unpad()."

_STEADY_CALLS = 32  # after which a steady model is searched again, in case its owner has changed it


class _Restart(BaseException):
    """The try of the method that must be split cannot be undone by itself."""


def run_outermost(call: Call, settings: Settings, plain_arguments: Sequence[Tensor] = ()) -> Any:
    if current.trace is not None:
        with running_in(Run(plain_arguments=plain_arguments)):
            return call.run()
    root = call.module
    method = call.name, root.training, *[name for name, x in call.kwargs.items() if x is True]
    known = settings.histories.get(method)
    run = Run(settings.options.strict, saves=0 if known else 1, plain_arguments=plain_arguments)
    run.count = next((x._batch.count for x in _given(call) if type(x) is PaddedTensor), 0)
    if known is not None and known.is_steady and known.calls % _STEADY_CALLS:
        state = Snapshot([*call.arguments(), *context_values()], run, steady=root)
    else:
        state = Snapshot([*call.values(), *context_values()], run)
    try:
        output = _until_it_runs(run, call, state, known)
    finally:
        state.close()
    if state.is_partial and known is not None and not state.modules:
        known.calls += 1
    else:
        settings.histories[method] = History(root, known)
    _remember(run, root)
    return output


def _given(call: Call) -> Iterator[Any]:
    for x in call.arguments():
        yield from x.values() if isinstance(x, Mapping) else [x]


def _until_it_runs(run: Run, call: Call, state: Snapshot, known: History | None) -> Any:
    while True:
        try:
            with running_in(run):
                output = run_inner(run, *call)
            settle(state)
            return output
        except (Split, _Restart) as error:
            close_checkpoints(error)
            is_final = type(error) is Split or run.strict
        obstacle = state.obstacle()
        if obstacle is None:
            state.restore()
            if state.is_partial and known and fingerprint(call.module) != known.fingerprint:
                obstacle = "it may have changed the model's lists, dicts, arrays or hooks"
                known.is_steady = False
        if is_final or obstacle is not None:
            raise _explained(run, call.module, None if is_final else obstacle)
        run.refusal, run.saves = None, 2


def run_inner(
    run: Run, module: nn.Module, name: str, function: Function, args: Any, kwargs: Any
) -> Any:
    if run.refusal is not None:  # which the calling method has caught
        raise Split
    if current.trace is not None:  # a graph cannot split a method
        return function(module, *args, **kwargs)
    if not function_mode_active():  # as when a backward inside the model runs a checkpoint again
        with Mode():
            return run_inner(run, module, name, function, args, kwargs)
    key, state, is_doubtful = (module, name), None, False
    reason, settings = run.splits.get(key), settings_of(module)
    if reason is None and settings is not None and settings.splits and not run.strict:
        reason = settings.splits.get((name, module.training))
        if reason is not None and reason.had_padding and not has_padding([*args, *kwargs.values()]):
            reason = None  # as in a step of decoding, after the prompt
        if reason is not None and reason.is_condition:
            settings.splits.pop((name, module.training), None)
            reason, is_doubtful = None, True
    run.modules.append(module)
    try:
        if reason is None:
            if is_doubtful or run.saves > 1 or (run.saves and key not in run.tried):
                run.tried.add(key)
                state = Snapshot([module, *args, *kwargs.values(), *context_values()], run)
            try:
                if current.compiler is None:
                    output = function(module, *args, **kwargs)
                else:
                    output = current.compiler.run(run, Call(module, name, function, args, kwargs))
                if len(run.modules) == 1:
                    require_clear_batch(output)
                if run.refusal is None:
                    return output
            except Split as error:
                close_checkpoints(error)
            except (TypeError, RuntimeError):  # what C code and vmap make of a refusal
                if run.refusal is None:
                    raise
            finally:
                if state is not None:
                    state.close()
            assert run.refusal is not None
            run.splits[key] = run.refusal._replace(
                had_padding=has_padding([*args, *kwargs.values()])
            )
            reason = _undone(run, key, state)
        return _split(run, Call(module, name, function, args, kwargs), reason)
    finally:
        run.modules.pop()


def _undone(run: Run, key: tuple[nn.Module, str], state: Snapshot | None) -> Refusal:
    run.refusal = None
    if run.strict or state is None or state.obstacle():
        raise _Restart
    state.restore()
    return run.splits[key]


def _split(run: Run, call: Call, reason: Refusal) -> Any:
    key = call.module, call.name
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
