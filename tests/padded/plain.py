"""Batches as tokenizers and processors make them: plain tensors and a mask."""

import torch

from .oracle import assert_close

SIDES = ["right", "left"]


def padded(samples, side="right", extra=0, fill=None):
    """Along dimension 0 of the samples. The padding holds what no model should read."""
    width = max(map(len, samples)) + extra
    fill = (torch.nan if samples[0].is_floating_point() else 1) if fill is None else fill
    x = samples[0].new_full((len(samples), width, *samples[0].shape[1:]), fill)
    mask = torch.zeros(len(samples), width, dtype=torch.long)
    for n, sample in enumerate(samples):
        at = {
            "right": torch.arange(len(sample)),
            "left": torch.arange(width - len(sample), width),
            "holes": torch.linspace(0, width - 1, len(sample)).long(),
        }[side]
        x[n, at], mask[n, at] = sample, 1
    return x, mask


def assert_rows(actual, expected, side="right", rtol=1e-6):
    """Each row has its sample's own result on that side or at that mask, and 0 elsewhere."""
    if isinstance(side, str):
        extra = actual.shape[1] - max(map(len, expected))
        side = padded(expected, side, extra)[1]
    wanted = actual.new_zeros(actual.shape)
    wanted[side.bool()] = torch.cat(list(expected)).to(actual.dtype)
    assert_close(actual, wanted, rtol)
    assert not actual[~side.bool()].any()
