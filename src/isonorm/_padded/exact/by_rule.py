"""A call on the whole batch, by its rule, with the checks that make it each sample's own."""

from typing import Any

import torch
from torch import Tensor, nn

from isonorm._core import torch_internals

from ..context import switched
from ..errors import Refusal
from ..registry import RULES, TRACKED_RULES, key_of
from ..rules import attention, elementwise, indexing, metadata, norms, products, writing
from ..tensor import PaddedTensor, wrap
from . import sized
from .aliases import storage_of
from .calls import Call, Effects, names
from .per_sample import PerSample
from .run import Run
from .sizes import NUMBERS
from .statistics import require_as_alone
from .trees import leaves, mapped

_BROADCASTING = (elementwise.elementwise, products.matmul, attention.attention)
_INDEXING = (indexing.getitem, writing.setitem)
_VIEWS = names("__getitem__ select narrow unbind")
_VIEWS_IF_DENSE = names("reshape reshape_as flatten ravel contiguous")
_FOLLOWED = names("interpolate squeeze tensor as_tensor item __bool__ __int__ __float__")


def is_worth_trying(call: Call) -> bool:
    """Small tensors that come from sizes stay apart until they meet a batch or a layer."""
    kinds, key = set(map(type, call.values)), key_of(call.function)
    if call.effects.name == "is_same_size":
        return False
    if not kinds.isdisjoint(NUMBERS):
        return call.function in sized.FOLLOWERS and PerSample not in kinds
    if PerSample not in kinds:
        return key in RULES or key in TRACKED_RULES
    if key not in RULES or PerSample in map(type, call.written):
        return False
    return PaddedTensor in kinds or (nn.Parameter in kinds and type(call.values[0]) is PerSample)


def is_notable(call: Call, reason: str) -> bool:
    """Whether a call that runs for each sample is more than a use of sizes or of all values."""
    if reason.endswith("the batch dimension"):
        return False
    if call.effects.name in _FOLLOWED or any(type(x) is not PaddedTensor for x in call.tracked):
        return False
    return any(x._padding.padded and not x._from_sizes for x in call.tracked)


def compute(run: Run, call: Call) -> Any:
    """The call's result by its rule. It raises if that is not known to be each sample's own."""
    function, effects, args, kwargs = call.function, call.effects, call.args, call.kwargs
    rule, kinds = RULES.get(key_of(function)), set(map(type, call.tracked))
    has_sizes = not kinds.isdisjoint(NUMBERS)
    if rule in _INDEXING and run.plain.exist:
        args = (args[0], mapped(lambda x: _as_every_sample(run, x), args[1]), *args[2:])
    args, kwargs = batched_operands(run, rule, call, args, kwargs)
    if function in sized.FOLLOWERS and (has_sizes or function in sized.ALWAYS):
        result = sized.FOLLOWERS[function](run, function, *args, **kwargs)
    elif has_sizes:
        raise Refusal(f"{effects.name} takes a size that differs between the samples")
    elif key_of(function) in TRACKED_RULES:
        if not any(x._padding.padded for x in leaves((args, kwargs)) if type(x) is PaddedTensor):
            raise Refusal("its rule is for a padded batch")
        with switched(run=None):
            result = function(*args, **kwargs)
    else:
        if rule is not None and rule.__module__ == norms.__name__:
            require_as_alone(run, rule, effects, args, kwargs)
        result = PaddedTensor.__torch_function__(function, (), args, kwargs)

    results = [result] if isinstance(result, Tensor) else leaves([result])
    if not results and not isinstance(result, str | None) and rule is not metadata.untouched:
        raise Refusal(f"{effects.name} gives one answer for all samples")
    from_sizes = all(getattr(x, "_from_sizes", True) for x in call.tracked)
    from_sizes = (from_sizes and not any(map(run.plain.holds, call.values))) or call.casts_sizes
    for x in (*results, *(() if effects.is_norm else call.written)):
        if type(x) is PaddedTensor and x._padding.samples == run.samples:
            if from_sizes or x._from_sizes:
                x._from_sizes = from_sizes
            run.track(x)
        elif isinstance(x, Tensor) and not _may_be_plain(rule, args):
            raise Refusal(f"{effects.name} works along the batch dimension")
    if PerSample in kinds:
        _require_no_views(results, call.tracked)
    elif effects.name in _VIEWS or effects.name in _VIEWS_IF_DENSE:
        _link_copies(run, effects, args, results)
    if rule is metadata.cast and run.plain.holds(args[0]):
        run.plain.admit(result)
    return result


def batched_operands(run: Run, rule: Any, call: Call, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments, with each sample's own tensors as batches that line up with the others."""
    kinds = set(map(type, call.tracked))
    has_sizes = not kinds.isdisjoint(NUMBERS)
    if PerSample in kinds:
        args, kwargs = _as_batches(run, rule, args, kwargs)
    if rule in _BROADCASTING and len(call.values) > 1 and not has_sizes and not _writes_sizes(call):
        args, kwargs = _lined_up(run, args, kwargs)
    return args, kwargs


def _writes_sizes(call: Call) -> bool:
    return any(getattr(x, "_from_sizes", False) for x in call.written)


def _may_be_plain(rule: Any, args: Any) -> bool:
    if rule is metadata.cast:
        return type(args[0]) is not PaddedTensor
    return rule is metadata.untouched or rule is metadata.factory


def _as_every_sample(run: Run, x: Any) -> Any:
    """In `x[arange(B), i]` with a plain `i`, each sample's index 0 is its place in the batch."""
    if type(x) is not PaddedTensor or not x._from_sizes or x._padding.dims != (run.batch,):
        return x
    with torch_internals.overrides_ignored():
        if x.dtype != torch.int64 or x.any():
            return x
        every = torch.arange(run.samples, device=x.device)
    run.plain.admit(every)
    return every


def _as_batches(run: Run, rule: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    with torch_internals.overrides_ignored():
        others = [x for x in tensors if type(x) is PaddedTensor or run.plain.holds(x)]
        partner: Any = max(others, key=lambda x: (x.dim(), type(x) is PaddedTensor), default=None)
        rank = partner.dim() if partner is not None and rule in _BROADCASTING else 0
        dtypes = {x.dtype for x in tensors}
    padding = partner._padding if type(partner) is PaddedTensor else None

    def batch(x: Any) -> Any:
        if type(x) is not PerSample:
            return x
        own = x.parts[0].dim()
        # Dimensions give a number a say in the dtype, and make a matrix of a vector.
        if (own == 0 and len(dtypes) > 1) or (own < 2 and rule is products.matmul):
            raise Refusal("its operand is a single number or a vector")
        return run.as_batch(x, padding, rank)

    return mapped(batch, args), mapped(batch, kwargs)


def _lined_up(run: Run, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """What comes from sizes has its batch in any dimension of size 1: move it to its partner's."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if not any(type(x) is PaddedTensor and x._from_sizes for x in tensors):
        return args, kwargs
    with torch_internals.subclasses_ignored():
        places = [_batch_place(run, x) for x in tensors if not getattr(x, "_from_sizes", False)]
        place = next((place for place in places if place is not None), None)

        def moved(x: Any) -> Any:
            if type(x) is not PaddedTensor or not x._from_sizes:
                return x
            own = _batch_place(run, x)
            if place is None or own is None or own == place:
                return x
            added = max(-place - x.dim(), 0)
            view, dims = x[(None,) * added], [*[()] * added, *x._padding.dims]
            if len(dims[own]) > 1 or dims[place] or view.shape[place] != 1:
                raise Refusal("its operands have the batch in different dimensions")
            dims[own], dims[place] = (), dims[own]
            return wrap(view.transpose(own, place), dims)

        return mapped(moved, args), mapped(moved, kwargs)


def _batch_place(run: Run, x: Tensor) -> int | None:
    """The batch dimension of `x` as a negative number, if it has one."""
    if type(x) is PaddedTensor:
        return None if x._padding.batch_dim is None else x._padding.batch_dim - x.dim()
    return -x.dim() if run.plain.holds(x) and x.shape[:1] == (run.samples,) else None


def _require_no_views(results: list[Any], tracked: list[Any]) -> None:
    """A view of the copy that a `PerSample` has become would be no view of its parts."""
    copies = [x.last_batch for x in tracked if type(x) is PerSample and x.last_batch is not None]
    storages = {storage_of(x) for x in results if isinstance(x, Tensor)}
    if any(storage_of(copy()) in storages for copy in copies if copy() is not None):
        raise Refusal("it gives a view of a copy")


def _link_copies(run: Run, effects: Effects, args: Any, results: list[Any]) -> None:
    """`x[:, -1]` is a copy in the batch, and a view in a sample alone."""
    if not args or type(x := args[0]) is not PaddedTensor or not results:
        return
    if storage_of(results[0]) is storage_of(x):
        return
    with torch_internals.overrides_ignored():
        if effects.name in _VIEWS:
            is_view = not any(isinstance(i, Tensor) and i.dim() for i in leaves(args[1:]))
        else:
            is_view = _is_view_alone(x, results[0], effects.name in ("contiguous", "ravel"))
    if is_view:
        run.aliases.link([x], results)


def _is_view_alone(x: PaddedTensor, result: Any, must_be_dense: bool) -> bool:
    """Whether a reshape that copies the batch would copy no sample."""
    batch, samples = x._padding.batch_dim, x._padding.samples
    if batch is None or type(result) is not PaddedTensor or result._padding.batch_dim is None:
        return False
    shape, wanted = list(x.shape), list(result.shape)
    extent = x.stride(batch) * shape[batch]
    strides = [step // samples if step >= extent > 0 else step for step in x.stride()]
    shape[batch] //= samples
    wanted[result._padding.batch_dim] //= samples
    sample = torch.empty_strided(shape, strides, device="meta")
    if must_be_dense:
        return sample.is_contiguous()
    return storage_of(sample.reshape(wanted)) is storage_of(sample)
