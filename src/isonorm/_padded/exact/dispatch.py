"""What becomes of each torch call while a model runs under `exact`.

A call takes its rule if the rule gives every sample its own result. Any other call runs once for
each sample. Only what Python itself makes of a size needs a whole module to run again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isonorm._core import torch_internals

from ..context import current, switched
from ..errors import PaddingError
from ..registry import RULES, TRACKED_RULES, Function, key_of
from ..tensor import PaddedTensor
from . import backward, by_rule, questions, whole_batch
from .aliases import storage_of
from .per_sample import TRACKED, PerSample
from .plain import UNCUT
from .run import Run
from .sizes import NUMBERS, padded_value, refuse
from .splitting import Split
from .trees import leaves, mapped
from .writes import Effects, effects_of

_AUTOGRAD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These show the batch's memory or its node in the graph, for which a copy cannot stand in.
_NEED_THE_TENSOR = frozenset(
    [
        "stride",
        "storage_offset",
        "as_strided",
        "as_strided_",
        "as_strided_copy",
        "as_strided_scatter",
        "data_ptr",
        "untyped_storage",
        "storage",
        "set_",
        "detach_",
        "register_post_accumulate_grad_hook",
        "__dlpack__",
    ]
)
_TO_PYTHON = frozenset(["tolist", "numpy", "__array__", "__len__", "__iter__", "unbind"])
_FOR_A_LOSS = frozenset(
    ["to", "type", "type_as", "long", "float", "double", "contiguous", "flatten", "squeeze"]
)
_LAYOUTS = frozenset(["view", "reshape", "expand", "unflatten", "broadcast_to", "__getitem__"])


class Watch(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        run, kwargs = current.run, kwargs or {}
        if not torch_internals.subclasses_are_seen():
            return func(*args, **kwargs)
        if run is None:
            alone = current.alone
            return func(*args, **kwargs) if alone is None else alone.call(func, args, kwargs)
        if func in questions.ASKED and args:
            return questions.answer(run, func, args, kwargs)
        values = leaves((*args, *kwargs.values()) if kwargs else args)
        return _call(run, func, args, kwargs, values)


def passes_through(error: BaseException) -> bool:
    """Whether an error is no reason to try another way."""
    return isinstance(error, torch.OutOfMemoryError) or torch_internals.stops_recomputation(error)


def _call(
    run: Run, function: Function, args: Any, kwargs: dict[str, Any], values: list[Any]
) -> Any:
    effects = effects_of(function)
    if run.aliases.has_stale:
        run.aliases.require_fresh_values(values)
    tracked = [x for x in values if type(x) in TRACKED]
    if tracked:
        backward.follow(run, function, args, tracked)
    written = effects.written(args, kwargs)
    for target in written:
        run.note_write(target)
    if effects.is_irreversible:
        run.irreversible.append(effects.name)
    if function in _AUTOGRAD:
        return _differentiate(run, function, args, kwargs, tracked)
    has_plain = run.plain.exist and any(map(run.plain.holds, values))
    if not tracked or (has_plain and _only_lays_out(effects, args, tracked, run)):
        return _plain_call(run, function, effects, args, kwargs, has_plain)
    if torch_internals.func_transform_active() and not run.is_transformed:
        refuse("it uses a transform of torch.func, which hides the batch")
    if effects.name in _NEED_THE_TENSOR:
        refuse(f"it calls {effects.name}, which shows the memory of the whole batch")
    if effects.is_collective or effects.sees_whole_batch(args, kwargs):
        return whole_batch.call(run, function, effects, args, kwargs)

    reason = None
    if has_plain or by_rule.is_worth_trying(function, values, written):
        failure = run.failure
        try:
            return by_rule.call(run, function, effects, args, kwargs, tracked)
        except Exception as error:
            if passes_through(error):
                raise
            run.failure = failure
            reason = str(error).partition(". ")[0] if isinstance(error, PaddingError) else None
            if has_plain and run.samples > 1:
                refuse(f"{reason or error}, and {effects.name} takes {UNCUT}")
    elif key_of(function) not in RULES and key_of(function) not in TRACKED_RULES:
        reason = f"cannot follow the padding through {effects.name}: it has no rule"
    if reason and by_rule.is_notable(effects, tracked):
        run.note(reason)
    return _sample_by_sample(run, function, effects, args, kwargs, values, written)


def _only_lays_out(effects: Effects, args: Any, tracked: list[Any], run: Run) -> bool:
    """Whether sizes only arrange a plain argument, or scale a loss by the number of samples."""
    if not all(type(x) in NUMBERS for x in tracked):
        return False
    if effects.name == "__getitem__":  # only `mask[:, :T]` keeps positions where they are
        stops = [
            item.stop
            for item in (args[1] if type(args[1]) is tuple else args[1:])
            if type(item) is slice
        ]
        return all(any(x is stop for stop in stops) and x.dim for x in tracked)
    if effects.name in _LAYOUTS:
        return run.plain.holds(args[0])
    tensors = [x for x in args if isinstance(x, Tensor)]
    return bool(tensors) and all(
        x.is_uniform and x.padded == x.each[0] * run.samples for x in tracked
    )


def _plain_call(
    run: Run, function: Function, effects: Effects, args: Any, kwargs: Any, has_plain: bool
) -> Any:
    if not has_plain:
        return function(*args, **kwargs)
    flattens = effects.name in ("view", "reshape") and args[1:] in ((-1,), ((-1,),))
    if not (
        flattens
        or effects.is_loss
        or effects.name in _FOR_A_LOSS
        or (args[0:1] and _is_scalar(args[0]))
    ):
        if run.plain.batch_was_read:
            refuse(f"it reads the size of the batch as a number, beside {UNCUT}")
        run.plain.were_used = True
    result = function(*mapped(padded_value, tuple(args)), **mapped(padded_value, kwargs))
    run.plain.admit([result, effects.written(args, kwargs)], escapes=effects.name in _TO_PYTHON)
    return result


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 0


def _differentiate(run: Run, function: Function, args: Any, kwargs: Any, tracked: list[Any]) -> Any:
    if any(type(x) is not PaddedTensor for x in tracked):
        refuse("it differentiates a value that each sample has for itself")
    if function is torch.autograd.grad and tracked and run.before is not None:
        if not all(type(x) is PaddedTensor for x in leaves([args[1]])):
            refuse("it takes a parameter's gradient, which would be that of all samples")
    with switched(run=None):
        result = function(*args, **kwargs)
    for x in leaves([result]):
        run.track(x)
    return result


def _sample_by_sample(
    run: Run,
    function: Function,
    effects: Effects,
    args: Any,
    kwargs: dict[str, Any],
    values: list[Any],
    written: list[Tensor],
) -> Any:
    for target in written if run.samples > 1 else ():
        memory = target.parts if type(target) is PerSample else [target] * run.samples
        if type(target) is not PaddedTensor and len(set(map(storage_of, memory))) < run.samples:
            refuse(f"{effects.name} writes a sample's own values into a tensor that all share")
    if effects.name in (
        "register_hook",
        "retain_grad",
        "requires_grad_",
        "requires_grad",
        "grad",
        "data",
    ):
        if any(type(x) is PaddedTensor for x in values):
            refuse(f"it uses {effects.name} of the batch")
    if effects.name in ("__iter__", "unbind", "__bool__") and run.plain.exist:
        if effects.name != "__bool__":
            run.plain.note_batch_read()
    split = Split(run, values)
    shared = [x for x in split.shared if not (nn.parameter.is_lazy(x) or x.is_inference())]
    versions = list(map(torch_internals.version, shared))
    results = []
    try:
        for n in range(run.samples):
            own = split.own(n)
            with switched(run=None):
                results.append(function(*mapped(own, tuple(args)), **mapped(own, kwargs)))
    except Exception as error:
        run.failure = error  # the other samples would not take the path on which it is caught
        raise
    if run.samples > 1 and versions != list(map(torch_internals.version, shared)):
        refuse(f"{effects.name} writes a sample's own values into a tensor that all share")
    split.write_back()
    result = split.join(results)
    if type(result) in NUMBERS and effects.name.startswith("__"):  # Python wants a true number
        return result.value()
    return result
