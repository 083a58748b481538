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


# (operation, call, the reason that it must give)
REFUSED = [
    ("flipud", lambda x: x.flipud(), "no rule"),
    ("as_strided", lambda x: x.as_strided((2,), (1,)), "no rule"),
    ("squeeze_", lambda x: x[..., :1].squeeze_(2), "last padded dimension"),
    ("scatter", lambda x: x.scatter(2, x.argmax(2, True), 0.0), "along the batch or a padded"),
    ("istft", lambda x: torch.istft(x.cfloat(), 6, length=7), "length="),
    ("nonzero", lambda x: x.nonzero(), "no rule"),
    ("data", lambda x: setattr(x, "data", torch.ones(3)), "no rule"),
    (
        "_pack_padded_sequence",
        lambda x: nn.utils.rnn.pack_padded_sequence(x.mT, [8, 4, 4], True),
        "no rule",
    ),
    ("numpy", lambda x: x.numpy(), "drop the lengths"),
    ("tolist", lambda x: x.tolist(), "drop the lengths"),
    ("exp", lambda x: torch.exp(x, out=torch.empty(0)), "out="),
    ("where", lambda x: torch.where(x > 0), "positions"),
    ("add", lambda x: x + clips((8, 5, 6)), r"same lengths: got \[8, 4, 6\] and \[8, 5, 6\]"),
    ("add", lambda x: x + x.flip(0), "same lengths"),
    ("add", lambda x: x + x[:1], "same lengths"),
    ("sub", lambda x: x[:, None] - x[None], "mixes samples"),
    ("mul", lambda x: x[:, :3, :3] * x[:, :3, :3].transpose(0, 2), "lines up"),
    ("add", lambda x: images().flatten(2) + torch.arange(48), "must not vary"),
    ("add", lambda x: x[..., 7:] + torch.ones(5), "length 1, but sample 1 has length 0"),
    ("add_", lambda x: torch.zeros(3, 8, 8)[:, :4].add_(x), "plain tensor"),
    ("__setitem__", lambda x: assign(torch.zeros(3, 4, 8), ..., x), "plain tensor"),
    ("__setitem__", lambda x: assign(x, (..., -5), 0.0), "sample 1 has length 4"),
    ("add_", lambda x: x.new_ones(3, 8, 4).matmul(x)[:, :, :-1].add_(x.mT[..., :1]), "part of"),
    (
        "__setitem__",
        lambda x: assign(x.new_ones(3, 8, 4) @ x, (..., slice(-2, None)), x.mT[..., :1]),
        "have no padding",
    ),
    ("cat", lambda x: torch.cat([x, clips((8, 5, 6))], 1), "same lengths"),
    ("cat", lambda x: torch.cat([x, torch.ones(1, 4, 8)]), "not padded along the same"),
    ("stack", lambda x: torch.stack([x, clips((8, 5, 6))]), "same lengths"),
    ("chunk", lambda x: x.chunk(2, -1), "depends on that dimension's size"),
    ("unbind", lambda x: x.unbind(2), "sample 1 has length 4"),
    ("__getitem__", lambda x: x[..., 5], "sample 1 has length 4"),
    ("__getitem__", lambda x: x[..., -5], "sample 1 has length 4"),
    ("__getitem__", lambda x: x[..., [0, 7]], "without naming the sample"),
    (
        "__getitem__",
        lambda x: x[torch.arange(3), :, torch.tensor([7, 7, 7])],
        "must have the positions",
    ),
    ("gather", lambda x: x.gather(2, torch.full((3, 4, 1), 5)), "must have the positions"),
    ("narrow", lambda x: x.narrow(2, 0, 5), "sample 1 has length 4"),
    ("view", lambda x: x.view(3, 4, 2, 4), "either part may be the one that varies"),
    ("view", lambda x: x.view(3, 4, -1, 4), "sample 2 has length 6"),
    ("view", lambda x: x.view(2, -1), "cuts across"),
    ("reshape", lambda x: x[..., :2].mT.reshape(3, 4, 2), "without a transpose"),
    ("reshape", lambda x: x.repeat(1, 3, 1).mT.reshape(3, -1, 8), "either part"),
    ("linear", lambda x: nn.Linear(8, 2)(x), "holds padded positions"),
    ("linear", lambda x: nn.Linear(32, 2)(x.flatten(1)), "features × padded positions"),
    ("conv1d", lambda x: nn.Conv1d(8, 2, 1)(x.mT), "holds padded positions"),
    ("conv1d", lambda x: nn.Conv1d(4, 2, 5)(x), "long enough for one window, but sample 1"),
    ("conv1d", lambda x: nn.Conv1d(4, 2, 3)(images().flatten(2)), "padded positions × padded"),
    ("conv1d", lambda x: F.conv1d(torch.ones(1, 4, 9), x), "expects a plain one"),
    ("avg_pool1d", lambda x: F.avg_pool1d(x, x.shape[-1] - 1), "x.shape"),
    ("avg_pool2d", lambda x: F.avg_pool2d(images()[..., :6], 6), "x.shape"),
    (
        "max_pool2d_with_indices",
        lambda x: F.max_pool2d(images(), 2, return_indices=True),
        "indices",
    ),
    ("pad", lambda x: F.pad(x, (4, 4), "reflect"), "reflection, but sample 1"),
    ("interpolate", lambda x: F.interpolate(x, size=16), "scale_factor"),
    ("mean", lambda x: x.mean(0), "mixes samples"),
    ("softmax", lambda x: x.softmax(0), "mixes samples"),
    ("cumsum", lambda x: x.cumsum(0), "holds the batch"),
    ("amax", lambda x: clips((3, 0)).amax(-1), "sample 1 has length 0"),
    ("argmax", lambda x: x.argmax(), "padded size"),
    ("argmax", lambda x: x.mT.flatten(0, 1).argmax(0), "flattened batch"),
    ("batch_norm", lambda x: nn.BatchNorm1d(8)(x.mT), "holds padded positions"),
    (
        "multi_head_attention_forward",
        lambda x: nn.MultiheadAttention(4, 2)(*[x.mT] * 3),
        "batch_first",
    ),
    ("lstm", lambda x: nn.LSTM(4, 2)(x.mT), "holds the batch"),
    ("cross_entropy", lambda x: F.cross_entropy(x.mT, torch.zeros(3, 4).long()), "classes"),
    (
        "ctc_loss",
        lambda x: F.ctc_loss(x.permute(2, 0, 1), torch.ones(3, 1).long(), [8] * 3, [1] * 3),
        "input_lengths",
    ),
]


@pytest.mark.parametrize(("operation", "call", "reason"), REFUSED)
def test_refusal(operation, call, reason):
    with pytest.raises(PaddingError, match=f"through {operation}: .*{reason}") as caught:
        call(clips())
    assert ". " in str(caught.value), "a second sentence gives the way out"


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
    assert frames.sum() == 18 * 4


def test_a_refused_write_changes_nothing():
    x = clips()
    before = x.filled()
    with pytest.raises(PaddingError):
        x += clips((8, 5, 6))
    assert torch.equal(x.filled(), before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_cannot_drop_the_lengths():
    with pytest.raises(PaddingError, match="no rule"):
        torch.jit.script(nn.ReLU())(clips())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + torch.ones(5),
        lambda x: x.view(7, -1),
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
    rules = dict(registry.TRACKED_RULES)
    yield
    registry.TRACKED_RULES.clear()
    registry.TRACKED_RULES.update(rules)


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
    with pytest.raises(PaddingError, match="double"):
        double(x)
    isonorm.register_rule(torch.ops.isonorm_tests.double.default)(lambda function, x: x + x)
    assert torch.equal(double(x), x * 2)


@pytest.mark.parametrize("function", [nn.ReLU, nn.ReLU(), "relu"])
def test_a_rule_must_be_for_a_function(function):
    with pytest.raises(TypeError, match="takes the function"):
        isonorm.register_rule(function)
