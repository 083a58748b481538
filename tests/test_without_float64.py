"""The CPU plays a device that has no float64, such as MPS."""

from unittest import mock

import pytest
import torch
from torch.profiler import profile
from torch.testing import assert_close

import isonorm
from isonorm import compat
from isonorm import functional as F
from isonorm._core import devices
from isonorm._kernels.cache import variants_of

LENGTHS = [9, 4]


def with_running(norm, dtype=torch.float32, **options):
    def call(x):
        mean, var = torch.ones(4), torch.ones(4, dtype=dtype)
        y = norm(x, mean, var, lengths=LENGTHS, **options)
        return torch.cat([y.flatten(), mean, var])

    return call


def gradient_by_given_statistics(x):
    scale, images = torch.ones(4), x.detach()[..., None]
    given = images.mean((2, 3)), 1 / images.std((2, 3), correction=0)
    return x + compat.instance_norm_gradient(images, scale, scale, images.cos(), *given)[0][..., 0]


def by_measured_statistics(x):
    scale, images = torch.ones(4), x.detach()[..., None]
    y, mean, _ = compat.instance_norm(images, scale, scale)
    grads = (
        compat.instance_norm_gradient(images, scale, scale, images.cos(), given)[0]
        for given in (None, mean + 1)
    )
    return x + sum(grads, y)[..., 0]


CALLS = {
    "moments": lambda x: torch.stack(F.moments(x, 2, lengths=LENGTHS)[1:]).float(),
    "moments-of-batch": lambda x: torch.stack(F.moments(x, 2, per_sample=False)[1:]).float(),
    "by-moments": lambda x: F.group_norm(x, 2, moments=F.moments(x * 2, 2)),
    "denormalize": lambda x: F.moments(x, 2).denormalize(x, lengths=LENGTHS),
    "causal": lambda x: F.causal_group_norm(x, 2, lengths=LENGTHS, past=F.moments(x * 2, 2)),
    "causal-packed": lambda x: F.causal_group_norm(x.mT.flatten(0, 1), 2, offsets=[0, 5, 16]),
    "batch": with_running(F.batch_norm, training=True),
    "batch-frozen": with_running(F.batch_norm),
    "instance-two-dtypes": with_running(F.instance_norm, torch.float16),
    "given-statistics": gradient_by_given_statistics,
    "measured-statistics": by_measured_statistics,
    "layer": lambda x: F.layer_norm(x, (9,), residual=x.cos(), activation="gelu"),
}


def step(call, x):
    y = call(x := x.clone().requires_grad_())
    return y.detach(), *torch.autograd.grad(y.sin().sum(), x)


@pytest.fixture
def own_plans():
    """A plan's key does not say whether its device had float64."""
    variants_of.cache_clear()
    yield
    variants_of.cache_clear()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.usefixtures("own_plans")
def test_a_local_call_is_right_in_float32_alone(call):
    x = torch.randn(2, 4, 9) * 3 + 1
    with isonorm.use_backend("reference"):
        wanted = step(call, x)
    with (
        mock.patch.object(devices, "_MPS", "cpu"),
        mock.patch("isonorm._reference.common.exporting", return_value=True),  # as off CPU and CUDA
        isonorm.use_backend("fallback"),
        profile(record_shapes=True) as profiler,
    ):
        got = step(call, x)
    events = profiler.profiler.kineto_results.events()
    dtypes = {d for e in events for d, shape in zip(e.dtypes(), e.shapes(), strict=True) if shape}
    assert "float" in dtypes
    assert "double" not in dtypes
    assert_close(got, wanted, rtol=1e-4, atol=1e-4)
