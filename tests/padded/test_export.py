"""Graphs that take lengths equal the unpadded runs, on sizes that the export never saw."""

import copy
import io

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import isonorm
from isonorm import PaddingError

from .architectures import build, main_output
from .models import Call
from .oracle import assert_close
from .plain import SIDES, assert_rows, padded
from .test_compile import Centered, Speech
from .test_pipelines import MINILM, TEXTS, WAV2VEC2, clips
from .test_plain import Masked
from .test_plain import clips as frames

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


def exported(module, example, shapes, kwargs=None):
    return torch.export.export(module, example, kwargs, dynamic_shapes=shapes).module()


def through_onnx(module, example, shapes, kwargs=None):
    program = torch.onnx.export(
        module, example, kwargs=kwargs, dynamic_shapes=shapes, verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*args, **kwargs):
        inputs = dict(zip([x.name for x in session.get_inputs()], args, strict=False)) | kwargs
        outputs = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        return list(map(torch.from_numpy, outputs))

    return run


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
    with pytest.raises(Exception, match=r"not traced for these lengths|out of data bounds"):
        graph(x, torch.tensor([9, 5]))


ROWS = {0: DYNAMIC, 1: DYNAMIC}


@each_route
def test_an_exact_model_exports_with_its_lengths(route):
    model = isonorm.exact(Speech().eval(), lengths="lengths")
    example = torch.randn(2, 9, 4), torch.tensor([9, 5])
    graph = route(model, example, (ROWS, {0: DYNAMIC}))
    for lengths in (41, 1, 22), (13,):
        samples = [x.float() for x in frames(lengths)]
        (actual,) = tree_leaves(graph(padded(samples, extra=2)[0], torch.tensor(lengths)))
        assert_rows(actual, [model(x[None])[0] for x in samples], rtol=1e-5)


@each_route
@pytest.mark.parametrize("side", [*SIDES, "holes"])
def test_an_exact_model_exports_with_its_mask(route, side):
    model = isonorm.exact(Centered().float().eval())
    graph = route(model, (torch.randn(2, 9, 4), torch.ones(2, 9, dtype=torch.long)), (ROWS, ROWS))
    samples = [x.float() for x in frames((41, 2, 22))]
    (actual,) = tree_leaves(graph(*padded(samples, side)))
    assert_rows(actual, [model(x[None])[0] for x in samples], side, 1e-5)


def test_a_reduction_over_the_batch_leaves_out_the_padding():
    model = isonorm.exact(Masked(lambda x: x - x.mean((0, 1))))
    graph, samples = exported(model, padded(frames((9, 4))), (ROWS, ROWS)), frames((3, 20, 7))
    assert_rows(graph(*padded(samples)), [x - torch.cat(samples).mean(0) for x in samples])


@each_route
def test_a_branch_beyond_the_example_is_an_error(route):
    model = isonorm.exact(Masked(lambda x: x * 2 if x.shape[1] > 100 else x).eval())
    auto = {0: DYNAMIC, 1: torch.export.Dim.AUTO}
    graph = route(model, padded(frames((9, 4))), (auto, auto))
    assert_rows(tree_leaves(graph(*padded(frames((100, 3)))))[0], frames((100, 3)))
    with pytest.raises(Exception, match=r"not traced for these lengths|out of data bounds|<= 100"):
        graph(*padded(frames((101, 3))))


@each_route
def test_an_output_may_be_a_mask(route):
    model, inputs = isonorm.exact(Masked(lambda x: x > 0).eval()), padded(frames((3, 8, 5)))
    graph = route(model, padded(frames((9, 4))), (ROWS, ROWS))
    assert torch.equal(tree_leaves(graph(*inputs))[0], model(*inputs))


def test_strict_export_is_refused():
    with pytest.raises(Exception, match="strict=True"):
        torch.export.export(isonorm.exact(Centered()), padded(frames((9, 4))), strict=True)


@pytest.mark.slow
def test_pretrained_wav2vec2_transcribes_each_clip_as_alone_in_onnx_runtime():
    processor = transformers.AutoProcessor.from_pretrained(WAV2VEC2)
    stock = transformers.AutoModelForCTC.from_pretrained(WAV2VEC2).eval()

    def inputs(audio):
        options = {"padding": True, "return_attention_mask": True, "return_tensors": "pt"}
        return dict(processor(audio=audio, sampling_rate=16_000, **options))

    example = inputs([clips()[0][:8000], clips()[0][:5000]])
    model = isonorm.exact(copy.deepcopy(stock))
    (logits,) = through_onnx(model, (), dict.fromkeys(example, ROWS), example)(**inputs(clips()))
    with torch.no_grad():
        expected = [stock(inputs([clip])["input_values"]).logits[0] for clip in clips()]
    assert_rows(logits, expected, rtol=1e-3)
    texts = processor.batch_decode(logits.argmax(-1))
    assert texts == [processor.decode(x.argmax(-1)) for x in expected]
    assert all(texts)


@pytest.mark.slow
@pytest.mark.parametrize("route", [exported, through_onnx])
def test_pretrained_minilm_embeds_each_text_as_alone(route):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    stock = transformers.AutoModel.from_pretrained(MINILM).eval()

    def inputs(texts, side="right"):
        return dict(tokenizer(texts, padding=True, padding_side=side, return_tensors="pt"))

    example = inputs(TEXTS[2:4])
    graph = route(isonorm.exact(copy.deepcopy(stock)), (), dict.fromkeys(example, ROWS), example)
    expected = [stock(**inputs([text])) for text in TEXTS]
    for side in SIDES:
        hidden, pooled = tree_leaves(graph(**inputs(TEXTS, side)))
        assert_rows(hidden, [x.last_hidden_state[0] for x in expected], side, 1e-5)
        assert_close(pooled, torch.cat([x.pooler_output for x in expected]), 1e-5)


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
