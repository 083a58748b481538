"""What cannot be followed raises, names the operation, and offers a way out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import isonorm
from isonorm import PaddingError
from isonorm._padded import registry


def clips(lengths=(8, 4, 6)):
    return isonorm.pad([torch.randn(4, n) for n in lengths], 1)


def images():
    return isonorm.pad([torch.randn(4, 6, 4), torch.randn(4, 3, 8)], (1, 2))


def assign(target, index, value):
    target[index] = value


REFUSED = [
    (lambda x: x.flipud(), "flipud: it combines samples"),
    (lambda x: x.nonzero(), "nonzero: it combines samples"),
    (lambda x: torch.where(x > 0), "where: it combines samples"),
    (lambda x: x.mean(0), "mean: it combines samples"),
    (lambda x: x.softmax(0), "softmax: it combines samples"),
    (lambda x: x.cumsum(0), "cumsum: it combines samples"),
    (lambda x: nn.BatchNorm1d(8)(x.mT), "batch_norm: it combines samples"),
    (lambda x: nn.LSTM(4, 2)(x.mT), "lstm: it combines samples"),
    (lambda x: nn.utils.rnn.pack_padded_sequence(x.mT, [8, 8, 4], True), "lengths that include"),
    (lambda x: nn.MultiheadAttention(4, 2)(*[x.mT] * 3), "lines up the batch with another"),
    (lambda x: x[:, None] - x[None], "sub: it lines up the batch with another"),
    (lambda x: x + x[:1], "batches of different sizes"),
    (lambda x: x.view(2, -1), "view: its shape cuts across"),
    (lambda x: torch.cat([x, torch.ones(1, 4, 8)]), "cat: its batches are not padded alike"),
    (lambda x: x.unbind(2), "unbind gives the samples different numbers"),
    (lambda x: x.as_strided((2,), (1,)), "as_strided depends on how each sample lies"),
    (lambda x: x.stride(), "stride depends on how each sample lies"),
    (lambda x: setattr(x, "data", torch.ones(3)), "data depends on"),
    (lambda x: x.numpy(), "numpy would drop the lengths"),
    (lambda x: torch.ones(9)[: x.shape[2]], r"\(8\|4\|6\) is used as one number"),
    (lambda x: x.shape == (3, 4, 8), "disagree"),
    (lambda x: torch.exp(x, out=torch.empty(0)), "exp writes .* to a plain tensor"),
    (lambda x: torch.zeros(3, 8, 8)[:, :4].add_(x), "lacks the batch or its padding"),
    (lambda x: assign(torch.zeros(3, 4, 8), ..., x), "to a plain tensor"),
    (lambda x: x[..., ::2].contiguous().add_(1), "may or may not share memory"),
    (lambda x: x.mT.flatten(0, 1)[torch.arange(3) * x.shape[2]], "index into the joined samples"),
    (lambda x: F.cross_entropy(x.mT, torch.zeros(3, 4).long()), "cross_entropy: .*classes"),
    (
        lambda x: F.ctc_loss(x.permute(2, 0, 1), torch.ones(3, 1).long(), [8] * 3, [1] * 3),
        "input_lengths",
    ),
]


@pytest.mark.parametrize(("call", "reason"), REFUSED)
def test_refusal(call, reason):
    with pytest.raises(PaddingError, match=reason) as caught:
        call(clips())
    assert ". " in str(caught.value), "a second sentence gives the way out"


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + clips((8, 5, 6)),
        lambda x: torch.stack([x, clips((8, 5, 6))]),
        lambda x: x[..., 5],
        lambda x: assign(x, (..., -5), 0.0),
        lambda x: x[torch.arange(3), :, torch.tensor([7, 7, 7])],
        lambda x: x.gather(2, torch.full((3, 4, 1), 5)),
        lambda x: x.narrow(2, 0, 5),
        lambda x: x.view(3, 4, 2, 4),
        lambda x: nn.Linear(8, 2)(x),
        lambda x: nn.Conv1d(8, 2, 1)(x.mT),
        lambda x: nn.Conv1d(4, 2, 5)(x),
        lambda x: F.pad(x, (4, 4), "reflect"),
    ],
)
def test_what_a_sample_raises_alone_is_raised_and_names_it(call):
    with pytest.raises((RuntimeError, IndexError), match="Sample 1 of the batch raises this alone"):
        call(clips())


def test_a_write_to_some_samples_leaves_the_others():
    x = images().flatten(2)
    kept = x.unpad()[1].clone()
    x[0] = 1.0
    assert torch.equal(x.unpad()[0], torch.ones(4, 24))
    assert torch.equal(x.unpad()[1], kept)


def test_a_plain_mask_over_flattened_frames_never_selects_padding():
    x = clips().mT
    frames, everywhere = x.reshape(-1, 4).clone(), torch.ones(24, dtype=torch.bool)
    assert torch.equal(frames[everywhere], torch.cat(x.unpad()))
    frames[everywhere] = 1.0
    assert frames.sum().item() == 18 * 4


def test_a_refused_write_changes_nothing():
    x = clips()
    before = x.filled()
    with pytest.raises(RuntimeError, match="Sample 1"):
        x += clips((8, 5, 6))
    assert torch.equal(x.filled(), before)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + torch.ones(5),
        lambda x: x.sum(3),
        lambda x: x[:, 4],
        lambda x: x[0, 0, 0, 0],
        lambda x: x @ x,
        lambda x: x.long().mean(-1),
        lambda x: nn.Conv1d(5, 2, 1)(x),
        lambda x: torch.cat([x, x[..., 1:]], 1),
    ],
)
def test_a_call_that_torch_rejects_gets_the_same_kind_of_error(call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(clips().filled())
    with pytest.raises(expected.type) as actual:
        call(clips())
    assert not isinstance(actual.value, PaddingError)


@pytest.fixture
def own_rules():
    rules = dict(registry.USER_RULES)
    yield
    registry.USER_RULES.clear()
    registry.USER_RULES.update(rules)
    registry.PLANS.clear()


@pytest.mark.usefixtures("own_rules")
def test_a_registered_rule_gets_the_call_as_made_and_replaces_ours():
    calls = []

    @isonorm.register_rule(torch.fft.rfft)
    def rfft(function, *args, **kwargs):
        calls.append((function, args, kwargs))
        return isonorm.pad([function(sample) for sample in (args[0] * 2).unpad()], -1)

    x = clips()
    assert torch.fft.rfft(x, dim=-1).lengths.tolist() == [5, 3, 4]
    ((function, (given,), kwargs),) = calls
    assert (function, kwargs) == (torch.fft.rfft, {"dim": -1})
    assert given is x
    assert rfft.__name__ == "rfft"


@pytest.mark.usefixtures("own_rules")
def test_a_rule_for_a_custom_operator():
    @torch.library.custom_op("isonorm_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    x = clips()
    assert torch.equal(double(x), x * 2)
    isonorm.register_rule(torch.ops.isonorm_tests.double.default)(lambda function, x: x * 3)
    assert torch.equal(double(x), x * 3)


@pytest.mark.parametrize("function", [nn.ReLU, nn.ReLU(), "relu"])
def test_a_rule_must_be_for_a_function(function):
    with pytest.raises(TypeError, match="takes the function"):
        isonorm.register_rule(function)
