"""The CPU plays a device that has no float64, and one whose values the host must wait for."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torch._dynamo  # as it is imported it takes stock of Tensor, which must not be mocked then
from torch.profiler import profile
from torch.testing import assert_close

import isonorm
from isonorm._core import devices
from isonorm._kernels.cache import variants_of
from isonorm.distributed import _exchange, sharded_cross_entropy, sharded_log_softmax
from isonorm.distributed._heads import randomness

from ..support.heads import HEADS, each_kind
from ..support.ranks import leaf, on_ranks


def step(call, x, *parameters):
    torch.manual_seed(1)
    y = call(x := leaf(x))
    return y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *parameters])


def assert_the_same_without_float64(call, x, *parameters, again=None):
    wanted = step(call, x, *parameters)
    _exchange._kept.cache_clear(), variants_of.cache_clear()
    with (
        mock.patch.object(devices, "_MPS", "cpu"),
        mock.patch("isonorm._reference.common.exporting", return_value=True),  # as off CPU and CUDA
        isonorm.use_backend("fallback"),
        profile(record_shapes=True) as profiler,
    ):
        got = step(again or call, x, *(again.parameters() if again else parameters))
    _exchange._kept.cache_clear(), variants_of.cache_clear()
    events = profiler.profiler.kineto_results.events()
    shaped = [
        (e.name(), d) for e in events for d, s in zip(e.dtypes(), e.shapes(), strict=True) if s
    ]
    assert {dtype for _, dtype in shaped} >= {"float"}
    in_float64 = [name for name, dtype in shaped if dtype == "double"]
    assert not in_float64, in_float64
    assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_without_float64_losses_work_and_synced_norms_refuse(rank, size):
    x, target, weight = torch.randn(2, 6, 9)[rank], torch.randint(18, (6,)), torch.rand(9)
    options = {"weight": weight, "label_smoothing": 0.1}
    assert_the_same_without_float64(lambda x: sharded_cross_entropy(x, target, **options), x)
    assert_the_same_without_float64(sharded_log_softmax, x)
    with pytest.raises(ValueError, match="merge their statistics in float64"):
        assert_the_same_without_float64(isonorm.SyncBatchNorm(9), x)


class Loss(torch.nn.Module):
    def __init__(self, head, target):
        super().__init__()
        self.head, self.target = head, target

    def forward(self, x):
        return self.head(x, self.target)


@on_ranks(2)
@each_kind
@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_heads_without_float64(rank, size, kind, rate):
    loss = Loss(HEADS[kind](8, 41, sample_rate=rate), torch.randint(41, (5,)))
    x, again = torch.randn(2, 5, 8)[rank], copy.deepcopy(loss)
    assert_the_same_without_float64(loss, x, *loss.parameters(), again=again)


@on_ranks(2)
@each_kind
@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_a_head_waits_once_in_a_step(rank, size, kind, rate):
    """What it fetches is kept apart, since the host may then read that freely."""
    head, waits = HEADS[kind](8, 41, sample_rate=rate), []
    x, target = torch.randn(5, 8, requires_grad=True), torch.randint(41, (5,))

    class Fetched(torch.Tensor):
        pass

    def reading(name):
        def read(tensor, *arguments):
            is_drawn = sys._getframe(1).f_code is randomness.sample.__code__  # always on the host
            if type(tensor) is torch.Tensor and not is_drawn:
                waits.append(name)
            return real(tensor, *arguments).as_subclass(Fetched) if name == "cpu" else real(tensor)

        real = getattr(torch.Tensor, name)
        return read

    readers = ["cpu", "item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__index__"]
    with (
        isonorm.use_backend("fallback"),
        mock.patch.multiple(torch.Tensor, is_cpu=False, **{n: reading(n) for n in readers}),
    ):
        head(x, target).backward()
    assert waits == ["cpu"], waits
