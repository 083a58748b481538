"""Graphs that take lengths equal the unpadded runs, on sizes that the export never saw."""

import io

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import isonorm
from isonorm import PaddingError

from .architectures import build, main_output
from .models import Call
from .oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
DYNAMIC = torch.export.Dim.DYNAMIC


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(4, 3, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        output, state = self.layers(x)
        return output, *[h.transpose(0, 1) for h in tree_leaves(state)]


class Main(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = build(name)[0].float()

    def forward(self, x):
        return main_output(self.model(x))


# name: (model, a sample of a length, its padded dimension)
MODELS = {
    "convolution": (
        lambda: nn.Sequential(
            nn.Conv1d(2, 4, 3, 2), nn.GroupNorm(2, 4), nn.ReLU(True), nn.MaxPool1d(2)
        ),
        lambda n: torch.randn(2, n),
        1,
    ),
    "attention": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
        lambda n: torch.randn(n, 4),
        0,
    ),
    "lstm": (lambda: Recurrent(nn.LSTM), lambda n: torch.randn(n, 4), 0),
    "gru": (lambda: Recurrent(nn.GRU), lambda n: torch.randn(n, 4), 0),
    "wav2vec2": (lambda: Main("wav2vec2"), lambda n: torch.randn(40 * n + 1), 0),
    "bert": (lambda: Main("BERT"), lambda n: torch.randint(3, 30, (n,)), 0),
}


def eager(module, example, shapes):
    return module


def exported(module, example, shapes):
    return torch.export.export(module, example, dynamic_shapes=shapes).module()


def through_onnx(module, example, shapes):
    program = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return lambda x, lengths: [
        torch.from_numpy(y)
        for y in session.run(None, {"tensor": x.numpy(), "lengths": lengths.numpy()})
    ]


def combinations():
    for name in MODELS:
        for route in eager, exported, through_onnx:
            is_quick = route is eager or (name, route) == ("convolution", exported)
            yield pytest.param(name, route, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "route"), list(combinations()))
def test_the_graph_equals_the_unpadded_runs(name, route):
    make, sample, dim = MODELS[name]
    model = isonorm.exact(make().eval())
    batch = isonorm.pad([sample(30), sample(17)], dim)
    shapes = {0: DYNAMIC, dim + 1: DYNAMIC}, {0: DYNAMIC}
    graph = route(isonorm.exportable(model, dim=dim + 1), (batch.filled(), batch.lengths), shapes)
    for lengths in (41, 9, 22), (13,):
        samples = [sample(n) for n in lengths]
        batch = isonorm.pad(samples, dim)
        padding = torch.nan if batch.is_floating_point() else 10**6
        output, counts, *others = tree_leaves(graph(batch.filled(padding), batch.lengths))
        parts = isonorm.as_padded(output, counts, dim=dim + 1)
        assert torch.equal(parts.filled(), output)
        for n, x in enumerate(samples):
            actual = parts.unpad()[n], *[other[n] for other in others]
            for a, e in zip(actual, tree_leaves(model(x[None])), strict=True):
                assert_close(a, e, 1e-5)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x / len(range(x.shape[-1])), "used as one number"),
        (lambda x: x * 2 if x.shape[-1] % 2 else x, "disagree"),
        (torch.fft.ihfft, "must run sample by sample"),
        (lambda x: x.sort().values, "sample by sample"),
        (lambda x: x - x.mean((0, 2), keepdim=True), "mixes the samples"),
    ],
)
def test_a_model_that_needs_each_sample_is_refused_by_name(function, reason):
    module = isonorm.exportable(nn.Sequential(nn.Conv1d(2, 2, 1), Call(function)), dim=2)
    with pytest.raises(PaddingError, match=f"cannot export module '1': .*{reason}"):
        torch.export.export(module, (torch.randn(2, 2, 32), torch.tensor([32, 20])))


def as_graph(function, route):
    module = isonorm.exportable(Call(function), dim=2).eval()
    example = torch.randn(2, 2, 32), torch.tensor([32, 20])
    return route(module, example, ({0: DYNAMIC, 2: DYNAMIC}, {0: DYNAMIC}))


each_route = pytest.mark.parametrize(
    "route", [exported, pytest.param(through_onnx, marks=pytest.mark.slow)]
)


@each_route
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[-1] + torch.arange(x.shape[-1]),
        lambda x: x / x.abs().max(),
        lambda x: F.pad(x[..., 1:-1].flip(2), (2, 1), "reflect") - x[..., -1:],
        lambda x: torch.cat([x[..., :1] * 2, x.softmax(-1), x.cumsum(-1)], -1),
    ],
)
def test_sizes_in_a_graph_are_each_samples_own(function, route):
    samples = [torch.randn(2, n) for n in (41, 9, 22)]
    batch = isonorm.pad(samples, 1)
    output, lengths = as_graph(function, route)(batch.filled(torch.nan), batch.lengths)
    for part, x in zip(isonorm.as_padded(output, lengths, dim=2).unpad(), samples, strict=True):
        assert_close(part, function(x[None]), 1e-5)


@each_route
def test_a_graph_raises_for_lengths_that_would_take_another_branch(route):
    graph, x = as_graph(lambda x: x * 2 if x.shape[-1] > 5 else x, route), torch.ones(2, 2, 9)
    assert graph(x, torch.tensor([9, 6]))[0].max() == 2
    with pytest.raises(Exception, match=r"out of (range|data bounds)"):
        graph(x, torch.tensor([9, 5]))


@pytest.mark.parametrize(
    "export",
    [
        torch.export.export,
        lambda model, example: torch.onnx.export(model, example, io.BytesIO(), dynamo=False),
        pytest.param(lambda *args: torch.onnx.export(*args, verbose=False), marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_padded_tensor_is_no_example(export):
    batch = isonorm.pad([torch.randn(2, 9), torch.randn(2, 5)], 1)
    with pytest.raises(RuntimeError, match=r"isonorm\.exportable"):
        export(nn.Sequential(nn.GroupNorm(1, 2)).eval(), (batch,))
