"""Cut a packed batch into *slices*: runs of one sample's rows, each at most one tile long.

That is done on the device, so that the host never waits for the offsets. The host only knows how
many slices there can be, and those that are not needed are empty.
"""

import torch
from torch import Tensor


def most_slices(samples: int, total: int, rows: int) -> int:
    """For `total` rows, of which a slice has up to `rows`. Unused rows count as a last sample."""
    return total // rows + samples + 1


def slices_of(offsets: Tensor, total: int, rows: int) -> tuple[Tensor, Tensor]:
    """Each slice's sample, first row and length, as (3, slices), and each sample's first slice."""
    samples, bounds = len(offsets) - 1, torch.nn.functional.pad(offsets, (0, 1), value=total)
    firsts = torch.nn.functional.pad(((bounds.diff() + rows - 1) // rows).cumsum(0), (1, 0))
    index = torch.arange(most_slices(samples, total, rows), device=offsets.device)
    sample = torch.searchsorted(firsts[1:-1], index, right=True)
    start = bounds[sample] + (index - firsts[sample]) * rows
    return torch.stack([sample, start, (bounds[sample + 1] - start).clamp(0, rows)]), firsts
