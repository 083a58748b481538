"""Cut a packed batch into pieces of one tile each, on the device, so that the host never waits."""

import torch
from torch import Tensor


def most_pieces(samples: int, total: int, rows: int) -> int:
    """What lies past the last offset counts as one further sample."""
    return total // rows + samples + 1


def pieces_of(offsets: Tensor, total: int, rows: int) -> tuple[Tensor, Tensor]:
    """Each piece's sample, first row and rows, as (3, pieces), and each sample's first piece."""
    samples, bounds = len(offsets) - 1, torch.nn.functional.pad(offsets, (0, 1), value=total)
    firsts = torch.nn.functional.pad(((bounds.diff() + rows - 1) // rows).cumsum(0), (1, 0))
    piece = torch.arange(most_pieces(samples, total, rows), device=offsets.device)
    sample = torch.searchsorted(firsts[1:-1], piece, right=True)
    start = bounds[sample] + (piece - firsts[sample]) * rows
    return torch.stack([sample, start, (bounds[sample + 1] - start).clamp(0, rows)]), firsts
