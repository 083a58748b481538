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
from ..registry import RULES, Function, key_of
from ..tensor import PaddedTensor
from . import backward, by_rule, questions, whole_batch
from .aliases import storage_of
from .calls import Call, names, passes_through
from .packing import dispatch as packing
from .packing import multi_head
from .per_sample import PerSample
from .plain import UNCUT
from .run import Run
from .sizes import NUMBERS, refuse
from .splitting import Split
from .trees import leaves

_AUTOGRAD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These show the batch's memory or its node in the graph, for which a copy cannot stand in.
_NEED_THE_TENSOR = names("""
    stride storage_offset as_strided as_strided_ as_strided_copy as_strided_scatter data_ptr
    untyped_storage storage set_ detach_ register_post_accumulate_grad_hook __dlpack__
""")
_FACTORIES = names("tensor zeros ones empty full zeros_like ones_like empty_like full_like clone")
_NEED_THE_NODE = names("register_hook retain_grad requires_grad_ requires_grad grad data")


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
        if func in questions.ASKED:
            return questions.answer(run, func, args or (kwargs.pop("input"),), kwargs)
        return _dispatch(run, Call(func, args, kwargs))


def _dispatch(run: Run, call: Call) -> Any:
    effects = call.effects
    if torch_internals.func_transform_active() and not run.is_transformed:
        refuse("it uses a transform of torch.func, which hides the batch")
    if run.aliases.has_stale:
        run.aliases.require_fresh(call.values)
    if run.packer.is_on:
        if effects.is_irreversible:  # from here on the model could not start again
            run.packer.unpack_all()
            run.packer.stop()
            call = Call(call.function, call.args, call.kwargs)
        elif multi_head.is_worth_writing_out(run, call):
            with Watch():
                return multi_head.written_out(call.named())
        else:
            result, call = packing.compute(run, call)
            if result is not packing.UNANSWERED:
                return result
    if call.tracked:
        backward.follow(run, call)
    for target in call.written:
        run.note_write(target)
    if effects.is_irreversible:
        run.irreversible.append(effects.name)
    if call.function in _AUTOGRAD:
        return _differentiate(run, call)
    has_plain = run.plain.exist and any(map(run.plain.holds, call.values))
    if has_plain and (not call.tracked or run.plain.is_laid_out_by(call)):
        return run.plain.call(call)
    if not call.tracked:
        result = call.function(*call.args, **call.kwargs)
        if type(result) is Tensor and call.effects.name in _FACTORIES:
            run.made[id(result)] = result
        return result
    if effects.name in _NEED_THE_TENSOR:
        refuse(f"it calls {effects.name}, which shows the memory of the whole batch")
    if effects.is_collective or effects.sees_whole_batch(call.args, call.kwargs):
        return whole_batch.compute(run, call)
    run.plain.require_unmixed(call.values)
    if effects.name == "register_hook":
        return backward.register_hook(run, *call.args, **call.kwargs)

    reason = None
    if has_plain or by_rule.is_worth_trying(call):
        failure = run.failure
        try:
            return by_rule.compute(run, call)
        except Exception as error:
            if passes_through(error):
                raise
            run.failure = failure
            reason = str(error).partition(". ")[0] if isinstance(error, PaddingError) else None
            if has_plain and run.samples > 1:
                refuse(f"{reason or error}, and {effects.name} takes {UNCUT}")
        run.plain.require_consistent()
    elif key_of(call.function) not in RULES:
        reason = f"cannot follow the padding through {effects.name}: it has no rule"
    if reason and by_rule.is_notable(call, reason):
        run.note(reason)
    return _sample_by_sample(run, call)


def _differentiate(run: Run, call: Call) -> Any:
    if any(type(x) is not PaddedTensor for x in call.tracked):
        refuse("it differentiates a value that each sample has for itself")
    is_grad = call.function is torch.autograd.grad and call.tracked and run.before is not None
    if is_grad and not all(type(x) is PaddedTensor for x in leaves([call.args[1]])):
        refuse("it takes a parameter's gradient, which would be that of all samples")
    with switched(run=None):
        result = call.function(*call.args, **call.kwargs)
    for x in leaves([result]):
        run.track(x)
    return result


def _sample_by_sample(run: Run, call: Call) -> Any:
    name = call.effects.name
    shared_write = f"{name} writes a sample's own values into a tensor that all share"
    for x in call.written:
        if type(x) is Tensor and id(x) in run.made and not x.requires_grad:
            _give_each_a_copy(run, x)
        is_own = type(x) is PerSample and len(set(map(storage_of, x.parts))) == run.samples
        if not is_own and type(x) is not PaddedTensor:
            refuse(shared_write)
    if name in _NEED_THE_NODE and PaddedTensor in map(type, call.tracked):
        refuse(f"it uses {name} of the batch")
    split = Split(run, call.values)
    split.from_sizes |= call.casts_sizes
    shared = [x for x in split.shared if not (nn.parameter.is_lazy(x) or x.is_inference())]
    versions = list(map(torch_internals.version, shared))
    try:
        with switched(run=None):
            results = [call.with_each(split.own(n)) for n in range(run.samples)]
    except Exception as error:
        run.failure = error  # the other samples would not take the path on which it is caught
        raise
    if versions != list(map(torch_internals.version, shared)):
        refuse(shared_write)
    split.write_back()
    for x in call.written:
        x._from_sizes = split.from_sizes  # type: ignore[attr-defined]
    result = split.join(results)
    # Python wants a true number from `__int__`.
    return result.value() if type(result) in NUMBERS and name.startswith("__") else result


def _give_each_a_copy(run: Run, x: Any) -> None:
    """As in `total = torch.zeros(4); total += pooled[0]`. Earlier views of it are then stale."""
    parts = [x.clone() for _ in range(run.samples)]
    run.aliases.link([x], parts)
    x._parts, x.source, x.__class__ = parts, None, PerSample
    run.note_write(x)
