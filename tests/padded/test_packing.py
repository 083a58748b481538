"""Under `exact`, work is done on valid positions only, and nothing else changes."""

import copy
import gc
import pickle
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import isonorm
from isonorm import PaddedTensor
from isonorm._padded.exact.packing import attention, layout
from isonorm._padded.exact.packing.tensor import PackedTensor

from . import architectures, models
from .cases import CASES
from .cases.parts import draw
from .models import Call, clips
from .oracle import assert_close, assert_gradients_close, assert_matches_unpadded, gradients
from .packing import packing
from .test_exact import exact_case


def packed(x):
    x = x.clone()
    assert type(x) is not PaddedTensor
    return x


def exact_on_packed(function, *children):
    return isonorm.exact(Call(lambda x: function(packed(x)), *children))


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_every_rule_holds_for_a_packed_operand(name, way):
    k, case = CASES[name]
    for count in 4, 1:
        samples = draw(k, count, len(name))
        model, parameters = exact_case(lambda x, p: case(packed(x), p), samples)
        assert_matches_unpadded(model, samples, range(1, k + 1), parameters, rtol=1e-9)


@pytest.mark.parametrize("name", models.MODELS)
@pytest.mark.parametrize("wrap", [lambda model: model, isonorm.convert], ids=["torch", "converted"])
def test_training_is_as_on_the_padded_batch(name, wrap, way):
    model, samples, dims = models.build(name)
    for module in model.modules():
        for rate in {"p", "dropout"} & {k for k, v in vars(module).items() if type(v) is float}:
            setattr(module, rate, 0.0)

    def step(model):
        output = isonorm.exact(model)(isonorm.pad(samples, dims))
        output = output.filled() if isinstance(output, PaddedTensor) else output
        return output, gradients([output], list(model.parameters())), model.state_dict()

    model = wrap(model.train())
    with packing("never"):
        expected = step(copy.deepcopy(model))
    actual = step(model)
    assert_close(actual[0], expected[0], 1e-9)
    assert_gradients_close(actual[1], expected[1], 1e-7)
    torch.testing.assert_close(actual[2], expected[2])


def products_of(forward):
    """The multiply-adds of all matrix products and convolutions, forward and backward."""
    with FlopCounterMode(display=False) as counter:
        forward().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["BERT", "Llama", "GPT-2", "wav2vec2", "ResNet"])
def test_no_product_is_computed_on_padding(name, joined):
    model, samples, dims = architectures.build(name)

    def loss(x):
        return architectures.call(name, model, x).sum()

    alone = sum(products_of(lambda x=x: loss(x[None])) for x in samples)
    isonorm.exact(model)
    assert products_of(lambda: loss(isonorm.pad(samples, dims))) <= 1.001 * alone


@pytest.mark.parametrize(
    ("name", "times"),
    [("conformer", 1), ("transformer", 1), ("resnet", 0), ("ecapa", 0)],
)
def test_a_model_stays_packed_until_it_returns(name, times, joined, monkeypatch):
    model, samples, dims = models.build(name)
    spread = mock.Mock(wraps=layout._spread)
    monkeypatch.setattr(layout, "_spread", spread)
    isonorm.exact(model.train())(isonorm.pad(samples, dims))
    assert spread.call_count == times


def is_packed_after(layer, lengths, shape=()):
    seen = []
    model = Call(lambda x: seen.append(type(layer(x))), layer)
    with torch.no_grad():
        isonorm.exact(model)(isonorm.pad([torch.ones(n, *shape) for n in lengths]))
    return seen == [PackedTensor]


def test_the_sizes_decide():
    layer = nn.Linear(384, 384)
    assert is_packed_after(layer, [128, *[40] * 15], (384,))
    assert not is_packed_after(layer, [128, *[126] * 15], (384,))
    assert not is_packed_after(layer, [12, 3, 5], (384,))


@pytest.mark.parametrize("name", ["attention", "convolution"])
def test_many_short_samples_take_no_loop(name):
    linear, conv = nn.Linear(64, 64), nn.Conv1d(64, 64, 3)

    def forward(x):
        x = linear(x)
        return conv(x.mT) if name == "convolution" else F.scaled_dot_product_attention(x, x, x)

    batch = isonorm.pad([torch.ones(n, 64) for n in [16, 3, 4, 5] * 200])
    with torch.profiler.profile(acc_events=True) as profile:
        isonorm.exact(Call(forward))(batch)
    calls = [event.name for event in profile.events()]
    assert calls.count("aten::conv1d") + calls.count("aten::scaled_dot_product_attention") == 1


def test_saved_activations_shrink():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    batch = isonorm.pad([torch.randn(n, 256) for n in [96, *[30] * 15]])

    def saved_bytes(x):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            _ = layer(x)
        return sum(sizes.values()) - sum(p.nbytes for p in layer.parameters())

    stock = saved_bytes(batch.filled())
    isonorm.exact(layer)
    assert saved_bytes(batch) < 0.4 * stock


# Each takes (1, 4, T) or (1, T, 4), and gives one of the two.
STEPS = [
    lambda x: x.mT,
    lambda x: x.mT.contiguous(),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: x.contiguous(),
    lambda x: x.clone(),
    lambda x: x[:, None].squeeze(1),
    lambda x: x.reshape(-1, x.shape[-1]).view(x.shape),
    lambda x: x.to(torch.float64),
    lambda x: F.dropout(x, training=False),
    lambda x: x * 2,
    lambda x: torch.ones(1, 1, 1, dtype=x.dtype) + x,
    lambda x: x.mul_(-0.5),
    lambda x: x.add_(x.sum(1, keepdim=True).tanh()),
    lambda x: x.add_(x.mean(2, keepdim=True)),
    lambda x: (x[:, 1:].neg_(), x)[1],
    lambda x: (x[..., :2].add_(1), x)[1],
    lambda x: (x.flip(1), x)[1],
    lambda x: x.softmax(-1) + 0,
]


@pytest.mark.parametrize("seed", [0, *[pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3)]])
def test_views_and_writes_in_any_order(seed, way):
    """Every tensor on the way is returned, so a write that is lost or goes too far shows."""
    draws, padded_runs = random.Random(seed), 0
    for _ in range(300 if seed else 25):
        program = [(draws.choice(STEPS), draws.randrange(n + 1)) for n in range(7)]

        def forward(x, program=program):
            tensors = [x.clone()]
            for step, source in program:
                tensors.append(step(tensors[source]))
            return [x * 1 for x in tensors]

        def run(forward=forward):
            model = isonorm.exact(Call(forward))
            assert_matches_unpadded(model, clips((9, 5, 6)), (1,), [], rtol=1e-9)

        try:
            with packing("never"):
                run()
        except RuntimeError:  # torch or `exact` refuses it
            continue
        padded_runs += 1
        run()
    assert padded_runs > 10


def test_outputs_are_padded_tensors_with_the_strides_and_the_aliases_of_the_batch(way):
    conv = nn.Conv1d(4, 6, 3).double()

    def forward(x):
        y = conv(x)
        return y, y.mT, y.mT.exp(), F.linear(y.mT, conv.weight[..., 0].T), y[:, 2:4]

    batch = isonorm.as_padded(F.pad(isonorm.pad(clips(), 1).filled(), (0, 3)), [9, 4, 6], dim=2)
    model, stock = isonorm.exact(Call(forward)), forward(batch.filled())
    outputs = model(batch)
    assert [(type(y), y.shape, y.stride()) for y in outputs] == [
        (PaddedTensor, y.shape, y.stride()) for y in stock
    ]
    outputs[1].fill_(3)
    assert all((sample == 3).all() for sample in outputs[4].unpad())
    assert pickle.loads(pickle.dumps(outputs[2].detach())).lengths.tolist() == [7, 2, 4]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.lengths,
        lambda x: x.unpad()[1],
        lambda x: x.filled(),
        lambda x: x.packed()[0],
        lambda x: torch.tensor([isinstance(x, PaddedTensor), x.requires_grad, x.is_contiguous()]),
        lambda x: torch.tensor(len(repr(x))),
        lambda x: copy.deepcopy(x.detach()).filled(),
    ],
)
def test_a_hook_can_use_it_as_a_padded_tensor(use, joined):
    model, seen = isonorm.exact(nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh()).double()), []
    model[0].register_forward_hook(lambda module, args, output: seen.append(use(output)))
    model(isonorm.pad(clips(), 1))
    with packing("never"):
        model(isonorm.pad(clips(), 1))
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("transposes", [False, True])
def test_an_image_stays_packed_as_a_sequence(transposes, way):
    def forward(x):
        tokens = (x.mT if transposes else x).flatten(2).mT
        assert transposes or type(tokens) is not PaddedTensor
        return tokens * 2, (tokens + 1).mT.reshape(x.shape).sin()

    samples = [torch.randn(4, h, w, dtype=torch.float64) for h, w in [(3, 3), (5, 5), (2, 2)]]
    assert_matches_unpadded(exact_on_packed(forward), samples, (1, 2), [], rtol=1e-9)


def test_dropout_of_channels_draws_for_each_sample(joined):
    batch = isonorm.pad([torch.ones(64, n) for n in (3, 5)], 1)
    kept = exact_on_packed(F.dropout1d)(batch).amax(-1)
    assert not torch.equal(kept[0], kept[1])


def test_an_empty_sample_is_not_packed(joined):
    model = isonorm.exact(nn.Conv1d(4, 2, 1).double())
    assert model(isonorm.pad(clips((5, 0, 2)), 1)).lengths.tolist() == [5, 0, 2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_intermediates_are_freed_at_once(mode, joined):
    def forward(x):
        y = packed(x)
        data = weakref.ref(y.contents.pieces[0])
        y = y.mT.exp()
        return y * (data() is None)

    gc.disable()
    try:
        with mode():
            assert isonorm.exact(Call(forward))(isonorm.pad(clips(), 1)).filled(1).all()
    finally:
        gc.enable()


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("kind", ["self", "cross", "other widths", "masks", "causal"])
def test_multi_head_attention(kind, need_weights, way):
    widths = {"kdim": 2, "vdim": 2} if kind == "other widths" else {}
    layer = nn.MultiheadAttention(4, 2, batch_first=True, **widths).double()
    nn.init.normal_(layer.in_proj_bias)

    def forward(x):
        x, options = x.mT, {"need_weights": need_weights}
        keys = x[:, 1:, :2] if widths else x[:, ::2] if kind == "cross" else x
        if kind in ("masks", "causal"):
            options["attn_mask"] = torch.ones(x.shape[1], x.shape[1]).triu(1) > 0
            options["is_causal"] = kind == "causal"
        if kind == "masks":
            options["key_padding_mask"] = x[..., 0] > x[:, :1, 0]
        return layer(x, keys, keys, **options)[: 1 + need_weights]

    assert_matches_unpadded(exact_on_packed(forward, layer), clips(), (1,), layer.parameters())


@pytest.mark.parametrize("is_causal", [False, True])
def test_what_the_variable_length_kernel_is_given(is_causal, joined, monkeypatch):
    """The kernel needs CUDA, so its documented contract stands in for it."""
    calls = []

    def kernel(q, k, v, q_offsets, k_offsets, longest_q, longest_k, *, scale, window_size):
        calls.append((q_offsets.dtype, longest_q, longest_k))
        parts = [
            x.split(o.diff().tolist())
            for x, o in zip((q, k, v), (q_offsets, k_offsets, k_offsets), strict=True)
        ]
        options = {"scale": scale, "is_causal": window_size == (-1, 0)}
        return torch.cat(
            [
                F.scaled_dot_product_attention(
                    *[x.transpose(0, 1) for x in own], **options
                ).transpose(0, 1)
                for own in zip(*parts, strict=True)
            ]
        )

    def forward(x):
        q = torch.cat([x, x.sin()], 1).mT.unflatten(-1, (4, 2)).transpose(1, 2)
        k = q[:, :2].cos()
        return F.scaled_dot_product_attention(
            q, k, -k, is_causal=is_causal, scale=0.3, enable_gqa=True
        )

    monkeypatch.setattr(attention, "varlen_kernel", lambda x, features: kernel)
    assert_matches_unpadded(exact_on_packed(forward), clips(), (1,), [], rtol=1e-9)
    assert calls == [(torch.int32, 9, 9)]


def test_a_convolution_with_several_channels_in_each_group(way):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=2)).double()
    samples = [torch.randn(3, h, w, dtype=torch.float64) for h, w in [(5, 7), (6, 4), (8, 5)]]
    assert_matches_unpadded(isonorm.exact(model), samples, (1, 2), model.parameters(), rtol=1e-9)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_convolutions_of_any_shape(k, way):
    draws = random.Random(k)
    for _ in range(12):
        size, stride, margin, dilation = (
            [draws.randint(a, 3) for _ in range(k)] for a in (1, 1, 0, 1)
        )
        if draws.random() < 0.25:
            stride, margin = 1, "same"
        kind = getattr(nn, f"Conv{k}d")
        conv = kind(2, 4, size, stride, margin, dilation, groups=draws.choice([1, 2])).double()
        first = draws.randint(1, k)
        dims = range(first, draws.randint(first, k) + 1)
        samples = [
            torch.randn(
                2, *[draws.randint(7, 10) if d in dims else 7 for d in range(1, k + 1)]
            ).double()
            for _ in range(3)
        ]
        assert_matches_unpadded(isonorm.exact(conv), samples, dims, conv.parameters(), rtol=1e-9)
        with torch.no_grad():
            for output, x in zip(conv(isonorm.pad(samples, dims)).unpad(), samples, strict=True):
                assert_close(output, conv(x[None]), 1e-9)


def test_autocast(way):
    model, samples, dims = models.build("transformer", torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = isonorm.exact(model.eval())(isonorm.pad(samples, dims)).unpad()
        for output, x in zip(outputs, samples, strict=True):
            assert_close(output, model(x[None]), 3e-2)
