"""10,000 training steps, on lengths that keep changing, leave nothing behind."""

import ctypes
import gc
import mmap
import random
import sys
from pathlib import Path

import pytest
import torch

import isonorm
from isonorm.distributed import ShardedMarginHead, sharded_cross_entropy

from .support.layers import KINDS, finite

pytestmark = pytest.mark.linux
STEPS, WARM_UP = 10_000, 4000  # enough to fill every cache of plans
MOST_BYTES, MOST_OBJECTS = 1 << 20, 600


class Heap(ctypes.Structure):
    """The C library's `mallinfo2`."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]
    MAPPED, IN_USE = 4, 7


def footprint():
    """Bytes from malloc, resident bytes, and live Python objects."""
    sys._clear_type_cache()  # or the names that it holds would be freed during the steps
    while gc.collect():
        pass
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = Heap
    counts, pages = libc.mallinfo2().counts, int(Path("/proc/self/statm").read_text().split()[1])
    allocated = counts[Heap.MAPPED] + counts[Heap.IN_USE]
    return allocated, pages * mmap.PAGESIZE, sys.getallocatedblocks()


def growth(step, steps, warm_up):
    """Both runs end on the same steps, so that the full caches hold the same plans.

    Plans that replace each other fragment the heap, which adds resident pages until it settles.
    So the warm-up runs three times, on the same steps, to leave as many lengths new as one would.
    """
    for number in 3 * [*range(steps - warm_up, steps)]:
        step(number)
    before = footprint()
    for number in range(steps):
        step(number)
    return [after - start for after, start in zip(footprint(), before, strict=True)]


@pytest.mark.slow
def test_training_leaks_nothing(kernels):
    layers, head = [spec.build() for spec in KINDS], ShardedMarginHead(7, 5)
    parameters = [p for module in (*layers, head) for p in module.parameters()]
    optimizer, data = torch.optim.SGD(parameters, 1e-4), torch.randn(3, 4, 700, 7)

    def step(number):
        """The layers take turns. Every 5th step is on a PaddedTensor, and some end in a head."""
        draw = random.Random(number).randint
        samples, size, layer = draw(2, 3), draw(2, 700), layers[number % len(layers)]
        x = data[:samples, :, :size].clone().requires_grad_()
        lengths = [size, *(draw(1, size) for _ in range(samples - 1))]
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.InstanceNorm1d):
            x = x[..., 0].contiguous()
        if number % 5 == 0:
            y = layer(isonorm.as_padded(x, lengths, dim=2)).filled()
        else:
            mask = isonorm.lengths_to_mask(lengths, size)
            y = layer(x, mask.view(samples, 1, size, *[1] * (x.dim() - 3)))
        loss = y.flatten()[0]
        if number % 40 in (3, 4):
            criterion = head if number % 2 else sharded_cross_entropy
            loss = criterion(finite(y)[:, 0, 0], torch.arange(samples))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    allocated, resident, objects = growth(step, STEPS, WARM_UP)
    assert allocated < MOST_BYTES
    assert resident < MOST_BYTES
    assert objects < MOST_OBJECTS


def test_one_small_tensor_kept_every_10_steps_would_show():
    kept = []
    allocated, _, objects = growth(lambda _: kept.append(torch.ones(500)), STEPS // 10, 0)
    assert allocated > MOST_BYTES
    assert objects > MOST_OBJECTS
