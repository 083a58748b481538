"""Checks on what enters an exact model, what it returns, and what stays behind in it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from isonorm._internals.modules import buffers_of

from ..batch import Batch
from ..calls import values_in
from ..containers import reachable
from ..errors import PaddingError, refuse
from ..executors.lining_up import like
from ..layout import BATCH
from ..size import Size
from ..tensor import INTEGERS, PaddedTensor, samples_of
from .call import Call
from .snapshot import Snapshot

ATOMS = frozenset({Tensor, nn.Parameter, int, float, bool, str, type(None)})
_PER_SAMPLE = frozenset({PaddedTensor, Size})


def has_batch(args: Iterable[object], kwargs: Mapping[str, object], deep: bool) -> bool:
    """Whether an argument is or holds a batch. With `deep`, also inside an object, as a cache."""
    others = []
    for x in (*args, *kwargs.values()):
        if type(x) is PaddedTensor:
            return True
        if isinstance(x, tuple | list | dict) and not deep:
            if has_batch(x.values() if isinstance(x, dict) else x, {}, deep):
                return True
        elif type(x) not in ATOMS and not isinstance(x, nn.Module):
            others.append(x)
    return deep and bool(others) and bool(reachable(others).batches)


def has_padding(arguments: Iterable[object]) -> bool:
    return any(type(x) is PaddedTensor and x._layout.axes for x in arguments)


def with_masks_as_batches(call: Call) -> Call:
    """Make batches of the plain arguments that equal the mask or the lengths of a batch."""
    arguments = call.arguments()
    batches = [x._batch for x in arguments if type(x) is PaddedTensor and x._layout.axes == 1]
    if not batches:
        return call
    return call.with_arguments(
        [_recognized(x, batches) if type(x) is Tensor else x for x in arguments]
    )


def _recognized(x: Tensor, batches: list[Batch]) -> object:
    for batch in () if x.requires_grad else batches:
        (size,) = batch.sizes
        if x.shape == (batch.count,) and x.dtype in INTEGERS:
            if tuple(x.tolist()) == size.each:
                return like(x, [(BATCH,)], batch)
        elif x.shape == (batch.count, *batch.padded) and not x.is_meta:
            valid, given = batch.valid(batch.whole(), torch.device("cpu")), x.cpu()
            masks = [valid] if size.places is None else [valid, _callers_mask(batch)]
            if any(torch.equal(given, m.to(x.dtype)) for own in masks for m in (own, ~own)):
                return like(x, [(BATCH,), (size,)], batch)
            if size.places is None and torch.equal(given, valid.flip(1).to(x.dtype)):
                return like(x.flip(1), [(BATCH,), (size,)], batch)  # padded on the left
    return x


def _callers_mask(batch: Batch) -> Tensor:
    mask = torch.zeros(batch.count, *batch.padded, dtype=torch.bool, device="cpu")
    mask.view(-1)[batch.indices(batch.as_given(), mask.device)] = True
    return mask


def require_clear_batch(output: object) -> None:
    """Refuse an output like `ones(len(x), T)`. Each sample has N rows in it, but alone has one."""
    for x in values_in([*output.values()] if isinstance(output, dict) else output):
        if type(x) is PaddedTensor and x._layout.batch_dim is None and x._total is None:
            count, rows = x._batch.count, x.shape[0] if x.dim() else 0
            if {*getattr(rows, "each", [rows])} == {count} and (count > 1 or x._layout.is_stacked):
                refuse("it returns a dimension that has the batch size, and may be the batch")


def drop_batches_in_model(snapshot: Snapshot) -> None:
    """Replace the per-sample values that a call has left in modules for the next one to read.

    What is computed from sizes, such as a table of positions, is a cache, and keeps that of the
    largest sample. A counter or a buffer that would differ between the samples is an error.
    """
    for module in snapshot.modules:
        for table in vars(module), buffers_of(module):
            if _PER_SAMPLE.isdisjoint(map(type, table.values())):
                continue
            own = {k: x for k, x in table.items() if type(x) in _PER_SAMPLE}
            has_cache = any(type(x) is PaddedTensor and _is_cache(x) for x in own.values())
            for name, x in own.items():
                if type(x) is Size and (x.is_dim or has_cache or x.joined or x.is_uniform):
                    table[name] = x.value() if x.joined else max(x.each)
                elif type(x) is PaddedTensor and _is_cache(x):
                    table[name] = max(samples_of(x), key=Tensor.numel).clone()
                elif type(x) is Size or table is buffers_of(module):
                    if type(x) is PaddedTensor and (x._layout.is_stock or x._layout.axes):
                        continue
                    snapshot.restore()
                    raise PaddingError(
                        f"the model leaves a different value for each sample in "
                        f"{type(module).__name__}.{name}. For a statistic of the batch, name the "
                        "batch dimension, as in x.flatten().mean(0)."
                    )


def _is_cache(x: PaddedTensor) -> bool:
    return x._layout.batch_dim is None and x._layout.axes > 0
