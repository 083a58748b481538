"""`convert(sync=True)` on another library's batch norm + activation."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import isonorm

from ..support.foreign import IMAGES, BatchNormAct
from ..support.ranks import expect_collectives, leaf, on_ranks, summed


@pytest.mark.parametrize(
    "way",
    [
        "fused",
        "cumulative",
        "hooked on one rank",
        "one rank is empty",
        pytest.param("compiled", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", ["fallback", pytest.param("cpu", marks=pytest.mark.slow)])
@on_ranks(2)
def test_it_is_synced_and_keeps_its_activation(rank, size, way, name):
    theirs = BatchNormAct(momentum=None if way == "cumulative" else 0.1)
    ours = isonorm.convert(copy.deepcopy(theirs), sync=True, process_group=dist.group.WORLD)
    ours = copy.deepcopy(ours)
    if way == "hooked on one rank" and rank == 0:
        ours.act.register_forward_hook(lambda *_: None)
    whole, grad, cut = leaf(torch.randn(IMAGES)), torch.randn(IMAGES), int("empty" not in way)
    own = slice(cut, None) if rank else slice(cut)
    (wanted := theirs(whole)).backward(grad)

    x = leaf(whole[own])
    run = torch.compile(ours, backend="isonorm") if way == "compiled" else ours
    with expect_collectives(2), isonorm.use_backend(name):
        (y := run(x)).backward(grad[own])
    assert_close((y, x.grad), (wanted[own], whole.grad[own]))
    assert_close(summed(ours.weight.grad), theirs.weight.grad)
    assert_close(ours.state_dict(), theirs.state_dict())
    with expect_collectives(0), isonorm.use_backend(name):
        assert_close(ours.eval()(whole), theirs.eval()(whole))
