"""Work and memory follow the valid positions."""

import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import isonorm
from benchmarks.harness import peak_bytes
from isonorm._padded import registry
from isonorm._padded.executors import costs

from . import architectures, models
from .conftest import WAYS
from .models import Call, clips
from .oracle import assert_close, assert_matches_unpadded


def products_of(forward):
    """The multiply-adds of all matrix products and convolutions, forward and backward."""
    with FlopCounterMode(display=False) as counter:
        forward().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["BERT", "Llama", "GPT-2", "wav2vec2", "ResNet"])
def test_no_product_is_computed_on_the_padding_of_large_samples(name, monkeypatch):
    monkeypatch.setattr(costs, "CPU", WAYS["the loop"])
    model, samples, dims = architectures.build(name)

    def loss(x):
        return architectures.call(name, model, x).sum()

    alone = sum(products_of(lambda x=x: loss(x[None])) for x in samples)
    isonorm.exact(model)
    assert products_of(lambda: loss(isonorm.pad(samples, dims))) <= 1.001 * alone


TABLE = torch.randn(2000, 256)
WITH_ONE_LONG_SAMPLE = {
    "the first position": lambda h: h[:, 0],
    "a table of positions": lambda h: h + TABLE[: h.shape[1]],
    "a scan": lambda h: h.cumsum(1),
    "a mean": lambda h: h.mean(1),
    "a convolution": lambda h: F.conv1d(h.mT, TABLE[:6].view(2, 256, 3), padding=1),
    "attention with a mask": lambda h: F.scaled_dot_product_attention(
        *[h[:, None]] * 3, torch.ones(h.shape[1], h.shape[1], dtype=torch.bool).tril()
    ),
}


@pytest.mark.parametrize("name", WITH_ONE_LONG_SAMPLE)
def test_one_long_sample_among_many_short_ones_takes_the_memory_of_the_loop(name):
    function = WITH_ONE_LONG_SAMPLE[name]
    samples = [torch.randn(2000 if n == 40 else 10, 256) for n in range(100)]
    model, batch = isonorm.exact(Call(function)), isonorm.pad(samples)
    loop = peak_bytes(lambda: [function(x[None]).clone() for x in samples])
    assert peak_bytes(lambda: model(batch)) < 1.5 * loop + 2 * sum(x.nbytes for x in samples)


def test_backward_through_unpad_allocates_in_proportion():
    def allocated(count):
        batch = isonorm.pad([torch.randn(1 + n % 7, 4) for n in range(count)]).requires_grad_()
        loss = torch.cat((batch * 2).unpad()).sum()
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            loss.backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert allocated(1000) < 12 * allocated(100)


@pytest.mark.parametrize("name", ["BERT", "Llama", "wav2vec2", "ResNet"])
def test_new_lengths_need_no_new_plan(name):
    model, samples, dims = architectures.build(name)
    isonorm.exact(model)
    registry.PLANS.clear()
    counts = []
    for cut in 0, 1, 2:
        model(isonorm.pad([x.narrow(dims[0], 0, x.shape[dims[0]] - cut) for x in samples], dims))
        counts.append(len(registry.PLANS))
    assert 0 < counts[0] == counts[2]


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


def test_outputs_are_views_of_each_other_where_they_are_alone():
    conv = nn.Conv1d(4, 6, 3).double()
    y, frames, some = isonorm.exact(Call(lambda x: (y := conv(x), y.mT, y[:, 2:4, 1:])))(
        isonorm.pad(clips(), 1)
    )
    frames.detach().fill_(3)
    assert all((sample == 3).all() for sample in (*y.unpad(), *some.unpad()))
    assert pickle.loads(pickle.dumps(frames.detach())).lengths.tolist() == [7, 2, 4]


def test_dropout_of_channels_draws_for_each_sample(way):
    kept = F.dropout1d(isonorm.pad([torch.ones(64, n) for n in (3, 5)], 1)).amax(-1)
    assert not torch.equal(kept[0], kept[1])


def test_an_empty_sample_stays_empty(way):
    model = isonorm.exact(nn.Conv1d(4, 2, 2).double())
    assert model(isonorm.pad(clips((5, 0, 2)), 1)).lengths.tolist() == [4, 0, 1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_intermediates_are_freed_at_once(mode):
    def forward(x):
        y = x.clone()
        data = weakref.ref(y._data.untyped_storage())
        y = y.mT.exp()
        return y * (data() is None)

    with mode():
        assert isonorm.exact(Call(forward))(isonorm.pad(clips(), 1)).filled(1).all()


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

    assert_matches_unpadded(
        isonorm.exact(Call(forward, layer), strict=True), clips(), (1,), layer.parameters()
    )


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
