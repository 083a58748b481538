"""A call on the whole batch, by its rule, with the checks that make it each sample's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isonorm._core import torch_internals

from ..context import switched
from ..errors import Refusal
from ..registry import RULES, TRACKED_RULES, Function, key_of, parameters_of
from ..rules import elementwise, metadata, norms, products, writing
from ..rules.common import axes
from ..tensor import PaddedTensor
from . import sized
from .aliases import storage_of
from .per_sample import PerSample
from .run import Run
from .sizes import NUMBERS
from .trees import leaves, mapped
from .writes import Effects

_BROADCASTING = (
    elementwise.elementwise,
    products.matmul,
    RULES[key_of(F.scaled_dot_product_attention)],
)
_NOT_OF_THE_BATCH = (metadata.untouched, metadata.factory)
_VIEWS = frozenset(["__getitem__", "select", "narrow", "unbind"])
_VIEWS_IF_DENSE = frozenset(["reshape", "reshape_as", "flatten", "ravel", "contiguous"])
_FOLLOWED = frozenset(
    ["interpolate", "squeeze", "tensor", "as_tensor", "item", "__bool__", "__int__", "__float__"]
)


def is_worth_trying(function: Function, values: list[Any], written: list[Tensor]) -> bool:
    """Small tensors that come from sizes stay apart until they meet a batch or a layer."""
    kinds = set(map(type, values))
    if not kinds.isdisjoint(NUMBERS):
        return function in sized.FOLLOWERS and PerSample not in kinds
    if key_of(function) not in RULES:
        return key_of(function) in TRACKED_RULES and PerSample not in kinds
    if PerSample not in kinds:
        return True
    if any(type(x) is PerSample for x in written):
        return False
    return PaddedTensor in kinds or (nn.Parameter in kinds and type(values[0]) is PerSample)


def is_notable(effects: Effects, tracked: list[Any]) -> bool:
    """Whether a call that runs for each sample is more than a use of sizes."""
    return (
        effects.name not in _FOLLOWED
        and all(type(x) is PaddedTensor for x in tracked)
        and not all(x._from_sizes or not x._padding.padded for x in tracked)
    )


def call(
    run: Run,
    function: Function,
    effects: Effects,
    args: Any,
    kwargs: dict[str, Any],
    tracked: list[Any],
) -> Any:
    rule, kinds = RULES.get(key_of(function)), set(map(type, tracked))
    if PerSample in kinds:
        args, kwargs = _as_batches(run, rule, args, kwargs, tracked)
    if function in sized.FOLLOWERS and (function in sized.ALWAYS or not kinds.isdisjoint(NUMBERS)):
        result = sized.FOLLOWERS[function](run, function, *args, **kwargs)
    elif not kinds.isdisjoint(NUMBERS):
        raise Refusal(f"{effects.name} takes a size that differs between the samples")
    elif key_of(function) in TRACKED_RULES:
        if not any(x._padding.padded for x in leaves((args, kwargs)) if type(x) is PaddedTensor):
            raise Refusal("its rule is for a padded batch")
        with switched(run=None):
            result = function(*args, **kwargs)
    else:
        if rule is not None and rule.__module__ == norms.__name__:
            _require_statistics_apart(rule, effects, args, kwargs)
        result = PaddedTensor.__torch_function__(function, (), args, kwargs)

    from_sizes = all(getattr(x, "_from_sizes", True) for x in tracked)
    results = [result] if isinstance(result, Tensor) else leaves([result])
    if not results and result is not None and rule is not metadata.untouched:
        if run.samples > 1 and not isinstance(result, str):
            raise Refusal(f"{effects.name} gives one answer for all samples")
    for x in results:
        if type(x) is PaddedTensor and x._padding.samples == run.samples:
            x._from_sizes = from_sizes
            run.track(x)
        elif isinstance(x, Tensor) and run.samples > 1 and not _may_be_plain(rule, args):
            raise Refusal(f"{effects.name} works along the batch dimension")
    if effects.in_place and not from_sizes and type(args[0]) is PaddedTensor:
        args[0]._from_sizes = False
    if PerSample in kinds:
        _require_no_views(run, results, tracked)
    elif effects.name in _VIEWS or effects.name in _VIEWS_IF_DENSE:
        _link_copies(run, effects, args, results)
    if run.plain.exist and rule is metadata.cast and run.plain.holds(args[0]):
        run.plain.admit(result)
    return result


def _may_be_plain(rule: Any, args: Any) -> bool:
    return rule in _NOT_OF_THE_BATCH or (
        rule is metadata.cast and type(args[0]) is not PaddedTensor
    )


def _as_batches(run: Run, rule: Any, args: Any, kwargs: Any, tracked: list[Any]) -> tuple[Any, Any]:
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
        if rule is writing.setitem or effects_index(rule):
            if own == 1 and run.plain.exist and all(p.tolist() == [0] for p in x.parts):
                every = torch.arange(run.samples, device=x.parts[0].device)  # as in x[arange(B), i]
                run.plain.admit(every)
                return every
        return run.as_batch(x, padding, rank)

    return mapped(batch, tuple(args)), mapped(batch, kwargs)


def effects_index(rule: Any) -> bool:
    return rule is RULES[key_of(Tensor.__getitem__)]


def _require_no_views(run: Run, results: list[Any], tracked: list[Any]) -> None:
    """A view of the copy that a `PerSample` has become stands for a view of its parts."""
    for x in tracked:
        if type(x) is PerSample and x._batched is not None:
            if storage_of(x._batched[1]) in [
                storage_of(y) for y in results if isinstance(y, Tensor)
            ]:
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
            batch = x._padding.batch_dim
            is_view = batch is not None and x.narrow(batch, 0, 1).is_contiguous()
    if is_view:
        run.aliases.link([x], results)


def _require_statistics_apart(rule: Any, effects: Effects, args: Any, kwargs: Any) -> None:
    """The rules of the norms let a statistic take in the whole batch."""
    names = effects.parameters or parameters_of(rule)[1:]
    named = dict(zip(names, args, strict=False)) | kwargs
    x = args[0] if args else named["input"]
    if type(x) is not PaddedTensor or x._padding.samples == 1 or effects.is_batch_norm:
        return
    rank, dim = len(x._padding.dims), named.get("dim", named.get("axis"))
    if "normalized_shape" in named:
        shape = named["normalized_shape"]
        count = 1 if isinstance(shape, int) else len(shape)
        first = rank - count if dim is None else dim % rank
        over = list(range(first, first + count))
        x._padding.require_ordinary(*over)  # a constant shape does not fit every sample
    elif "soft" in effects.name:
        over = axes((0 if rank in (1, 3) else 1) if dim is None else dim, rank)
    else:
        over = axes(dim, rank) if effects.name == "normalize" else list(range(1, rank))
    if x._padding.batch_dim in over:
        raise Refusal("its statistic takes in the batch dimension")
