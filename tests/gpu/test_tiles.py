"""What only the Triton kernels have: statistics cut in parts, and masks that stay broadcast."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from isonorm import functional as F
from isonorm._core.spec import SOFTMAX, Operands, Spec
from isonorm._kernels.plan import Plan
from isonorm._kernels.triton import launch, plan, tiling
from isonorm._kernels.triton.arguments import Pointers, encoded

from ..support.inputs import each_layout, fresh_plans, laid_out, make_mask, permuted
from ..support.norms import BY_NAME, CHANNEL_NORMS, NORMS, ROW_NORMS, SOFTMAXES, each
from ..support.oracle import check, run

pytestmark = pytest.mark.usefixtures("kernels", "_fresh_plans")
CENTRED = [norm for norm in NORMS if norm.centred]


@pytest.fixture
def _fresh_plans():
    with fresh_plans():
        yield


@pytest.fixture
def small_tiles(monkeypatch):
    """Only 32 elements fit on chip, so that a small input is cut as a large one would be."""
    monkeypatch.setattr(tiling, "_MOST_THREADS", 1)
    monkeypatch.setattr(tiling, "_THREADS_IF_SPLIT", 32)


def too_long(norm, layout, fill=torch.randn):
    """Statistics that span several parts, even of `small_tiles`."""
    over_channels = norm.name in ("layer-of-channels", "l2")
    length = 600 if (layout == "last") == over_channels else 300
    return laid_out(fill((1, length, 2) if over_channels else (1, 2, length)), layout)


@pytest.mark.sampled
@each()
@each_layout
def test_statistics_too_long_for_the_chip(norm, layout):
    over_channels = norm.name in ("layer-of-channels", "l2")
    x = torch.randn((1, 16_402, 2) if over_channels else (1, 2, 16_401)) + 1e4
    check(norm, laid_out(x, layout), torch.rand(1, *x.shape[1:]) < 0.9)


@pytest.mark.sampled
@each()
@each_layout
@pytest.mark.usefixtures("small_tiles")
def test_parts_with_every_mask(norm, layout):
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.float16])
    for kind, dtype in zip(["none", "left", "channels", "holes"], dtypes, strict=False):
        x = too_long(norm, layout).to(dtype)
        check(norm, x, make_mask(kind, x.shape))


@each(CHANNEL_NORMS[1:] + ROW_NORMS)
@pytest.mark.usefixtures("small_tiles")
def test_parts_of_very_different_sizes(norm):
    x = too_long(norm, "first")
    check(norm, x * torch.logspace(-30, 30, x.numel()).view(x.shape))


@each(CENTRED)
@pytest.mark.parametrize("value", [-12345.678, 3e38])
@pytest.mark.usefixtures("small_tiles")
def test_constant_parts_give_exactly_the_bias(norm, value):
    x = too_long(norm, "first", lambda shape: torch.full(shape, value))
    weight, bias = norm.parameters(x)
    assert (norm.call(x, weight, bias, None).movedim(norm.parameter_dim, -1) == bias).all()


@each(SOFTMAXES)
@pytest.mark.usefixtures("small_tiles")
def test_parts_and_rows_of_minus_infinity(norm):
    x, grad = torch.randn(2, 1, 3, 1500)
    mask = torch.arange(1500) >= torch.tensor([0, 1100, 1500])[None, :, None]
    grad[0, 1] *= mask[0, 1]
    filled = run(norm, x.masked_fill(~mask, -torch.inf), None, None, None, grad)
    assert_close(filled, run(norm, x, None, None, mask, grad))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("layer", (1, 1100, 120)), ("layer", (1, 20_000, 3)), ("batch", (1100, 2, 3))],
)
def test_parameter_gradients_over_many_tiles(name, shape, monkeypatch):
    monkeypatch.setattr(plan, "_multiprocessors", lambda device: 1)  # so that programs loop
    x = torch.randn(shape)
    check(BY_NAME[name], x, grad=torch.full_like(x, 0.1))  # equal terms round with a bias


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (2, 0, 4, 3, 1)], ids=str)
def test_every_way_to_broadcast_a_mask(order):
    x = permuted(torch.randn(2, 3, 2, 2, 3), order)
    for shape in itertools.product(*((1, size) for size in x.shape)):
        mask = torch.rand(shape) < 0.7
        wanted = x.masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num()
        assert_close(F.softmax(x, -1, mask=mask), wanted)


@pytest.mark.parametrize("shape", [(4, 1, 1, 9), (4, 1, 9, 9), (1, 1, 9, 9)], ids=str)
def test_an_attention_mask_is_not_copied(shape):
    operands = Operands(torch.empty(4, 8, 9, 9), torch.ones(shape, dtype=torch.bool))
    assert not Plan(Spec(SOFTMAX, (3,)), operands, "triton").copies


@each([BY_NAME[name] for name in ("batch", "layer", "softmax")])
def test_more_programs_than_one_launch_takes(norm, monkeypatch):
    monkeypatch.setattr(launch, "MOST_PROGRAMS", 2)
    check(norm, torch.randn(1, 6, 2000))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2**19 + 2, 4096), 1), ((2**31 + 2048, 2), 1), ((2**16 + 2, 256, 128), 1)],
    ids=["rows", "lines", "strips"],
)
def test_offsets_past_32_bits(shape, dim, monkeypatch):
    """Only the last program runs, so only the memory of its tile is ever touched."""

    def last_program(names, scratch, calls, device):
        ((kernel, programs, warps, config, *_),) = calls
        return lambda tensors: kernel[(1,)](
            programs - 1,
            encoded(config),
            Pointers(**dict(zip(names, tensors, strict=True))),
            num_warps=warps,
        )

    if torch.get_default_device().type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 5 * math.prod(shape):
            pytest.skip("needs more memory than this GPU has free")
    monkeypatch.setattr(plan, "launcher", last_program)
    x = torch.empty(shape, dtype=torch.bfloat16)
    assert x.numel() > 2**31
    end = x[-max(4096 // math.prod(shape[1:]), 1) :].normal_()
    corner = (-1, slice(None), -1)[: x.dim()]
    assert_close(F.softmax(x, dim)[corner], end.softmax(dim)[corner])
