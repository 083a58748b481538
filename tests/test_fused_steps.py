"""The steps around a norm, on every backend, against their formula in float64."""

import itertools

import pytest
import torch
from torch import nn

import isonorm
from isonorm import functional as ours

from .support.inputs import laid_out, make_mask, threads, with_gaps
from .support.oracle import BOUNDS, assert_within
from .support.steps import ACTIVATIONS, CALLS, check_steps, operands_for

SHAPE = 3, 6, 5, 7
EVERYTHING = dict.fromkeys(["residual", "scale", "shift", "gate"], "whole")
FILM = {"scale": "sample", "shift": "sample"}
each_layout = pytest.mark.parametrize("layout", ["first", "last"])
each_norm = pytest.mark.parametrize("name", CALLS)


def compiling(value):
    return pytest.param(value, marks=pytest.mark.compiles)


def inputs(name, steps, layout="first", shape=SHAPE, dtype=torch.float32, operand_dtype=None):
    return operands_for(name, laid_out(torch.randn(shape).to(dtype), layout), steps, operand_dtype)


@each_norm
@each_layout
@pytest.mark.parametrize("mask", ["right", "elements"])
@pytest.mark.sampled
def test_all_steps_at_once(backend, name, layout, mask):
    operands = inputs(name, EVERYTHING, layout)
    check_steps(name, operands, make_mask(mask, SHAPE), activation="silu", return_residual=True)


@pytest.mark.parametrize("name", [compiling(name) if "batch" in name else name for name in CALLS])
@each_layout
@pytest.mark.parametrize("extent", ["sample", "shared", "number", compiling("position")])
@pytest.mark.sampled
def test_broadcast_operands(backend, name, layout, extent):
    """The second sample is all padding, so its own scale and shift are NaN."""
    mask = make_mask("holes", SHAPE)
    mask[1] = False
    check_steps(name, inputs(name, {"scale": extent, "shift": extent}, layout), mask)


@pytest.mark.slow
@each_norm
@each_layout
@pytest.mark.parametrize("mask", ["none", "channels"])
@pytest.mark.parametrize(
    ("steps", "activation"),
    [
        ({}, "relu"),
        ({"residual": "whole"}, None),
        ({"shift": "whole"}, None),
        ({"shift": "whole"}, "relu"),
        ({"gate": "whole"}, None),
        (FILM, "silu"),
        ({"scale": "sample", "shift": "whole"}, "gelu"),
        ({"scale": "whole", "shift": "sample"}, "tanh"),
        ({"shift": "sample"}, "relu"),
    ],
    ids=str,
)
def test_combinations(backend, name, layout, mask, steps, activation):
    check_steps(name, inputs(name, steps, layout), make_mask(mask, SHAPE), activation=activation)


@pytest.mark.parametrize(
    "activation", [name if name in ("relu", "gelu") else compiling(name) for name in ACTIVATIONS]
)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)]
)
@pytest.mark.sampled
def test_an_activation_over_its_whole_range(kernels, activation, dtype):
    """With a weight of 0 the bias is the activation's input, kinks and tails included."""
    tails = torch.logspace(-30, 30, 61)
    z = torch.cat([torch.arange(-160, 161) / 8, torch.randn(500) * 3, tails, -tails]).to(dtype)
    z.requires_grad_()
    x = torch.randn(2, len(z), 3, dtype=dtype)
    y = ours.instance_norm(x, weight=torch.zeros_like(z), bias=z, activation=activation)[0, :, 0]
    wide = z.detach().double().requires_grad_()
    wanted = ACTIVATIONS[activation](wide)
    size = wanted.detach().abs()
    is_relative = activation == "tanh"
    assert_within(
        "f", y, wanted.detach(), size if is_relative else size.clamp_min(1), BOUNDS[dtype][0]
    )
    grads = (torch.autograd.grad(out.sum(), leaf)[0] for out, leaf in ((y, z), (wanted, wide)))
    assert_within("its derivative", *grads, torch.ones(()), BOUNDS[dtype][1])


@pytest.mark.parametrize(
    "activation",
    [nn.LeakyReLU(0.2, inplace=True), nn.GELU("tanh"), nn.ELU(inplace=True), torch.cos],
    ids=["leaky", "gelu", "elu", "cos"],
)
@pytest.mark.parametrize("steps", [{}, {"gate": "whole"}], ids=str)
@pytest.mark.sampled
@pytest.mark.compiles
def test_a_module_or_any_callable(backend, activation, steps):
    operands, mask = inputs("group", steps), make_mask("right", SHAPE)

    def call(x, activation, **options):
        return ours.group_norm(x, 2, activation=module, **options)

    module = activation
    check_steps("group", operands, mask, call=call, activation=lambda z: module(z.clone()))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("rms", "first"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in itertools.product(
                ["batch", "group", "layer-of-channels"], ["first", "last"]
            )
        ),
    ],
)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("operand_dtype", [None, torch.float32])
@pytest.mark.compiles
def test_narrow_input(backend, name, layout, dtype, operand_dtype):
    operands = inputs(name, EVERYTHING, layout, dtype=dtype, operand_dtype=operand_dtype)
    check_steps(name, operands, make_mask("right", SHAPE), activation="silu", return_residual=True)


@pytest.mark.parametrize("name", ["group", "eval-batch", "rms"])
@pytest.mark.parametrize("wanted", [None, "x", "residual", "weight", "scale", "shift", "gate"])
@pytest.mark.sampled
@pytest.mark.compiles
def test_one_gradient_alone(backend, name, wanted):
    operands = inputs(name, EVERYTHING)
    frozen = operands.keys() - {wanted}
    check_steps(name, operands, make_mask("right", SHAPE), frozen=frozen, activation="silu")


@pytest.mark.parametrize("name", ["group", "layer"])
def test_operands_in_other_layouts(backend, name):
    operands = inputs(name, EVERYTHING)
    operands |= {"residual": laid_out(operands["residual"], "last")}
    given = {key: with_gaps(operands[key]) for key in ("x", "gate")}

    def call(x, gate, **options):
        x, gate = (given[key].detach().copy_(t) for key, t in (("x", x), ("gate", gate)))
        return CALLS[name](x, gate=gate, **options)

    mask = make_mask("right", SHAPE)
    check_steps(name, operands, mask, call=call, activation="silu", return_residual=True)


def test_lengths(backend):
    lengths = torch.tensor([20, 0, 7])
    mask = torch.arange(20) < lengths.view(3, 1, 1)
    operands = inputs("group", EVERYTHING, shape=(3, 6, 20))
    check_steps("group", operands, mask, lengths=lengths, activation="silu", return_residual=True)


def test_the_stream_of_a_first_block(backend):
    check_steps("layer", inputs("layer", {}), make_mask("right", SHAPE), return_residual=True)


@pytest.mark.parametrize("name", ["rms", "layer-of-channels"])
@pytest.mark.parametrize("steps", [{}, FILM], ids=str)
def test_weight_offset(backend, name, steps):
    check_steps(name, inputs(name, steps), weight_offset=1.0)


@pytest.mark.compiles
def test_weight_offset_is_added_in_float32(backend):
    x, weight = torch.randn(4, 64).bfloat16(), torch.full((64,), 2.0**-9).bfloat16()
    y = ours.rms_norm(x, (64,), weight, weight_offset=1.0)
    assert torch.equal(y, ours.rms_norm(x, (64,), weight.float() + 1))
    assert not torch.equal(y, ours.rms_norm(x, (64,), weight + 1))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.compiles
@pytest.mark.sampled
def test_a_sample_on_any_dimension(backend, order):
    """As in a (T, N, C) input, whose samples take turns."""
    x = (
        torch.randn(5, 37, 20)
        .permute(order)
        .contiguous()
        .permute(torch.tensor(order).argsort().tolist())
    )
    operands = operands_for("rms", x, {})
    check_steps("rms", operands | {"scale": torch.randn(1, 37, 20), "shift": torch.randn(1, 1, 20)})


@pytest.mark.large
@pytest.mark.parametrize("steps", [EVERYTHING, FILM], ids=["whole", "film"])
@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        *(
            pytest.param(name, (4, 6, 9000), layout, marks=pytest.mark.compiles)
            for name, layout in itertools.product(["batch", "eval-batch"], ["first", "last"])
        ),
        ("group", (1, 6, 40_000), "first"),
        ("group", (2, 4, 20_000), "last"),
        ("group", (2, 320, 300), "last"),
        ("rms", (3, 100, 768), "first"),
        ("layer", (2, 4, 40_000), "first"),
        ("layer-of-channels", (3, 40, 1500), "first"),
    ],
)
def test_inputs_that_are_cut_in_parts(kernels, name, shape, layout, steps):
    with threads(3):
        operands, mask = inputs(name, steps, layout, shape), make_mask("holes", shape)
        options = {"activation": "silu", "return_residual": True} if "gate" in steps else {}
        check_steps(name, operands, mask, **options)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("dtype", [torch.float32, compiling(torch.bfloat16)], ids=str)
def test_a_sum_that_bypasses_the_cpu_cache(layout, dtype, tiny_cpu_cache):
    shape = 2, 36, 1028
    operands = inputs("group", {"residual": "whole"}, layout, shape, dtype)
    with threads(2), isonorm.use_backend("cpu"):
        check_steps("group", operands, make_mask("holes", shape), return_residual=True)
