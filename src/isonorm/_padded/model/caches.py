"""The arguments of a call that come from earlier ones: a cache, and an encoder's outputs."""

import copy
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..batch import batch_of
from ..batching import sizes_from_mask
from ..containers import reachable
from ..context import current
from ..errors import PaddingError
from ..tensor import PaddedTensor, described, dims_of, from_data
from .masks import Named, Replacements, as_batch, if_padded


def _caches_in(named: Named) -> list[object]:
    found = [x for key, x in named.items() if "cache" in str(key) or "past" in str(key)]
    return [x for x in found if not isinstance(x, bool | Tensor | None)]


def cache_as_batches(named: Named, count: int) -> None:
    """Make batches of a cache's plain tensors: keys and values, and counters that are at 0."""
    for table in reachable(_caches_in(named)).containers:
        if type(table) is not dict:
            continue
        for name, x in table.items():
            if type(x) is Tensor and x.dim() > 2 and len(x) == count:
                table[name] = as_batch(x)
            elif type(x) is Tensor and x.dtype == torch.int64 and x.numel() == 1 and not x:
                each = x.expand(count, *x.shape).clone()
                table[name] = from_data(each, *described(dims_of(x), batch_of(count)))


def is_cached(named: Named, valid: np.ndarray) -> bool:
    """Whether the call has a cache, whose samples must then fit these first columns of the mask."""
    caches = _caches_in(named)
    if caches and current.trace is not None:
        raise PaddingError("a graph cannot take a cache of a padded batch. Export without one.")
    if not caches or valid.all():
        return bool(caches)
    found, lengths = reachable(caches), valid.sum(1)
    batches = {x._batch for x in found.batches}
    for size in (*found.sizes, *[size for batch in batches for size in batch.sizes]):
        if len(size.each) == len(lengths) and np.ptp(lengths - size.each) == 0:
            return True
    raise PaddingError(
        f"attention_mask has {lengths.tolist()} valid positions before the input, but the cache "
        "does not hold samples of those lengths. Keep the cache in an object or under the key "
        "'past_key_values' of the model's output, and extend the mask that it was made with. "
        "Or pass mask=False to exact."
    )


def with_encoder_outputs(named: Named, name: str, valid: np.ndarray) -> Replacements:
    """The mask is that of the encoder's input, so it may not fit a speech encoder's output."""
    outputs = named["encoder_outputs"]
    sizes, hidden = if_padded(sizes_from_mask(valid, True)), outputs[0]
    if type(hidden) is PaddedTensor:
        for key, x in outputs.items() if isinstance(outputs, dict) else ():
            if type(x) is PaddedTensor and x._batch.count < len(x) == len(valid):
                outputs[key] = _beams_as_samples(x)
        return {name: as_batch(named[name], sizes)}
    if hidden.shape[:2] != valid.shape:
        return {}
    if isinstance(outputs, Mapping):
        outputs = copy.copy(outputs)
        outputs[next(iter(outputs))] = as_batch(hidden, sizes)  # type: ignore[index]
    else:
        outputs = (as_batch(hidden, sizes), *outputs[1:])
    return {name: as_batch(named[name], sizes), "encoder_outputs": outputs}


def _beams_as_samples(x: PaddedTensor) -> Tensor:
    """Beam search has repeated each sample, and goes on to pick single rows."""
    beams = x.unflatten(0, (x._batch.length, -1)).unbind(1)
    return torch.cat(beams)[torch.arange(len(x), device="cpu").view(len(beams), -1).T.flatten()]
