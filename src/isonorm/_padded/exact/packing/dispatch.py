"""Give a call its packed form, or unpack its operands so that it can take its rule."""

from typing import Any

import torch
from torch import Tensor, nn

from isonorm._core import torch_internals

from ...registry import RULES, TRACKED_RULES, key_of
from ...tensor import PaddedTensor, follow_custom_functions, wrap
from .. import by_rule
from ..calls import Call, names, passes_through
from ..per_sample import PerSample
from ..run import Run
from ..sizes import NUMBERS
from ..trees import mapped
from . import along, attention, costs, positionwise, views, windows
from .forms import FORMS, STARTERS
from .tensor import PackedTensor, data_of, values_of

__all__ = ["along", "attention", "positionwise", "windows"]  # importing them registers their forms

UNANSWERED: Any = object()
_KNOWN = (Tensor, nn.Parameter, PaddedTensor, PackedTensor, PerSample)
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
# The place of the argument of which a call reads no values.
_UNREAD = dict.fromkeys(names("to type_as expand_as view_as reshape_as"), 1)
_UNREAD |= dict.fromkeys(names("new_zeros new_ones new_empty new_full new_tensor"), 0)


def may_pack(run: Run) -> bool:
    """Code that backward runs again stays padded, so that it draws the same random numbers."""
    return run.before is not None and not (
        torch_internals.inside_function_forward() or torch_internals.open_checkpoint()
    )


def compute(run: Run, call: Call) -> tuple[Any, Call]:
    """The result, or `UNANSWERED` and the call as it is to be made, with no packed operand."""
    key, packed = key_of(call.function), []
    rule = None if key in TRACKED_RULES else RULES.get(key)
    if run.packer.live:
        run.packer.require_seen()
        if call.effects.name in _UNREAD:
            call = _with_stand_in(call, _UNREAD[call.effects.name])
        packed = [x for x in call.values if type(x) is PackedTensor]
    if (packed or _may_start(call, rule)) and may_pack(run):
        failure = run.failure
        try:
            result = _by_form(run, rule, call, packed)
        except Exception as error:
            if passes_through(error):
                raise
            result, run.failure = UNANSWERED, failure
        if result is not UNANSWERED:
            return result, call
    for x in packed:
        if type(x) is PackedTensor:
            run.packer.unpack(x)
    return UNANSWERED, Call(call.function, call.args, call.kwargs) if packed else call


def _may_start(call: Call, rule: Any) -> bool:
    """What is computed from sizes stays padded, since its batch dimension may still move."""
    if rule not in STARTERS and (costs.CPU.start or rule not in FORMS):
        return False
    return any(
        type(x) is PaddedTensor and x._padding.padded and not x._from_sizes for x in call.sources
    )


def _with_stand_in(call: Call, place: int) -> Call:
    """With zeros that take no memory in that place, so that nothing is unpacked for its shape."""
    args = list(call.args)
    if len(args) <= place or type(args[place]) is not PackedTensor:
        return call
    outline = args[place].outline
    with torch_internals.subclasses_ignored():
        args[place] = wrap(data_of(outline).new_zeros(()).expand(outline.shape), outline._padding)
    return Call(call.function, args, call.kwargs)


def _by_form(run: Run, rule: Any, call: Call, packed: list[PackedTensor]) -> Any:
    function = call.function
    args, kwargs = mapped(_outline, call.args), mapped(_outline, call.kwargs)
    if function == _REQUIRES_GRAD:
        return data_of(args[0]).requires_grad
    if function is Tensor.is_contiguous:
        return function(*args, **kwargs)
    is_view = rule in views.RULES or function is Tensor.contiguous
    if not (is_view or rule in FORMS) or not _has_usual_operands(run, call, is_view):
        return UNANSWERED

    run.plain.require_unmixed(call.values)
    follow_custom_functions(call.tracked)
    for target in call.written:
        run.note_write(target)
    if is_view:
        result = views.view(run, rule, Call(function, args, kwargs))
    else:
        args, kwargs = by_rule.batched_operands(run, rule, call, args, kwargs)
        with torch_internals.subclasses_ignored():
            result = FORMS[rule](run, function, *args, **kwargs)
        for x in packed if torch.is_grad_enabled() else ():
            if x.outline is not result:
                x.contents.note_use()
        if call.effects.is_loss and call.effects.sees_whole_batch(call.args, call.kwargs):
            run.plain.admit_loss(result, call)

    def held(x: Any) -> Any:
        if values_of(x) is None:
            return x
        found = [own for own in packed if own.outline is x]
        return found[0] if found else run.packer.tensor(x)

    return mapped(held, result)


def _has_usual_operands(run: Run, call: Call, takes_sizes: bool) -> bool:
    for x in call.values:
        kind = type(x)
        if isinstance(x, Tensor) and kind not in _KNOWN:
            return False
        if (kind in NUMBERS and not takes_sizes) or (
            kind is PaddedTensor and x._padding.samples != run.samples
        ):
            return False
    return all(map(_may_write, call.written)) and call.kwargs.get("out") is None


def _may_write(x: Tensor) -> bool:
    """A write without grad could cut the values off from the calls that have used them."""
    if type(x) is PackedTensor:
        return torch.is_grad_enabled() or not x.contents.lineage()[-1].is_used
    return type(x) not in (PaddedTensor, PerSample)


def _outline(x: Any) -> Any:
    return x.outline if type(x) is PackedTensor else x
