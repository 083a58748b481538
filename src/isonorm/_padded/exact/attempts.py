"""Try a module on the batch. If that fails, undo the try and run it sample by sample.

Only the state before the whole model's call is kept, which costs little. So a module that may have
changed something is not undone by itself: the model starts again, and splits it at once.
"""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from isonorm._core import torch_internals

from ..containers import context_values, reachable
from ..context import current, switched
from ..errors import PaddingError
from ..tensor import PaddedTensor
from .aliases import storage_of
from .alone import sample_by_sample
from .boundary import admitted, returned, settle_state
from .calls import passes_through
from .dispatch import Watch
from .packing.tensor import NeedsPadding
from .per_sample import memory_of
from .plain import UNCUT
from .run import Run
from .snapshot import RandomState, Snapshot
from .trees import leaves

if TYPE_CHECKING:
    from .modules import Method

_PASS_PADDED = "Give the model that argument as a PaddedTensor too."
_NOW_KNOWN = "It is now known to need that, and the next call will not try."
_MOVE_OUT = "Move what needs one sample's size into a submodule of its own, or run it on .unpad()."


class _Restart(BaseException):
    """Start the model again with `method` split. The model's `except Exception` must miss it."""

    def __init__(self, method: "Method", reason: str, cause: Exception) -> None:
        self.method, self.reason, self.cause = method, reason, cause


class _Unsplittable(PaddingError):
    """`(method, why it must be split, why it cannot be)`, until the model's names are at hand."""


def batches_in(args: Any, kwargs: dict[str, Any], deep: bool) -> list[PaddedTensor]:
    """The batches among the arguments. With `deep`, also those inside objects, such as a cache."""
    values = leaves((*args, *kwargs.values()))
    objects = [x for x in values if not isinstance(x, torch.Tensor | nn.Module)] if deep else []
    return [
        x
        for x in (*values, *(reachable(objects)[1] if objects else ()))
        if type(x) is PaddedTensor and x._padding.samples
    ]


def run_model(
    root: "Method", batches: list[PaddedTensor], args: Any, kwargs: dict[str, Any]
) -> Any:
    arguments = (*args, *kwargs.values())
    state = Snapshot([root.module, *arguments, *context_values()], ambient=True)
    with torch_internals.overrides_ignored():
        random = RandomState(batches[0].device, whole=True)
    outer = torch_internals.open_checkpoint()
    saved = outer and torch_internals.saved_count(outer)
    split: dict[Any, str] = {}
    first: Exception | None = None
    while True:
        run = Run(batches, split, state, random, id(sys._getframe()), _is_run_once(), root.unpacked)
        if outer is not None:
            run.checkpoints.add(outer)  # it will call the model again
        try:
            with switched(run=run):
                values = admitted(run, batches, arguments, state)
                own = dict(zip(kwargs, values[len(args) :], strict=True))
                with Watch():
                    output = run_module(run, root, values[: len(args)], own)
                output = _finished(run, root, output, state)
        except NeedsPadding as cause:
            trace = _obstacle(run, state)
            root.unpacked.add(root.kind if trace or cause.kind is None else cause.kind)
            if trace:
                raise PaddingError(
                    f"the model must run on the padded batch, because {cause}. But its first try "
                    f"cannot be undone, since {trace}. {_NOW_KNOWN}"
                ) from None
            state.restore()
            random.restore()
        except _Restart as restart:
            obstacle = _obstacle(run, state)
            if obstacle and not isinstance(restart.cause, PaddingError):
                raise restart.cause from restart.cause.__cause__  # most likely the model's own
            if obstacle:
                restart.method.reasons[restart.method.module.training] = restart.reason
                why = f"its first try cannot be undone, since {obstacle}"
                raise _explained(root, restart.method, restart.reason, why, _NOW_KNOWN) from None
            state.restore()
            random.restore()
            if outer is not None:
                torch_internals.forget_saved(outer, saved)
            first = first or (restart.cause if _says_more(restart.cause) else None)
            split = run.split | {restart.method: restart.reason}
        except _Unsplittable as error:
            state.restore()
            if first is not None and not isinstance(first, _Unsplittable):
                raise first from first.__cause__
            method, reason, why = (first or error).args
            fix = _PASS_PADDED if UNCUT in reason + why else _MOVE_OUT
            raise _explained(root, method, reason, why, fix) from None
        else:
            if current.notes is not None:
                current.notes += run.notes
            return output
        finally:
            run.close()
            run.before = None


def _obstacle(run: Run, state: Snapshot) -> str | None:
    """Why a try cannot be undone, if it cannot."""
    return state.obstacle() or (f"{run.irreversible[0]} has run" if run.irreversible else None)


def _is_run_once() -> bool:
    """Whether no checkpoint, transform or tracer depends on the calls that the model makes."""
    return not (
        torch_internals.open_checkpoint()
        or torch_internals.inside_function_forward()
        or torch_internals.in_backward()
        or torch_internals.transform_active()
        or torch_internals.graph_being_recorded()
    )


def _finished(run: Run, root: "Method", output: Any, state: Snapshot) -> Any:
    run.packer.stop()
    try:
        output = returned(run, output)
        settle_state(run, root.module, state)
    except PaddingError as error:
        if root not in run.split and not root.reasons.get(root.module.training):
            raise _Restart(root, str(error), error) from None
        raise _Unsplittable(root, run.split.get(root, "it was split before"), str(error)) from None
    return output


def _explained(root: "Method", method: "Method", reason: str, why: str, fix: str) -> PaddingError:
    name = next((name for name, m in root.module.named_modules() if m is method.module), None)
    kind = type(method.module).__name__
    where = f"module {name!r} ({kind})" if name else f"the model itself ({kind})"
    return PaddingError(
        f"{where} must run sample by sample, because {reason}. But it cannot: {why}. {fix}"
    )


def run_module(run: Run, method: "Method", args: Any, kwargs: dict[str, Any]) -> Any:
    module = method.module
    reason = run.split.get(method)
    if run.before is not None:
        reason = reason or method.reasons.get(module.training)
    pauses = run.packer.is_on and method.kind in run.unpacked
    if pauses:
        run.packer.unpack_all()
        run.packer.is_on = False
    run.stack.append(module)
    try:
        if reason is not None:
            return _split(run, method, reason, args, kwargs)
        if run.before is None:
            return method.__wrapped__(*args, **kwargs)
        return _tried(run, method, args, kwargs)
    except NeedsPadding as cause:
        if cause.kind is None and method.kind not in run.unpacked:
            cause.kind = method.kind
        raise
    finally:
        run.stack.pop()
        if pauses:
            run.packer.is_on = not run.irreversible


def _tried(run: Run, method: "Method", args: Any, kwargs: dict[str, Any]) -> Any:
    outer_failure, run.failure = run.failure, None
    writes, irreversible, notes = len(run.writes), len(run.irreversible), len(run.notes)
    random = RandomState(run.random.device)
    try:
        output = method.__wrapped__(*args, **kwargs)
        if run.aliases.has_stale:
            run.aliases.require_fresh(leaves([output, args, kwargs]))
        failure = run.failure
        if failure is None:
            run.failure = outer_failure
            return output
    except BaseException as error:
        torch_internals.close_checkpoints(error)
        if not isinstance(error, Exception) or passes_through(error):
            raise
        failure = error

    run.packer.unpack_all()
    reason = _reason(failure)
    roots = [method.module, *args, *kwargs.values(), *context_values()]
    try:
        with torch_internals.overrides_ignored():
            containers, tensors = reachable(roots, ambient=True)
            _require_no_plain(run, method, reason, [*roots, *containers, *tensors])
            held = {storage_of(x) for tensor in tensors for x in memory_of(tensor)}
        assert run.before is not None
        written = [storage() for storage in run.writes[writes:]]
        if (
            not run.before.still_has(containers)
            or any(s is not None and (s in held or run.before.tensors_in(s)) for s in written)
            or run.before.obstacle()
            or not run.random.others_unchanged()
            or len(run.irreversible) > irreversible
            or len(run.checkpoints) > 0  # each must compute again exactly what it has computed
            or torch_internals.open_checkpoint() is not None
        ):
            raise _Restart(method, reason, failure)
        random.restore()
        del run.notes[notes:]
        output = _split(run, method, reason, args, kwargs)
    except _Unsplittable as error:
        run.failure = failure if _says_more(failure) else error
        raise run.failure from run.failure.__cause__
    run.failure = outer_failure
    return output


def _says_more(error: Exception) -> bool:
    """Whether to report this error, rather than that a calling module cannot be split either."""
    return isinstance(error, _Unsplittable) or not isinstance(error, PaddingError)


def _reason(error: Exception) -> str:
    if isinstance(error, _Unsplittable):
        method, reason, why = error.args
        return f"its {type(method.module).__name__} cannot be split by itself ({reason}, and {why})"
    text = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return (
        text
        if isinstance(error, PaddingError)
        else f"on the batch it raises {type(error).__name__} ({text})"
    )


def _require_no_plain(run: Run, method: "Method", reason: str, values: list[Any]) -> None:
    try:
        run.plain.require_absent(values)
    except PaddingError as error:
        raise _Unsplittable(method, reason, str(error)) from None


def _split(run: Run, method: "Method", reason: str, args: Any, kwargs: dict[str, Any]) -> Any:
    failure = run.failure
    run.packer.unpack_all()
    try:
        output = sample_by_sample(run, method.module, method.__wrapped__, args, kwargs)
    except PaddingError as error:
        run.failure = _Unsplittable(method, reason, str(error))
        raise run.failure from None
    except Exception as error:
        run.failure = error
        raise
    run.failure = failure
    run.note(reason, whole=True)
    if run.before is not None:
        run.split = run.split | {method: reason}
        method.reasons[method.module.training] = reason
    return output
