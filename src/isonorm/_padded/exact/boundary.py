"""What a run makes of the model's arguments, and what it leaves in its outputs and its state."""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor, nn

from isonorm._core import torch_internals
from isonorm._core.errors import ArgumentError

from ..containers import contents, reachable
from ..moves import moved_from, note_moved
from ..padding import Factor
from ..tensor import PaddedTensor, follow_custom_functions, wrap_view
from .per_sample import TRACKED, PerSample, parts_of, stacked
from .run import Run
from .sizes import NUMBERS, PlainSize, refuse
from .snapshot import Snapshot
from .trees import leaves, mapped, replace

_FORMATTED_SIZE = re.compile(r"\d\|\d")  # f"{T}" gives each sample's value, as in "9|4|6"


def admitted(
    run: Run, batches: list[PaddedTensor], arguments: tuple[Any, ...], state: Snapshot
) -> Any:
    """The arguments. A plain one that equals a batch's mask or lengths is tracked with it."""

    def adopted(x: Any) -> Any:
        if type(x) is not Tensor or x.requires_grad or x.is_meta:
            return x
        twins = (_twin(x, batch) for batch in batches)
        return next((twin for twin in twins if twin is not None), x)

    with torch_internals.overrides_ignored():
        for x in state.tensors:
            if type(x) is not nn.Parameter:
                run.recall(x)
        arguments = mapped(adopted, arguments, mutable=False)
        _require_lined_up(batches, arguments)
        containers, tensors = reachable(arguments)
        for value in (*arguments, *containers, *tensors):
            run.track(value)
            run.plain.consider(value)
    return arguments


def _twin(x: Tensor, batch: PaddedTensor) -> Tensor | None:
    padding = batch._padding
    if len(padding.padded) != 1 or x.shape[:1] != (padding.samples,) or x.dim() > 2:
        return None
    dim, samples = padding.dims[padding.padded[0]], (Factor(padding.samples, batch=True),)
    if len(dim) != 1 or dim[0].lengths is None:
        return None
    lengths = dim[0].lengths
    if x.dim() == 1:
        is_same = not x.is_floating_point() and torch.equal(x.long(), lengths.to(x.device))
        return wrap_view(x, [samples]) if is_same else None
    if x.shape[1] != dim[0].size:
        return None
    mask = _lined_up_mask(x, lengths, moved_from(dim))
    return None if mask is None else wrap_view(mask, [samples, dim])


def _lined_up_mask(x: Tensor, lengths: Tensor, origin: Tensor | None) -> Tensor | None:
    """`x` with its valid positions first, if it is certainly the batch's mask or the inverse."""
    counts = lengths.to(x.device)
    valid = torch.arange(x.shape[1], device=x.device) < counts[:, None]
    keeps = _keeps(x, valid)
    if origin is None and keeps is None:
        # The batch was padded anew, and this may be its old mask. Only the counts can tell.
        fits = ((x == 0) | (x == 1)).all() and torch.equal((x == 1).sum(1), counts)
        inverse_fits = x.dtype == torch.bool and torch.equal((~x).sum(1), counts)
        if fits and not inverse_fits:
            origin = x == 1
            note_moved(lengths, origin)
    kept = None if origin is None else _keeps(x, origin.to(x.device))
    if kept is None:
        return None if keeps is None else x
    if keeps not in (None, kept):
        return None  # with the left half of every sample padded, the old mask inverts the new one
    return (valid if kept else ~valid).to(x.dtype)


def _keeps(x: Tensor, mask: Tensor) -> bool | None:
    """True if `x` is `mask`, and False if it is the inverse."""
    if x.shape != mask.shape:
        return None
    if (x == mask).all():
        return True
    return False if x.dtype == torch.bool and (x != mask).all() else None


def _require_lined_up(batches: list[PaddedTensor], arguments: Any) -> None:
    dims = [batch._padding.dims[d] for batch in batches for d in batch._padding.padded]
    shapes = {
        (len(f.lengths), f.size)
        for dim in dims
        for f in dim
        if f.lengths is not None and moved_from((f,)) is not None
    }
    for x in leaves(arguments) if shapes else ():
        views = [x.movedim(d, 1) for d in range(1, x.dim())] if type(x) is Tensor else []
        if any(view.shape[:2] in shapes and (view != view[:, :1]).any() for view in views):
            raise ArgumentError(
                "a plain argument must line up with the batch, whose valid positions have moved to "
                f"the front: got one of shape {tuple(x.shape)}. Wrap it with the same mask, as "
                "as_padded(tensor, mask=mask, dim=1)."
            )


def returned(run: Run, output: Any) -> Any:
    """The output as the caller gets it: a batch, or a tensor with a row per sample."""
    memo: dict[int, Any] = {}

    def outside(x: Any) -> Any:
        if id(x) in memo:
            return memo[id(x)][1]
        memo[id(x)] = x, x
        if type(x) is PerSample:
            memo[id(x)] = x, stacked(x)
        elif type(x) in NUMBERS:
            memo[id(x)] = x, x.padded if x.is_uniform else torch.tensor(x.each, dtype=_dtype(x))
        elif type(x) is PlainSize:
            return int(x)
        elif isinstance(x, dict | list) or dataclasses.is_dataclass(x):
            if isinstance(x, dict | list):
                replace(x, outside)
            if hasattr(x, "__dict__"):
                replace(vars(x), outside)
        return memo[id(x)][1]

    tensors = reachable([output])[1]
    run.aliases.require_fresh(tensors)
    follow_custom_functions(tensors)
    return mapped(outside, output, mutable=False)


def _dtype(x: Any) -> torch.dtype:
    return torch.int64 if isinstance(x, int) else torch.float64


def settle_state(run: Run, model: nn.Module, state: Snapshot) -> None:
    """What the model has stored of sizes, it keeps as after a call on its largest sample.

    So a cache of positions stays consistent with the size that it is for, and serves plain calls.
    """
    run.aliases.require_fresh(state.tensors)
    changed = state.changed()
    if not changed:
        return
    own = {id(container) for container in reachable([model])[0]}
    changed = [c for c in changed if id(c) in own]
    changed += [c for c in reachable(changed)[0] if id(c) not in state.containers]
    stored = {id(c): [x for x in leaves([contents(c)]) if type(x) in TRACKED] for c in changed}
    everything = [x for values in stored.values() for x in values]
    has_cache = any(getattr(x, "_from_sizes", False) for x in everything)
    for x in everything:
        if type(x) in NUMBERS and not (has_cache or run.is_a_size(x.each) or x.is_uniform):
            refuse(f"it keeps a number that differs between the samples ({x}) for later calls")
    keys = [key for c in changed if isinstance(c, dict) for key in c if type(key) in (str, tuple)]
    if any(_FORMATTED_SIZE.search(str(key)) for key in keys):
        refuse("it uses a size of the batch in a key, as a cache does")
    buffers = {id(module._buffers) for module in model.modules()}
    for key, values in stored.items():
        if key in buffers and not all(x._from_sizes for x in values):
            refuse("it leaves a different value for each sample in a buffer")

    def kept(x: Any) -> Any:
        if type(x) in NUMBERS:
            return x.each[run.largest]
        if type(x) is PerSample:
            return x.parts[run.largest] if x._from_sizes else x
        if type(x) is PaddedTensor and x._from_sizes:
            return parts_of(x)[run.largest]
        return int(x) if type(x) is PlainSize else x

    for container in changed:
        replace(container, kept)
