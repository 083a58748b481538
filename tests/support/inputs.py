"""Dtypes, layouts and masks to cross the norms with."""

import contextlib

import pytest
import torch

from isonorm._kernels.cache import variants_of

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
each_dtype = pytest.mark.parametrize(
    "dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch.")
)
each_layout = pytest.mark.parametrize("layout", ["first", "last"])


def permuted(x, order):
    """The same values, stored with their dimensions in `order`."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return x.permute(order).contiguous().permute(inverse)


def laid_out(x, layout):
    return permuted(x, [0, *range(2, x.dim()), 1] if layout == "last" else list(range(x.dim())))


def with_gaps(x):
    """The same values, at an offset and with NaN between them."""
    room = x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 1), torch.nan)
    return room[..., 1::2].copy_(x)


def make_mask(kind, shape):
    """A bool mask of the input's rank."""
    samples, channels, *sizes = shape
    if kind == "none":
        return None
    if kind in ("right", "left"):
        mask = torch.zeros(samples, 1, *sizes, dtype=torch.bool)
        for sample in mask:
            sample[:, *(slice(int(torch.randint(size + 1, ()))) for size in sizes)] = True
        return mask if kind == "right" else mask.flip(-1)
    mask_shape = {
        "holes": (samples, 1, *sizes),
        "elements": shape,
        "channels": (samples, channels, *[1] * len(sizes)),
        "shared": (1, 1, *sizes),
    }[kind]
    return torch.rand(mask_shape) < 0.7


MASKS = ["none", "right", "left", "holes", "elements", "channels", "shared"]


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextlib.contextmanager
def fresh_plans():
    """For a block that changes how calls are prepared."""
    variants_of.cache_clear()
    try:
        yield
    finally:
        variants_of.cache_clear()
