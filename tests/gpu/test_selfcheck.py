"""Kernels that are wrong on a device, or do not compile for it, are found out and left alone."""

import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import isonorm
from isonorm._core.spec import CHANNEL, ROW, SOFTMAX
from isonorm._kernels import triton as backend
from isonorm._kernels.cache import variants_of
from isonorm._ops import routing, selfcheck
from isonorm.distributed import _fused_loss, sharded_cross_entropy

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)
each_family = pytest.mark.parametrize("family", [CHANNEL, ROW, SOFTMAX])


@pytest.fixture
def device(request):
    """One on which nothing has been checked or prepared."""
    variants_of.cache_clear()
    with (
        mock.patch.dict(selfcheck._faults, clear=True),
        mock.patch.object(routing, "_warned", set()),
    ):
        yield torch.device("cuda", 0) if request.config.getoption("--cuda") else torch.device("cpu")
    variants_of.cache_clear()


def off_by(factor, real):
    def plan_for(*arguments):
        plan = real(*arguments)
        return lambda operands: [t if t is None else t * factor for t in plan(operands)]

    return plan_for


@each_family
@each_dtype
def test_right_kernels_pass_and_draw_no_random_numbers(family, dtype, device):
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device.type):
        assert selfcheck.fault_of(family, device, dtype) is None
    assert torch.equal(torch.get_rng_state(), before)


@each_family
@each_dtype
def test_wrong_kernels_are_found_out(family, dtype, device):
    factor = 1 + max(1e-3, 6 * torch.finfo(dtype).eps)
    with mock.patch.object(selfcheck, "plan_for", off_by(factor, selfcheck.plan_for)):
        assert "differed from the reference" in selfcheck.fault_of(family, device, dtype)


def test_kernels_that_do_not_compile_raise_when_asked_for_by_name(device):
    with (
        mock.patch.object(backend, "prepare", side_effect=OSError("no ptxas")),
        isonorm.use_backend("triton"),
        pytest.raises(RuntimeError, match=r"cannot serve.*no ptxas"),
    ):
        isonorm.LayerNorm(4).to(device)(torch.randn(2, 4, device=device))


@each_dtype
def test_the_fused_loss_passes(dtype, device):
    assert _fused_loss.is_fused(
        torch.ones(2, 3, dtype=dtype, device=device), routing.Route("triton", False)
    )


def test_a_bad_fused_loss_is_left_alone(device):
    x, target = torch.randn(5, 9, device=device), torch.randint(9, (5,), device=device)
    with (
        mock.patch.object(_fused_loss, "_launch", side_effect=OSError("no ptxas")),
        isonorm.use_backend("triton"),
        pytest.warns(UserWarning, match="fused cross entropy failed.*no ptxas"),
    ):
        loss = sharded_cross_entropy(x, target, class_offset=0)
    assert_close(loss, torch.nn.functional.cross_entropy(x, target))


def test_otherwise_there_is_one_warning_and_the_fallback():
    gpu = torch.device("cuda", 7)  # any that a device's own backend would be Triton's
    with (
        mock.patch.object(routing, "obstacle_for", return_value=None),
        mock.patch.object(routing, "fault_of", return_value="it is wrong"),
        mock.patch.object(routing, "_warned", set()),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        chosen = [routing._backend_for(None, name, gpu, torch.float32) for name in (ROW, SOFTMAX)]
    assert chosen == [("fallback", None)] * 2
    assert ["it is wrong" in str(warning.message) for warning in caught] == [True]


def test_nothing_is_checked_during_a_capture():
    with (
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        mock.patch.object(selfcheck, "difference", side_effect=AssertionError),
    ):
        assert selfcheck.fault_of(ROW, torch.device("cuda", 7), torch.float32) is None
    assert (ROW, torch.device("cuda", 7), torch.float32) not in selfcheck._faults


def test_lengths_may_be_overwritten_as_soon_as_the_call_returns(device, kernels):
    layer, x = isonorm.GroupNorm(2, 4), torch.randn(10, 4, 9, requires_grad=True)
    lengths = torch.randint(1, 10, (10,), device="cpu")
    lengths = lengths.pin_memory() if device.type == "cuda" else lengths
    wanted = layer(x, lengths=lengths.tolist())
    got = layer(x, lengths=lengths)
    lengths.fill_(9)
    assert_close(*([y, *torch.autograd.grad(y, x, x)] for y in (got, wanted)), rtol=0, atol=0)
