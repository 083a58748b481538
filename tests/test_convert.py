"""convert and revert, on small modules and on real models."""

import copy
import itertools
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import isonorm

from .support.layers import LAYERS, has_counterpart


def every_layer():
    return nn.Sequential(*(spec.build(nn) for spec in LAYERS if has_counterpart(spec)))


def test_round_trip_keeps_every_object():
    model = every_layer()
    model[0].eval()
    before = [list(model), list(model.parameters()), list(model.buffers())]
    with warnings.catch_warnings(action="error"):
        for change, library in (
            (isonorm.convert, isonorm),
            (isonorm.convert, isonorm),
            (isonorm.revert, nn),
            (isonorm.revert, nn),
        ):
            assert change(model) is model
            assert all(type(layer) is getattr(library, type(layer).__name__) for layer in model)
            after = [list(model), list(model.parameters()), list(model.buffers())]
            assert [list(map(id, group)) for group in after] == [
                list(map(id, group)) for group in before
            ]
            assert [layer.training for layer in model[:2]] == [False, True]


def test_hooks_survive_and_can_be_removed():
    layer, x = nn.GroupNorm(2, 4), torch.randn(2, 4, 5)
    handle = layer.register_forward_hook(lambda module, args, output: output + 1)
    hooked = isonorm.convert(layer)(x, lengths=[5, 2])
    handle.remove()
    assert torch.equal(hooked, layer(x, lengths=[5, 2]) + 1)


@pytest.mark.parametrize(("library", "change"), [(nn, isonorm.convert), (isonorm, isonorm.revert)])
def test_a_subclass_is_left_alone_and_named(library, change):
    class Clamped(library.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).clamp(max=3)

    model = nn.ModuleDict({"plain": library.BatchNorm1d(4), "fused": Clamped(4)})
    with pytest.warns(UserWarning, match=r"class: fused \(Clamped\)\.$"):
        change(model)
    assert type(model.fused) is Clamped
    assert type(model.plain) is not library.BatchNorm1d


def test_lazy_parametrized_and_patched_layers_are_named():
    patched, parametrized = nn.LayerNorm(4), nn.LayerNorm(4)
    patched.forward = patched.forward
    nn.utils.parametrize.register_parametrization(parametrized, "weight", nn.Softplus())
    with pytest.warns(UserWarning, match=r"0 \(LazyBatchNorm1d\), 1 \(LayerNorm\), 2 \(Param"):
        isonorm.convert(nn.Sequential(nn.LazyBatchNorm1d(), patched, parametrized))


def test_training_follows_the_same_loss_curve(kernels):
    def train(model, convert_at):
        optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
        for index in range(60):
            if index == convert_at:  # with an optimizer that is already under way
                isonorm.convert(model)
            loss = nn.functional.nll_loss(model(x), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, model.eval()(x)

    model = nn.Sequential(
        *(nn.Conv1d(3, 8, 3, bias=False), nn.BatchNorm1d(8), nn.ReLU(inplace=True)),
        *(nn.Conv1d(8, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.InstanceNorm1d(8, affine=True)),
        *(nn.Softmax(1), nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, 16), nn.RMSNorm(16)),
        *(nn.Linear(16, 5), nn.LogSoftmax(1)),
    ).double()
    x, target = torch.randn(32, 3, 12, dtype=torch.float64), torch.randint(5, (32,))
    ours, theirs = train(copy.deepcopy(model), 3), train(model, None)
    assert_close(ours, theirs, rtol=1e-6, atol=1e-9)
    assert ours[0][-1] < ours[0][0] / 4


@pytest.mark.parametrize(
    ("loader", "name", "make_input"),
    [
        (
            "AutoModelForImageClassification",
            "microsoft/resnet-50",
            lambda: torch.randn(2, 3, 96, 96),
        ),
        ("AutoModelForCausalLM", "distilbert/distilgpt2", lambda: torch.randint(50_000, (2, 12))),
    ],
    ids=["resnet-50", "distilgpt2"],
)
@torch.no_grad()
def test_a_real_model_gives_the_same_logits(loader, name, make_input, kernels):
    model, x = getattr(transformers, loader).from_pretrained(name).eval(), make_input()
    wanted = model(x).logits
    isonorm.convert(model)
    assert sum(type(module).__module__.startswith("isonorm") for module in model.modules()) >= 13
    assert_close(model(x).logits, wanted, rtol=0, atol=1e-5 * wanted.abs().max())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_an_encoder_that_makes_nested_tensors():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    model.layers[0].register_forward_hook(lambda *_: None)  # takes it off its fused path
    x, padding = torch.randn(2, 4, 8), ~isonorm.lengths_to_mask([4, 2], 4)
    wanted = model(x, src_key_padding_mask=padding)
    assert_close(isonorm.convert(model)(x, src_key_padding_mask=padding), wanted)


@pytest.mark.parametrize("layer", [nn.LayerNorm(8), nn.RMSNorm(8), nn.Softmax(-1)], ids=repr)
def test_jagged_tensors(layer):
    x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=torch.jagged)
    assert_close(isonorm.convert(copy.deepcopy(layer))(x).values(), layer(x).values())


def layouts_of(shape, dtype):
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order, dtype=dtype).normal_()
        yield from (x, torch.stack([x, x], order[-1] + 1).select(order[-1] + 1, 0))
    if shape[0] == 1:  # a single (H, W, C) image, and a crop of one
        for margin in 0, 2:
            image = torch.randn(shape[2] + margin, shape[3] + margin, shape[1], dtype=dtype)
            yield image.permute(2, 0, 1)[None][:, :, margin:, margin:]
    yield torch.randn(1, *shape[1:], dtype=dtype).expand(shape)


TORCHS_LAYERS = {
    "batch1d": (lambda: nn.BatchNorm1d(4), (3, 4, 5)),
    "batch2d": (lambda: nn.BatchNorm2d(4), (3, 4, 5, 6)),
    "batch2d-eval": (lambda: nn.BatchNorm2d(4).eval(), (1, 4, 5, 6)),
    "gray": (lambda: nn.BatchNorm2d(1), (2, 1, 5, 5)),
    "gray-instance": (lambda: nn.InstanceNorm2d(1), (2, 1, 5, 5)),
    "pooled": (lambda: nn.RMSNorm([4, 1, 1]), (3, 4, 1, 1)),
    "instance": (lambda: nn.InstanceNorm2d(4, affine=True), (3, 4, 5, 6)),
    "unbatched": (lambda: nn.InstanceNorm1d(4), (4, 5)),
    "group1d": (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
    "group2d": (lambda: nn.GroupNorm(2, 4), (3, 4, 1, 6)),
    "layer": (lambda: nn.LayerNorm([4, 5]), (3, 4, 5)),
    "rms": (lambda: nn.RMSNorm(5), (3, 4, 5)),
    "softmax": (lambda: nn.Softmax(1), (3, 4, 5)),
    "log-softmax": (lambda: nn.LogSoftmax(-1), (3, 4, 5)),
}


@pytest.mark.parametrize("name", TORCHS_LAYERS)
def test_a_converted_layer_returns_torchs_strides(name):
    make, shape = TORCHS_LAYERS[name]
    theirs, ours = make(), isonorm.convert(make())
    with isonorm.use_backend("fallback"):
        for x in layouts_of(shape, torch.float32):
            y, wanted = ours(x), theirs(x)
            assert y.stride() == wanted.stride(), x.stride()
            assert_close(y, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_a_view_and_dropout_behind_a_converted_norm(compiler):
    norm, x = nn.LayerNorm(5), torch.randn(3, 5, 4).mT

    def block(x):
        return nn.functional.dropout(norm(x).view(12, 5))

    torch.manual_seed(0)
    wanted = block(x)
    isonorm.convert(norm)
    if compiler:
        block = torch.compile(block, backend=compiler, fullgraph=True, dynamic=True)
    torch.manual_seed(0)
    assert_close(block(x), wanted)


@pytest.mark.parametrize("name", ["instance", "rms"])
def test_an_input_that_torch_does_not_save_can_be_overwritten(name):
    make, shape = TORCHS_LAYERS[name]

    def gradient(layer, x):
        x = x.detach().requires_grad_()
        h = x.clone()
        h += layer(h)
        return torch.autograd.grad(h.square().sum(), x)

    ran = 0
    for x in itertools.islice(layouts_of(shape, torch.bfloat16), 0, 8, 2):
        try:
            wanted = gradient(make().bfloat16(), x)
        except RuntimeError:
            continue
        assert_close(gradient(isonorm.convert(make().bfloat16()), x), wanted, atol=0.2, rtol=0.05)
        ran += 1
    assert ran


def test_torchs_keyword_and_an_eps_that_only_torch_takes():
    model, x = nn.Sequential(nn.RMSNorm(4), nn.LayerNorm(4, eps=torch.inf)), torch.randn(3, 4)
    wanted = model[1](model[0](x=x))
    with pytest.warns(UserWarning, match=r"1 \(LayerNorm\)"):
        isonorm.convert(model)
    assert_close(model[1](model[0](x=x)), wanted)
