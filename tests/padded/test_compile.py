"""`torch.compile` of an exact model: one graph on packed data, for all lengths and never stale."""

import contextlib
import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import isonorm

from . import architectures, models
from .architectures import main_output
from .models import Call
from .oracle import assert_close, assert_gradients_close, assert_matches_unpadded, gradients
from .plain import SIDES, assert_rows, padded
from .test_plain import Masked
from .test_plain import clips as frames

slow = pytest.mark.slow
BATCHES = (9, 4, 6), (5, 12, 7, 3), (20, 11), (6, 6, 6, 2, 14)


class Counting:
    """A backend that keeps the graphs, and hands them to another."""

    def __init__(self, name="eager"):
        self.graphs, self.backend = [], torch._dynamo.lookup_backend(name)

    def __call__(self, graph, examples):
        self.graphs.append(graph)
        return self.backend(graph, examples)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    warnings.filterwarnings("error", "torch.compile runs")


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 6, 3, padding=1), nn.BatchNorm1d(6)
        self.lstm = nn.LSTM(6, 3, batch_first=True, bidirectional=True)

    def forward(self, x, lengths=None):
        return self.lstm(self.norm(self.conv(x.mT)).relu().mT)[0]


class Centered(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4, dtype=torch.float64), 2.0

    def forward(self, x, attention_mask=None):
        x = self.linear(x) * (self.scale if self.training else 1)
        return x - x.sum(1, keepdim=True) / x.shape[1]


def assert_each_alone(compiled, model, lengths, side="right"):
    samples = frames(lengths)
    assert_rows(compiled(*padded(samples, side)), [model(x[None])[0] for x in samples], side)


def resized(samples, dims, step):
    """Another number of samples, of other sizes."""
    samples = [*samples, *samples][: 2 + step % 4]
    for d in dims:
        samples = [x.narrow(d, 0, x.shape[d] - (n + step) % 3) for n, x in enumerate(samples)]
    return samples


def named(*names, quick=()):
    compilers = "eager", "aot_eager", "inductor"
    return [
        pytest.param(name, compiler, marks=[] if (name, compiler) in quick else slow)
        for name in names
        for compiler in compilers
    ]


@pytest.mark.parametrize(
    ("name", "compiler"), named("BERT", "Llama", "wav2vec2", "ResNet", quick=[("BERT", "eager")])
)
def test_a_model_is_one_graph_for_all_batches(name, compiler):
    model, samples, dims = architectures.build(name)
    model, rtol = (model.float(), 2e-4) if compiler == "inductor" else (model, 1e-6)
    samples = [x.to(model.dtype) if x.is_floating_point() else x for x in samples]
    stock, counting = copy.deepcopy(model), Counting(compiler)
    stock.load_state_dict(model.state_dict(keep_vars=True), assign=True)
    compiled = torch.compile(isonorm.exact(model), backend=counting)
    for step in range(4):
        assert_matches_unpadded(
            lambda x: main_output(compiled(x)),
            resized(samples, dims, step),
            dims,
            model.parameters(),
            alone=lambda x: main_output(stock(x)),
            rtol=rtol,
        )
    assert len(counting.graphs) == 1


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", ["BERT", pytest.param("Llama", marks=slow)])
def test_a_tokenizers_batch_is_packed_in_the_graph(name, side):
    model, counting = architectures.build(name)[0], Counting()
    compiled = torch.compile(isonorm.exact(copy.deepcopy(model)), backend=counting)
    for lengths in BATCHES:
        samples = [torch.randint(3, 30, (n,)) for n in lengths]
        ids, mask = padded(samples, side)
        with torch.no_grad():
            expected = [main_output(model(x[None]))[0] for x in samples]
            assert_rows(main_output(compiled(ids, attention_mask=mask)), expected, side)
    (graph,) = counting.graphs
    linears = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    rows = [math.prod(node.meta["val"].shape[:-1]).node.hint for node in linears]
    assert max(rows) == sum(BATCHES[0])


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_convolution_batch_norm_and_lstm_train_as_in_eager_mode(compiler):
    model, counting = isonorm.exact(Speech().double(), lengths="lengths"), Counting(compiler)
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend=counting)
    for lengths in BATCHES:
        x = padded(frames(lengths))[0]
        actual, expected = compiled(x, torch.tensor(lengths)), twin(x, torch.tensor(lengths))
        assert_close(actual, expected, 1e-9)
        grads = [gradients([y], [*m.parameters()]) for y, m in [(actual, model), (expected, twin)]]
        assert_gradients_close(*grads, 1e-7)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(counting.graphs) == 1


@slow
def test_inductor_on_several_threads_gives_a_slice_its_gradient():
    """Inductor's own backward of this look-up wrote out of bounds."""
    conv, threads = nn.Conv1d(16, 16, 4, padding=2), torch.get_num_threads()
    model = Call(lambda x: F.layer_norm(x + F.gelu(conv(x.mT)[..., :-1]).mT, (16,)), conv)
    samples = [torch.randn(n, 16) for n in (300, 170, 45)]
    compiled = torch.compile(isonorm.exact(model))
    torch.set_num_threads(2)
    try:
        assert_matches_unpadded(compiled, samples, (0,), conv.parameters(), alone=model, rtol=1e-4)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["small", pytest.param("lstm", marks=slow)])
@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("wraps_inside", [False, True])
def test_a_batch_may_enter_compiled_code_or_be_made_in_it(name, is_exact, wraps_inside):
    model, samples, dims = models.build(name)
    model = isonorm.exact(model.eval()) if is_exact else model.eval()

    def forward(tensor, lengths):
        return model(isonorm.as_padded(tensor, lengths, dim=[d + 1 for d in dims]))

    compiled = torch.compile(forward if wraps_inside else model, backend="aot_eager")
    run = (lambda x: compiled(x.filled(), x.lengths)) if wraps_inside else compiled
    for order in samples, samples[::-1]:
        assert_matches_unpadded(run, order, dims, model.parameters(), alone=model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "scale", 3.0),
        lambda model: model.eval(),
        lambda model: model.linear.register_forward_hook(lambda module, args, y: y.exp()),
        lambda model: setattr(model, "linear", nn.Tanh()),
        lambda model: model.linear.weight.data.mul_(2),
    ],
)
def test_a_changed_model_is_not_answered_from_the_old_graph(change):
    model = isonorm.exact(Centered())
    model.compile(backend="eager")
    x, mask = padded(frames(BATCHES[0]))
    before = model(x, mask)
    change(model)
    assert not torch.allclose(model(x, mask), before)
    assert_each_alone(model, lambda x: model._call_impl(x), BATCHES[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[1] > 5 else x,
        lambda x: x * 2 if x.shape[1] % 2 else x,
        lambda x: x * min(x.shape[1], 8),
        lambda x: x * x.shape[1] ** -1,
        lambda x: x * 2 ** (x.shape[1] - 6),
        lambda x: x - x[:, :5].mean(1, keepdim=True),
        lambda x: x + sum(x[:, t, None] for t in range(x.shape[1])),
    ],
)
def test_each_sample_takes_its_own_branch(function):
    warnings.simplefilter("ignore", UserWarning)
    compiled = torch.compile(isonorm.exact(Masked(function)), backend="eager")
    for lengths in (9, 7, 11), *BATCHES, (3, 2), (7, 1):
        assert_each_alone(compiled, function, lengths)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.sort(1).values, "sample by sample"),
        (lambda x: x * 2 if x.shape[1] > 5 else x, "size 4 takes another path"),
        (lambda x: checkpoint(torch.tanh, x, use_reentrant=False), "checkpoint"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(function, reason):
    compiled = torch.compile(isonorm.exact(Masked(function)), backend="eager")
    with warnings.catch_warnings(record=True) as seen:
        warnings.filterwarnings("always", "torch.compile runs")
        for lengths in BATCHES:
            assert_each_alone(compiled, function, lengths)
    (warning,) = [str(x.message) for x in seen if "torch.compile runs" in str(x.message)]
    assert "Masked.forward eagerly" in warning
    assert reason in warning


def test_the_submodules_of_an_eager_method_are_compiled():
    inner, counting = Centered(), Counting()
    model = Masked(lambda x: inner(x).sort(1).values)
    model.inner = inner
    compiled = torch.compile(isonorm.exact(model), backend=counting)
    with pytest.warns(UserWarning, match="Its submodules are compiled"):
        assert_each_alone(compiled, model, BATCHES[0])
    assert len(counting.graphs) == 1


def test_what_a_method_writes_to_a_list_or_a_module_is_kept():
    class Logging(Centered):
        def forward(self, x, attention_mask, means):
            means.append(x.mean(1))
            return super().forward(x)

    class Storing(Centered):
        def forward(self, x, attention_mask):
            self.length = x.shape[1]
            return x, x.shape

    warnings.simplefilter("ignore", UserWarning)
    samples, means = frames(BATCHES[0]), []
    compiled = torch.compile(isonorm.exact(Logging()), backend="eager")
    for _ in range(2):
        compiled(*padded(samples), means)
    expected = torch.stack([x.mean(0) for x in samples])
    torch.testing.assert_close([x.filled() for x in means], [expected] * 2)
    model = isonorm.exact(Storing())
    assert torch.compile(model, backend="eager")(*padded(samples))[1] == (3, 9, 4)
    assert model.length == 9


def test_a_batch_that_is_passed_twice_is_one_object():
    model = Call(lambda x, others: x * (1 if x is others[0] else 2))
    compiled, x = torch.compile(isonorm.exact(model), backend="eager"), isonorm.pad(frames((3, 2)))
    assert_close(compiled(x, [x]).filled(), x.filled(), 0)
    assert_close(compiled(x, [x + 0]).filled(), 2 * x.filled(), 0)


def test_squeeze_sees_a_batch_of_one():
    warnings.simplefilter("ignore", UserWarning)
    compiled = torch.compile(isonorm.exact(Masked(lambda x: x.sum(1).squeeze())), backend="eager")
    assert compiled(*padded(frames((3, 2)))).shape == (2, 4)
    assert compiled(*padded(frames((3,)), extra=2)).shape == (4,)


def test_a_wrapper_may_pass_the_mask_on():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Centered()

        def forward(self, x, valid):
            return self.encoder(x, attention_mask=valid).amax(1)

    model, samples, counting = isonorm.exact(Pooled()), frames(BATCHES[0]), Counting()
    actual = torch.compile(model, backend=counting)(*padded(samples))
    assert_close(actual, torch.cat([model(x[None], None) for x in samples]), 1e-9)
    assert counting.graphs


def test_fullgraph_says_what_to_do():
    compiled = torch.compile(isonorm.exact(Centered()), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="Leave out fullgraph=True"):
        compiled(*padded(frames(BATCHES[0])))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("isonorm", marks=slow)])
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_converted_layers_in_each_grad_mode_and_under_autocast(compiler, context):
    layers = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(True))
    model = Masked(lambda x: F.layer_norm(layers(x.mT).mT, (4,)))
    model.layers = layers
    model = isonorm.exact(isonorm.convert(model))
    x, mask = padded([x.float() for x in frames(BATCHES[0])])
    with context():
        actual, expected = torch.compile(model, backend=compiler)(x, mask), model(x, mask)
    assert_close(actual, expected, 8 * torch.finfo(expected.dtype).eps)
