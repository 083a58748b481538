"""How many kernels and other operations a step queues on a GPU, and that it waits for none."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch._dynamo  # as it is imported it takes stock of Tensor, which must not be mocked then
from torch.profiler import profile
from triton.runtime.interpreter import InterpretedFunction

import isonorm
from isonorm._core.spec import CHANNEL, ROW, SOFTMAX
from isonorm._ops.routing import Route
from isonorm._ops.selfcheck import fault_of
from isonorm.distributed import sharded_cross_entropy
from isonorm.distributed._fused_loss import is_fused

from ..support.inputs import each_layout, laid_out
from ..support.ranks import on_ranks

pytestmark = pytest.mark.skipif("config.getoption('--cuda')", reason="these count interpreted")

# Allocations and views, which queue nothing.
FREE = """alias as_strided contiguous detach empty empty_like empty_strided expand flatten
lift_fresh movedim narrow new_empty new_empty_strided permute reshape resolve_conj resolve_neg
select slice split split_with_sizes squeeze to transpose unbind unflatten unsqueeze view view_as"""


@contextlib.contextmanager
def queued():
    """The names of the kernels, which do not run, and of torch's operations, collectives aside."""
    kernels, others, free = [], [], {f"aten::{name}" for name in FREE.split()}
    for family, dtype in itertools.product(
        (CHANNEL, ROW, SOFTMAX), (torch.float32, torch.bfloat16)
    ):
        assert fault_of(family, torch.device("cpu"), dtype) is None
    assert is_fused(torch.ones(1, 1), Route("triton", False))  # the self-checks need real launches

    def launcher(function, grid):
        return lambda *arguments, **options: kernels.append(function.fn.__name__)

    def note(event):
        if event.name.startswith("aten::") and event.name not in free:
            others.append(event.name)
        elif not event.name.startswith(("c10d::", "gloo:")):
            for child in event.cpu_children:
                note(child)

    with mock.patch.object(InterpretedFunction, "__getitem__", launcher), profile() as profiler:
        yield kernels, others
    for event in (events := profiler.events()):
        if event.cpu_parent is None and event.thread == events[0].thread:  # and not gloo's own
            note(event)


def launches(layer, x, **padding):
    """Forward and backward. Only the copy that keeps the lengths may come with them."""
    grad, leaves = torch.empty_like(x), [x.requires_grad_(), *layer.parameters()]
    with queued() as (kernels, others):
        y = layer(x, **padding)
        forward = len(kernels)
        torch.autograd.grad(y, leaves, grad)
    assert len(others) <= ("lengths" in padding), others
    return forward, len(kernels) - forward


@each_layout
@pytest.mark.parametrize("shape", [(2, 32, 7, 7), (8, 64, 56, 56), (1, 32, 700, 900)], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_channel_norms(layout, shape, padded, kernels):
    x, channels = laid_out(torch.empty(shape), layout), shape[1]
    padding = {"lengths": [(5, 6)] * shape[0]} if padded else {}
    for layer in [
        isonorm.GroupNorm(8, channels),
        isonorm.InstanceNorm2d(channels, affine=True),
        isonorm.BatchNorm2d(channels),
    ]:
        forward, backward = launches(layer, x, **padding)
        assert 0 < forward <= 3
        assert 0 < backward <= 3


@pytest.mark.parametrize("width", [7, 768, 4096, 5120, 8192])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows(width, dtype, kernels):
    x = torch.empty(300, width, dtype=dtype)
    assert launches(isonorm.LayerNorm(width, dtype=dtype), x) == (1, 2)
    assert launches(isonorm.RMSNorm(width, dtype=dtype), x) == (1, 2)
    assert launches(isonorm.Softmax(-1), x) == (1, 1)


def second_step(forward, x):
    """What it queues, where, as on a GPU, the host cannot see a tensor's values."""
    with isonorm.use_backend("triton"):
        grad = torch.ones_like(forward())
        with (
            mock.patch.object(torch.Tensor, "is_cpu", False),
            mock.patch.object(torch, "_assert_async", side_effect=lambda *_: grad.neg()),
        ):
            for _ in range(2):
                with queued() as (kernels, others):
                    torch.autograd.grad(forward(), x, grad)
    assert not {"aten::item", "aten::is_nonzero", "aten::nonzero"} & {*others}
    return kernels + others


@on_ranks(2)
def test_a_synced_norm_adds_few_operations(rank, size):
    x = torch.randn(3, 4, 9, requires_grad=True)
    alone, synced = (
        second_step(lambda layer=layer: layer(x), x)
        for layer in (isonorm.BatchNorm1d(4), isonorm.SyncBatchNorm(4))
    )
    assert len(synced) - len(alone) <= 15, synced  # 5 each way check the ranks' headers


@on_ranks(2)
def test_a_sharded_loss_adds_few_operations(rank, size):
    x, target = torch.randn(5, 20, requires_grad=True), torch.randint(40, (5,))
    alone = second_step(lambda: isonorm.functional.log_softmax(x, 1), x)
    sharded = second_step(lambda: sharded_cross_entropy(x, target, class_offset=20 * rank), x)
    assert len(sharded) - len(alone) <= 10, sharded
