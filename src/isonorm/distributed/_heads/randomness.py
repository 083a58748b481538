"""Random numbers for a range of classes that do not depend on how the classes are split.

Classes come in fixed blocks, each with a generator of its own, and a rank draws the blocks that its
range touches.
"""

import hashlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from isonorm._core.devices import sent

_INITIAL_BLOCK, _SAMPLED_BLOCK = 1024, 65_536


def _blocks(
    classes: range, size: int, *key: object
) -> Iterator[tuple[torch.Generator, slice, int]]:
    """Each block's generator, its slice that lies in `classes`, and where that starts in them."""
    # A CPU generator uses 32 bits of its seed. Counting up from a hash, no two blocks share one.
    base = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])
    for first in range(classes.start - classes.start % size, classes.stop, size):
        start, stop = max(first, classes.start), min(first + size, classes.stop)
        generator = torch.Generator().manual_seed((base + first // size) % 2**32)
        yield generator, slice(start - first, stop - first), start - classes.start


@torch.no_grad()
def initialize(shard: Tensor, classes: range, draw: Callable[..., Tensor], *key: object) -> None:
    """Fill a shard's rows by `draw(block, generator=...)`, which works in place."""
    if shard.is_meta:
        return
    block = torch.empty(_INITIAL_BLOCK, *shard.shape[1:], dtype=torch.float32, device="cpu")
    for generator, part, start in _blocks(classes, _INITIAL_BLOCK, *key):
        rows = draw(block, generator=generator)[part]
        shard[start : start + len(rows)] = rows


def sample(classes: range, rate: float, device: torch.device, *key: object) -> Tensor:
    """Ascending indices into `classes`, each with probability `rate`."""
    chosen = [torch.empty(0, dtype=torch.int64, device="cpu")]
    for generator, part, start in _blocks(classes, _SAMPLED_BLOCK, *key):
        draws = torch.rand(_SAMPLED_BLOCK, generator=generator, dtype=torch.float32, device="cpu")
        chosen.append((draws[part] < rate).nonzero()[:, 0] + start)
    return sent(torch.cat(chosen), device)
