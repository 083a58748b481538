"""The arguments of a call that come from earlier ones: a cache, and an encoder's outputs."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import batch_of
from ..batching import sizes_from_mask
from ..containers import reachable
from ..context import current
from ..errors import PaddingError
from ..tensor import PaddedTensor, described, dims_of, wrapped
from .masks import Named, Padding, padding_of


def _caches_in(named: Named) -> list[Any]:
    found = [x for key, x in named.items() if "cache" in str(key) or "past" in str(key)]
    return [x for x in found if not isinstance(x, bool | Tensor | None)]


def cache_per_sample(named: Named, count: int) -> None:
    """Make batches of a cache's plain tensors: its rows, and its counters of positions."""
    for table in reachable(_caches_in(named)).containers:
        for name, x in table.items() if type(table) is dict else ():
            if type(x) is Tensor and x.dim() > 2 and len(x) == count:
                table[name] = Padding(0, [], []).batch(x)
            elif type(x) is Tensor and x.dtype == torch.int64 and x.numel() == 1 and not x:
                each = x.expand(count, *x.shape).clone()
                table[name] = wrapped(each, *described(dims_of(x), batch_of(count)))


def is_cached(named: Named, past: np.ndarray) -> bool:
    """Whether the first positions of the mask are in a cache, which then must know their number."""
    caches = _caches_in(named)
    if caches and current.trace is not None:
        raise PaddingError("a graph cannot take a cache of a padded batch. Export without one.")
    if not caches or past.all():
        return bool(caches)
    found, lengths = reachable(caches), past.sum(1)
    batches = {x._batch for x in found.tensors if type(x) is PaddedTensor}
    for size in (*found.sizes, *[size for batch in batches for size in batch.sizes]):
        if len(size.each) == len(lengths) and np.ptp(lengths - size.each) == 0:
            return True
    raise PaddingError(
        f"attention_mask has {lengths.tolist()} valid positions before the input, but the cache "
        "does not hold samples of those lengths. Keep the cache in an object or under the key "
        "'past_key_values' of the model's output, and extend the mask that it was made with. "
        "Or pass mask=False to exact."
    )


def with_encoder_outputs(named: Named, name: str, valid: np.ndarray) -> dict[Any, Any]:
    """The mask is that of the encoder's input, which a speech encoder has since shortened."""
    outputs = named["encoder_outputs"]
    padding, hidden = padding_of(0, [1], sizes_from_mask(valid, True)), outputs[0]
    if type(hidden) is PaddedTensor:
        for key, x in outputs.items() if isinstance(outputs, dict) else ():
            if type(x) is PaddedTensor and x._batch.count < len(x) == len(valid):
                outputs[key] = _beams_as_samples(x)
        return {name: padding.batch(named[name])}
    if hidden.shape[:2] != valid.shape:
        return {}
    if isinstance(outputs, Mapping):
        outputs = copy.copy(outputs)
        outputs[next(iter(outputs))] = padding.batch(hidden)  # type: ignore[index]
    else:
        outputs = (padding.batch(hidden), *outputs[1:])
    return {name: padding.batch(named[name]), "encoder_outputs": outputs}


def _beams_as_samples(x: PaddedTensor) -> Tensor:
    """Beam search has repeated each sample, and goes on to pick single rows."""
    beams = x.unflatten(0, (x._batch.length, -1)).unbind(1)
    return torch.cat(beams)[torch.arange(len(x), device="cpu").view(len(beams), -1).T.flatten()]
