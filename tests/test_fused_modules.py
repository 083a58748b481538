"""The fused steps with the rest of torch: modules, errors, autograd, compilers and padding."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import isonorm
from isonorm import functional as ours

from .support.inputs import make_mask
from .support.steps import CALLS, assert_near, check_steps, formula, leaves, operands_for

SHAPE = 3, 6, 5, 7
EVERYTHING = dict.fromkeys(["residual", "scale", "shift", "gate"], "whole")
MIXED = EVERYTHING | {"scale": "sample", "shift": "sample"}
LAYERS = {
    "batch": lambda **options: isonorm.BatchNorm2d(6, **options),
    "instance": lambda **options: isonorm.InstanceNorm2d(6, affine=True, **options),
    "group": lambda **options: isonorm.GroupNorm(2, 6, **options),
    "layer-of-channels": lambda **options: isonorm.LayerNorm(6, dim=1, **options),
    "rms": lambda **options: isonorm.RMSNorm(7, 1e-5, **options),
}


@pytest.fixture
def reference():
    """For tests of what lies above the kernels, which would only wait for them to compile."""
    with isonorm.use_backend("reference"):
        yield


@pytest.mark.parametrize(
    ("name", "build"),
    [*LAYERS.items(), ("batch", lambda **options: isonorm.SyncBatchNorm(6, **options))],
)
def test_modules_take_the_steps(reference, name, build):
    layer = pickle.loads(pickle.dumps(copy.deepcopy(build(activation=nn.SiLU()))))

    def call(x, weight, bias, activation, **steps):
        parameters = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        return torch.func.functional_call(layer, parameters, (x,), steps)

    operands, mask = operands_for(name, torch.randn(SHAPE), MIXED), make_mask("right", SHAPE)
    check_steps(name, operands, mask, call=call, activation="silu", return_residual=True)
    assert layer.state_dict().keys() == build().state_dict().keys()


def test_an_unbatched_instance_norm(reference):
    layer, (x, residual) = isonorm.InstanceNorm1d(2, activation="relu"), torch.randn(2, 2, 9)
    y, h = layer(x, lengths=5, residual=residual, scale=torch.ones(2, 1), return_residual=True)
    assert_close(h[:, :5], (x + residual)[:, :5])
    assert_close(y[:, :5], F.instance_norm(h[None, :, :5])[0].relu())


def test_running_statistics_are_those_of_the_stream(reference):
    layer, theirs, (x, residual) = isonorm.BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(2, 8, 4)
    assert_close(layer(x, residual=residual), theirs(x + residual))
    assert_close(layer.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", [isonorm.LayerNorm, isonorm.RMSNorm])
def test_a_weight_with_an_offset_starts_as_the_identity(reference, kind):
    layer, x = kind(8, weight_offset=1.0), torch.randn(3, 8)
    assert not layer.weight.any()
    assert "weight_offset=1.0" in repr(layer)
    nn.init.normal_(layer.weight)
    layer.reset_parameters()
    assert_close(layer(x), kind(8)(x))


def test_an_activation_with_parameters_is_trained(reference):
    layer = isonorm.GroupNorm(2, 4, activation=nn.PReLU()).double()
    layer(torch.randn(2, 4, 5).double()).sum().backward()
    assert dict(layer.named_parameters())["activation.weight"].grad != 0


def test_a_subclass_keeps_attributes_of_the_same_names(reference):
    class Own(isonorm.LayerNorm):
        def __init__(self):
            super().__init__(8)
            self.activation, self.dim = nn.Tanh(), 8

        def forward(self, x):
            return self.activation(super().forward(x))

    x = torch.randn(3, 8)
    assert_close(Own()(x), F.layer_norm(x, (8,)).tanh())


def test_the_transformers_fast_path_does_not_skip_an_option(reference):
    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    block.norm1 = isonorm.LayerNorm(8, activation="tanh", dim=-1)
    block.norm2 = isonorm.LayerNorm(8, weight_offset=1.0)
    encoder, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    wanted = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_close(encoder(x, src_key_padding_mask=padding)[~padding], wanted[~padding])


def test_fx_keeps_the_steps(reference):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = isonorm.RMSNorm(8, activation="silu")

        def forward(self, x, other):
            return self.norm(x, residual=other, gate=other, return_residual=True)

    block, inputs = Block(), torch.randn(2, 3, 8)
    assert_close(torch.fx.symbolic_trace(block)(*inputs), block(*inputs))


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ({"residual": torch.ones(1, 4, 5)}, ValueError, r"residual must have the input's shape"),
        ({"gate": torch.ones(2, 4, 1)}, ValueError, r"gate must have .* got \(2, 4, 1\)"),
        ({"scale": torch.ones(2, 4)}, ValueError, r"scale\[:, :, None\]"),
        ({"shift": torch.ones(2, 3, 1)}, ValueError, "any size may be 1"),
        ({"shift": torch.ones(2, 4, 5).double()}, ValueError, "shift must be torch.float32"),
        ({"gate": torch.ones(2, 4, 5, device="meta")}, ValueError, "device"),
        ({"scale": 2.0}, TypeError, "scale must be a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_operand_is_refused_before_anything_changes(steps, error, message):
    layer = isonorm.BatchNorm1d(4)
    with pytest.raises(error, match=message):
        layer(torch.randn(2, 4, 5), **steps)
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)


def test_bad_options_are_refused():
    x = torch.randn(2, 4, 5)
    with pytest.raises(ValueError, match=r"one of relu, .* got 'swish'"):
        isonorm.GroupNorm(2, 4, activation="swish")
    with pytest.raises(TypeError, match="as an instance"):
        ours.group_norm(x, 2, activation=nn.SiLU)
    with pytest.raises(ValueError, match=r"from dim=1 on: got \(5,\)"):
        ours.layer_norm(x, (5,), dim=1)
    with pytest.raises(IndexError):
        ours.rms_norm(x, (5,), dim=3)
    with pytest.raises(ValueError, match="finite"):
        isonorm.RMSNorm(4, weight_offset=torch.nan)


def test_a_mask_may_lack_the_normalized_dimensions(reference):
    x, mask = torch.randn(2, 4, 5), torch.rand(2, 5) < 0.5
    assert_close(
        ours.layer_norm(x, (4,), dim=1, mask=mask), ours.layer_norm(x.mT, (4,), mask=mask).mT
    )


@pytest.mark.parametrize(
    ("steps", "whole"), [({}, 1), ({"residual": "whole"}, 1), (EVERYTHING, 4), (MIXED, 2)], ids=str
)
def test_only_the_operands_are_saved(steps, whole):
    operands, sizes = leaves(operands_for("group", torch.randn(SHAPE), steps)), []
    with (
        isonorm.use_backend("fallback"),
        torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape) or t, lambda t: t),
    ):
        CALLS["group"](**operands, activation="gelu")
    assert sizes.count(SHAPE) == whole


@pytest.mark.parametrize("name", ["group", "layer"])
def test_no_two_gradients_share_memory(name):
    operands = leaves(operands_for(name, torch.randn(SHAPE), {"shift": "shared"}))
    with isonorm.use_backend("fallback"):
        CALLS[name](**operands).sum().backward()
    assert len({t.grad.untyped_storage().data_ptr() for t in operands.values()}) == len(operands)


def test_a_leaky_relus_slope_may_be_symbolic(reference):
    layer, x = isonorm.LayerNorm(8, activation=nn.LeakyReLU(0.2)), torch.randn(3, 8)
    assert_close(torch.compile(layer, backend="eager", dynamic=True, fullgraph=True)(x), layer(x))


def second_derivatives(function, operands):
    tensors = [t for t in operands.values() if t is not None]
    y, h = function(operands)
    first = torch.autograd.grad((y * y + h * y).sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in first), tensors)


@pytest.mark.parametrize("name", ["batch", "eval-batch", "group", "rms"])
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_higher_derivatives(name, compiles):
    operands, mask = operands_for(name, torch.randn(SHAPE), MIXED), make_mask("right", SHAPE)

    def call(t):
        return CALLS[name](**t, mask=mask, activation="silu", return_residual=True)

    torch.compiler.reset()
    with isonorm.use_backend("fallback"):
        function = torch.compile(call, backend="eager", fullgraph=True) if compiles else call
        got = second_derivatives(function, leaves(operands))
    wanted = second_derivatives(
        lambda t: formula(name, mask.expand(SHAPE), t, "silu"),
        leaves(operands, torch.Tensor.double),
    )
    for grad, exact in zip(got, wanted, strict=True):
        assert_near("a second derivative", grad, exact)


@pytest.mark.parametrize("name", ["group", "layer"])
def test_forward_mode_and_vmap(name):
    operands = operands_for(name, torch.randn(SHAPE, dtype=torch.float64), MIXED)
    tangents = {key: torch.randn_like(t) for key, t in operands.items()}
    valid = torch.ones(SHAPE, dtype=torch.bool)

    def call(t):
        return CALLS[name](**t, activation="gelu", return_residual=True)

    wanted = torch.func.jvp(lambda t: formula(name, valid, t, "gelu"), (operands,), (tangents,))
    assert_close(torch.func.jvp(call, (operands,), (tangents,)), wanted)
    gates = torch.stack([tangents["gate"], operands["gate"]])
    assert_close(
        torch.vmap(lambda gate: call(operands | {"gate": gate})[0])(gates)[1], wanted[0][0]
    )


@pytest.mark.parametrize(
    "backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ["group", pytest.param("rms", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "steps", [EVERYTHING, pytest.param(MIXED, marks=pytest.mark.slow)], ids=["whole", "mixed"]
)
def test_compiled(name, steps, backend_name):
    torch.compiler.reset()
    call = torch.compile(CALLS[name], backend=backend_name, fullgraph=True, dynamic=True)
    for shape in SHAPE, (4, 6, 9, 7):
        operands, mask = operands_for(name, torch.randn(shape), steps), make_mask("right", shape)
        check_steps(name, operands, mask, call=call, activation="silu", return_residual=True)


def test_autocast_mixes_dtypes():
    """A linear layer's result is narrow, and the stream beside it stays float32."""
    linear, stream = nn.Linear(8, 8), torch.randn(3, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), isonorm.use_backend("fallback"):
        x = linear(stream)
        y, h = ours.rms_norm(x, (8,), residual=stream, return_residual=True)
        gated = ours.layer_norm(stream, (8,), gate=x, scale=x[:1], activation="silu")
        for _ in range(2):
            assert_close(ours.rms_norm(stream, (8,), residual=x, return_residual=True)[1], h)
    assert_close(h, x + stream)
    assert_close(y, F.rms_norm(h, (8,)).bfloat16())
    assert_close(gated, F.layer_norm(stream, (8,)) * x[:1].float() * F.silu(x.float()))


@pytest.mark.parametrize("padded", ["x", "residual", "x residual gate"])
@pytest.mark.parametrize("name", ["group", "layer-of-channels"])
def test_padded_tensors(reference, name, padded):
    lengths = torch.tensor([9, 4, 6])
    operands = operands_for(name, torch.randn(3, 6, 9), MIXED)
    mask = torch.arange(9) < lengths.view(3, 1, 1)

    def call(x, mask, **options):
        options["x"] = x
        options |= {key: isonorm.as_padded(options[key], lengths, dim=2) for key in padded.split()}
        outputs = CALLS[name](**options)
        assert all(torch.equal(t.lengths, lengths) for t in outputs)
        return tuple(t.filled() for t in outputs)

    check_steps(name, operands, mask, call=call, activation="silu", return_residual=True)


def test_operands_of_other_lengths_are_refused():
    x, other = (
        isonorm.as_padded(torch.randn(2, 4, 9), lengths, dim=2) for lengths in ([9, 4], [4, 9])
    )
    with pytest.raises(ValueError, match=r"(?s)input's shape.*Sample 0 of the batch"):
        ours.group_norm(x, 2, residual=other)


@pytest.mark.parametrize("name", LAYERS)
def test_an_activation_can_be_set_later(name, reference):
    layer, x = LAYERS[name](), torch.randn(SHAPE)
    plain = layer(x)
    for activation, wanted in (nn.Tanh(), plain.tanh()), ("relu", plain.relu()), (None, plain):
        layer.activation = activation
        assert_close(pickle.loads(pickle.dumps(layer))(x), wanted)
    with pytest.raises(ValueError, match="activation must be one of"):
        layer.activation = "rleu"


def test_row_options_can_be_set_later_but_a_stored_output_is_none(reference):
    layer, x = isonorm.convert(nn.LayerNorm(6)), torch.randn(SHAPE)
    layer.dim, layer.weight_offset, layer.activation = 1, 1.0, x
    assert_close(layer(x), 2 * F.layer_norm(x.movedim(1, -1), [6]).movedim(-1, 1))


def test_a_weight_offset_needs_a_weight():
    for call in (
        lambda: isonorm.RMSNorm(4, elementwise_affine=False, weight_offset=1.0),
        lambda: setattr(isonorm.LayerNorm(4, elementwise_affine=False), "weight_offset", 1.0),
        lambda: ours.rms_norm(torch.ones(4), [4], weight_offset=1.0),
    ):
        with pytest.raises(ValueError, match=r"got 1\.0 without one"):
            call()


def test_torchs_tools_do_not_drop_an_activation():
    def tools(**options):
        model = nn.Sequential(nn.Conv2d(6, 6, 1), isonorm.BatchNorm2d(6, **options)).eval()
        yield lambda: nn.utils.fuse_conv_bn_eval(*model)
        yield lambda: nn.SyncBatchNorm.convert_sync_batchnorm(model)[1]

    for tool in tools(activation="relu"):
        with pytest.raises(ValueError, match="would drop"):
            tool()
    assert [type(tool()) for tool in tools()] == [nn.Conv2d, nn.SyncBatchNorm]


def test_tools_that_rebuild_nothing_take_a_layer_with_an_activation():
    model = nn.Sequential(isonorm.BatchNorm1d(6, activation="relu"), nn.Linear(6, 2)).eval()
    x = torch.randn(3, 6)
    assert dict(inspect.getmembers(model[0]))["activation"] == "relu"
    assert_close(torch.jit.trace(model, x)(x), model(x))
    torch.ao.quantization.propagate_qconfig_(model, {})
    with pytest.raises(ValueError, match="would drop"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)


@pytest.mark.parametrize("duplicate", [lambda layer: layer, copy.deepcopy])
def test_the_eps_of_a_layer_with_an_activation_can_be_changed(reference, duplicate):
    layer, x = isonorm.convert(nn.BatchNorm1d(6, eps=3.0)).eval(), torch.randn(3, 6)
    layer.activation = "relu"
    layer = duplicate(layer)
    compiled = torch.compile(lambda x: (layer(x), x + layer.eps), backend="eager", fullgraph=True)
    for eps in 3.0, 8.0:
        expected = x.relu() / (1 + eps) ** 0.5
        assert_close((layer(x), *compiled(x)), (expected, expected, x + eps))
        assert f"eps={eps}" in repr(layer)
        vars(layer).update(eps=8.0)
    with pytest.raises(ValueError, match="would drop"):
        nn.utils.fuse_conv_bn_eval(nn.Conv1d(6, 6, 1).eval(), layer)


def test_compiled_code_may_set_eps(reference):
    layer, x = isonorm.BatchNorm1d(6).eval(), torch.randn(3, 6)

    @torch.compile(backend="eager", fullgraph=True)
    def step(x):
        layer.eps = 3.0
        return layer(x)

    assert_close(step(x), x / 2)
