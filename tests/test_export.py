"""A call without a mask is exported as torch's own operator."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import isonorm

from .support.layers import LAYERS, each_layer


def operators(model, x):
    program = torch.export.export(model, (x,))
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


@each_layer([spec for spec in LAYERS if hasattr(nn, spec.name) and "Norm" in spec.name])
def test_the_graph_is_that_of_torchs_layer(spec):
    ours, x = spec.build().eval(), torch.randn(spec.shape)
    wanted = operators(isonorm.revert(nn.Sequential(spec.build().eval())), x)
    assert operators(ours, x) == wanted


@pytest.mark.parametrize("kind", [isonorm.Softmax, isonorm.LogSoftmax])
def test_a_softmax_of_nothing_but_minus_infinity(kind):
    layer, x = kind(-1), torch.tensor([[-torch.inf] * 3, [0.0, 1.0, -torch.inf]])
    assert any("softmax" in name for name in operators(layer, x))
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_options_are_exported_around_torchs_operator():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = isonorm.LayerNorm(4, dim=1, weight_offset=1.0, activation="silu")

        def forward(self, x):
            return self.norm(x, residual=x.cos(), scale=x[:, :, :1], return_residual=True)

    block, x = Block(), torch.randn(2, 4, 5)
    assert "aten.layer_norm.default" in operators(block, x)
    with isonorm.use_backend("reference"):
        wanted = block(x)
    assert_close(torch.export.export(block, (x,)).module()(x), wanted)


@pytest.mark.parametrize("has_stream", [False, True])
def test_a_narrow_layer_keeps_what_is_float32(has_stream):
    layer = isonorm.LayerNorm(8, weight_offset=1.0, dtype=torch.float16)
    x, steps = torch.randn(3, 8).half(), {"residual": torch.randn(3, 8) + 1e5} if has_stream else {}
    with isonorm.use_backend("reference"):
        wanted = layer(x, **steps)
    assert_close(torch.export.export(layer, (x,), steps).module()(x, **steps), wanted)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx_has_one_node_for_a_layer_norm_and_none_for_a_folded_batch_norm():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.LayerNorm(7))
    program = torch.onnx.export(
        isonorm.convert(model).eval(), (torch.randn(2, 4, 9),), verbose=False
    )
    assert [node.op_type for node in program.model.graph] == ["Conv", "Relu", "LayerNormalization"]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("lengths", [5, 3], [6, 3]),
        ("mask", [[1, 1, 1, 1, 0]] * 2, [[1, 1, 1, 1, -9]] * 2),
        ("offsets", [0, 1, 2], [0, 2, 1]),
    ],
)
def test_a_graph_without_assertions_still_refuses_bad_padding(name, good, bad):
    layer, x = isonorm.GroupNorm(2, 4).requires_grad_(False), torch.randn(2, 4, 5)
    x = x[..., 0].clone() if name == "offsets" else x
    traced = torch.jit.trace(lambda x, given: layer(x, **{name: given}), (x, torch.tensor(good)))
    assert_close(traced(x, torch.tensor(good)), layer(x, **{name: torch.tensor(good)}))
    with pytest.raises(RuntimeError, match="out of"):
        traced(x, torch.tensor(bad))
