"""Under `exact`, any code gives each sample its own outputs and gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import isonorm
from isonorm import PaddedTensor, PaddingError

from .cases.parts import Parameters, frames
from .cases.sizes import FOLLOWED, SPLIT
from .models import Call, clips
from .oracle import as_tuple, assert_close, assert_matches_unpadded

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*runs sample by")


def exact_case(case, samples):
    p = Parameters()
    case(samples[0][None], p)
    return isonorm.exact(Call(lambda x: case(x, p))), p.all()


@pytest.mark.parametrize("name", FOLLOWED | SPLIT)
def test_code_that_uses_sizes(name):
    for lengths in (9, 4, 6), (4, 8, 5, 4), (6, 6), (7,):
        samples = clips(lengths)
        model, parameters = exact_case((FOLLOWED | SPLIT)[name], samples)
        for _ in range(2):  # the second call knows what to split
            assert_matches_unpadded(model, samples, (1,), parameters, rtol=1e-9)


@pytest.mark.parametrize("name", FOLLOWED | SPLIT)
def test_code_that_uses_sizes_with_spare_padding_in_inference_mode(name):
    for lengths in (9, 4, 6), (5, 5), (7,):
        samples = clips(lengths)
        model, _ = exact_case((FOLLOWED | SPLIT)[name], samples)
        wider = F.pad(isonorm.pad(samples, 1).filled(torch.nan), (0, 3), value=torch.nan)
        with torch.inference_mode():
            expected = [as_tuple(model(x[None].clone())) for x in samples]
            outputs = model(isonorm.as_padded(wider, lengths, dim=2))
        for i, output in enumerate(as_tuple(outputs)):
            parts = (
                output.unpad() if isinstance(output, PaddedTensor) else output.chunk(len(samples))
            )
            for part, alone in zip(parts, expected, strict=True):
                assert_close(part, alone[i], 1e-9)


@pytest.mark.parametrize("name", FOLLOWED | SPLIT)
def test_check_says_what_ran_sample_by_sample(name):
    torch.manual_seed(1)
    samples = clips()
    inner, _ = exact_case((FOLLOWED | SPLIT)[name], samples)
    inner.add_module("child", nn.Identity())  # a leaf is also named for a single operation
    report = isonorm.check(isonorm.exact(nn.Sequential(nn.Tanh(), inner)), samples, 1)
    assert report.ok
    assert list(report.per_sample) == ["1"] * (name in SPLIT)
    assert all(reason in str(report) for reason in report.per_sample.values())


def test_an_operation_without_a_rule_is_named():
    model = nn.Sequential(
        Call(torch.fft.ihfft), Call(lambda x: torch.fft.fftn(x, dim=(1, 2)), nn.Identity())
    )
    assert isonorm.check(model[:0].append(nn.Tanh()), clips(), 1).per_sample == {}
    report = isonorm.check(isonorm.exact(model), clips(), 1)
    assert report.ok
    assert list(report.per_sample) == ["0"]
    assert "fft_ihfft" in report.per_sample["0"]
    assert "One operation sample by sample in 1: fft_fftn has no rule" in str(report)


def test_outputs_are_plain_or_padded():
    model = Call(
        lambda x: {"y": x * 2, "pooled": x.mean(-1), "peak": [x.max()], "size": x.shape[-1]}
    )
    output = isonorm.exact(model)(isonorm.pad(clips(), 1))
    assert output["y"].lengths.tolist() == [9, 4, 6]
    assert (type(output["pooled"]), vars(output["pooled"])) == (torch.Tensor, {})
    assert_close(output["peak"][0].filled(), torch.stack([x.max() for x in clips()]), 0)
    assert output["size"].tolist() == [9, 4, 6]


@pytest.mark.parametrize("lengths", [(9, 4), (6, 6), (7,), (8, 7)])
@pytest.mark.parametrize(
    "function",
    [lambda x: x[..., ::4] * len(range(x.shape[-1])), lambda x: torch.fft.hfft(x)[..., ::8]],
)
def test_a_sequence_comes_back_padded_whatever_the_lengths(function, lengths):
    assert isinstance(isonorm.exact(Call(function))(isonorm.pad(clips(lengths), 1)), PaddedTensor)


LOSSES = {
    "of positions": lambda x, join: F.mse_loss(join(x), join(x).cos()),
    "of rows": lambda x, join: F.cross_entropy(
        join(frames(x).reshape(-1, 4)), join(x.argmax(1).view(-1))
    ),
    "of a selection": lambda x, join: F.l1_loss(
        join(x[x > 0]), join(x[x > 0] * 2), reduction="sum"
    ),
    "of pooled features": lambda x, join: F.cross_entropy(
        join(x.mean(-1)), join(x.amax(-1).argmax(1))
    ),
    "with a constant target": lambda x, join: F.cross_entropy(
        join(x.mean(-1)), join(torch.ones(len(x)).long())
    ),
    "of single numbers": lambda x, join: F.mse_loss(join(x.max()[None]), join(x.mean()[None])),
    "without a rule": lambda x, join: F.triplet_margin_loss(
        join(x.mean(-1)), join(x.amax(-1)), join(x.amin(-1))
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_sees_the_whole_batch(name):
    samples = clips()
    seen = [[] for _ in samples]
    for x, operands in zip(samples, seen, strict=True):
        LOSSES[name](x[None], lambda value, operands=operands: operands.append(value) or value)
    joined = iter(torch.cat(xs, -1 if xs[0].dim() == 3 else 0) for xs in zip(*seen, strict=True))
    expected = LOSSES[name](samples[0][None], lambda _: next(joined))
    model = isonorm.exact(Call(lambda x: LOSSES[name](x, lambda value: value)))
    loss = model(isonorm.pad(samples, 1))
    assert loss.shape == ()
    assert_close(loss, expected, 1e-12)


@pytest.mark.parametrize("count", [len, lambda x: x.shape[0], lambda x: float(x.size(0))])
def test_a_summed_loss_is_divided_by_the_number_of_samples(count):
    model = isonorm.exact(Call(lambda x: F.l1_loss(x, x * 0, reduction="sum") / count(x)))
    assert_close(model(isonorm.pad(clips(), 1)), torch.cat(clips(), 1).abs().sum() / 3, 1e-12)


def test_train_mode_batch_norm_sees_the_whole_batch():
    def build():
        split = Call(lambda x: x / len(range(x.shape[-1])))
        return nn.Sequential(
            nn.BatchNorm1d(4),
            split,
            nn.BatchNorm1d(4),
            Call(lambda x: x.mean(-1)),
            nn.BatchNorm1d(4),
        ).double()

    model, twin, lengths = isonorm.exact(build()), build(), [9, 4, 6]
    parts = twin[0](torch.cat(clips(), 1)[None]).split(lengths, 2)
    parts = twin[2](torch.cat([twin[1](part) for part in parts], 2)).split(lengths, 2)
    expected = twin[4](torch.cat([twin[3](part) for part in parts]))
    assert_close(model(isonorm.pad(clips(), 1)), expected, 1e-9)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("inner", "why"),
    [
        (nn.BatchNorm1d(4), "batch_norm"),
        (isonorm.BatchNorm1d(4), "batch_norm"),
        (Call(lambda x: F.mse_loss(x, -x)), "mse_loss"),
    ],
)
def test_what_sees_the_whole_batch_cannot_be_split(inner, why):
    split = Call(lambda x: inner(x) * len(range(x.shape[-1])), inner.double())
    model = isonorm.exact(nn.Sequential(nn.Tanh(), split))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(PaddingError, match=f"module '1' .*one number.*{why}.*submodule of its own"):
        model(isonorm.pad(clips(), 1))
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.ones(5),
        lambda x: x * torch.ones(3, 1, 1).expand(-1, 5, 1),
        lambda x: F.max_pool1d(x, 9),
        lambda x: x[:, :, 5],
        lambda x: F.layer_norm(x, (9,)),
        lambda x: x.view(-1, 4, 9),
        lambda x: x if x.shape[-1] > 4 else {}["too short"],
    ],
)
def test_the_error_of_a_sample_alone_arrives_as_it_is(function):
    with pytest.raises((RuntimeError, IndexError, KeyError)) as expected:
        [function(x[None]) for x in clips()]
    model = isonorm.exact(nn.Sequential(nn.Sequential(nn.Tanh(), Call(function))))
    with pytest.raises(expected.type) as actual:
        model(isonorm.pad(clips(), 1))
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))


def test_a_plain_argument_lines_up_with_the_batch():
    def forward(x, scale, position):
        scaled = x * scale.view(x.shape[0], 4, 1) / x.shape[-1]
        return scaled[torch.arange(x.shape[0]), :, position]

    scales, positions = torch.randn(3, 4, dtype=torch.float64), torch.tensor([7, 0, 2])
    output = isonorm.exact(Call(forward))(isonorm.pad(clips(), 1), scales, positions)
    expected = [
        forward(x[None], *rest)
        for x, *rest in zip(clips(), scales, positions[:, None], strict=True)
    ]
    assert_close(output, torch.cat(expected), 1e-12)


@pytest.mark.parametrize("argument", [torch.tensor([1.0, 2, 3]), [1.0, 2.0, 3.0]])
def test_a_plain_argument_is_never_cut_by_guessing(argument):
    def forward(x, gain):
        return x * torch.as_tensor(gain)[:, None, None] * len(range(x.shape[-1]))

    with pytest.raises(PaddingError, match=r"model itself.*argument 'gain' is plain.*through pad"):
        isonorm.exact(Call(forward))(isonorm.pad(clips(), 1), gain=argument)


def test_a_loop_over_the_batch_meets_each_samples_own_row():
    def forward(x, gains):
        return torch.stack([row * gain for row, gain in zip(x, gains, strict=True)])

    output = isonorm.exact(Call(forward))(isonorm.pad(clips(), 1), [1.0, 2.0, 3.0])
    torch.testing.assert_close(output.unpad(), [x * (n + 1) for n, x in enumerate(clips())])


def test_the_caller_is_split_where_a_module_cannot_be():
    inner = Call(lambda x: list(range(x.shape[-1])))
    model = isonorm.exact(Call(lambda x: x * sum(inner(x)), inner))
    assert list(isonorm.check(model, clips(), 1).per_sample) == [""]
    assert_matches_unpadded(model, clips(), (1,), [])


def test_the_mask_and_the_lengths_of_the_batch_are_recognized():
    def forward(x, mask, lengths):
        return x * mask[:, None] * sum(range(int(lengths.max()))) / mask.shape[1]

    def alone(x):
        return forward(x, torch.ones(1, x.shape[-1]), torch.tensor([x.shape[-1]]))

    model = isonorm.exact(Call(forward))
    assert_matches_unpadded(
        lambda x: model(x, x.mask[:, 0].long(), lengths=x.lengths), clips(), (1,), [], alone=alone
    )
    batch = isonorm.pad(clips(), 1)
    assert torch.equal(
        model(batch, batch.mask[:, 0].flip(1), batch.lengths),
        model(batch, batch.mask[:, 0], batch.lengths),
    )


def test_a_mask_with_its_left_half_padded_is_not_taken_for_its_inverse():
    class Sum(nn.Module):
        def forward(self, x, keep):
            return (x * keep).sum(1)

    model, mask = isonorm.exact(Sum()), torch.tensor([[False, False, True, True]])
    batch = isonorm.as_padded(torch.ones(1, 4), mask=mask, dim=1)
    for keep in mask, ~mask:
        with pytest.raises(PaddingError, match="must line up"):
            model(batch, keep)
    for keep in mask.long(), isonorm.as_padded(mask, mask=mask, dim=1):
        assert model(batch, keep).tolist() == [2.0]


@pytest.mark.parametrize(
    ("row", "other"), [([0, 1, 0, 1], [0, 1, 1, 0]), ([0, 1, 1, 1], [1, 0, 1, 1])]
)
def test_the_mask_of_a_moved_batch_is_told_from_its_inverse_and_from_other_masks(row, other):
    mask = torch.tensor([row]).bool()
    x = torch.tensor([[1.0, 2.0, 4.0, 8.0]])
    batch = isonorm.as_padded(x, mask=mask, dim=1)
    model = isonorm.exact(Call(lambda x, hidden: x.masked_fill(hidden, 0).sum(1)))
    assert model(batch, ~mask).item() == x[mask].sum()
    assert model(batch, mask).item() == 0
    with pytest.raises(PaddingError, match="must line up"):
        model(batch, torch.tensor([other]).bool())


AFTER_THE_MODEL = {
    "pooling": lambda h, mask, labels: (h * mask[..., None]).sum(1),
    "filling": lambda h, mask, labels: h.masked_fill(mask[..., None] == 0, 0).sum(1),
    "product": lambda h, mask, labels: torch.einsum("ntc,nt->nc", h, mask.float()),
    "indexing": lambda h, mask, labels: h[mask.bool()].sum(0),
    "loss": lambda h, mask, labels: F.cross_entropy(h.mT, labels),
    "flat loss": lambda h, mask, labels: F.cross_entropy(h.flatten(0, 1), labels.flatten()),
    "shifted loss": lambda h, mask, labels: F.cross_entropy(h[:, :-1].mT, labels[:, :-1]),
}


@pytest.mark.parametrize("use", AFTER_THE_MODEL.values(), ids=AFTER_THE_MODEL)
def test_a_tokenizers_mask_lines_up_after_the_model_and_its_labels_must_move_too(use):
    ids, model = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 1]]), isonorm.exact(nn.Embedding(10, 3))
    labels = torch.tensor([[-100, -100, 1, -100], [0, 1, 2, -100]])
    fields = (ids != 0).long(), labels
    hidden, *moved = [isonorm.as_padded(x, mask=ids != 0, dim=1) for x in (ids, *fields)]
    hidden = model(hidden)
    torch.testing.assert_close(use(hidden, *moved), use(model(ids), *fields))
    if "loss" in next(name for name, own in AFTER_THE_MODEL.items() if own is use):
        with pytest.raises(PaddingError, match=r"must line up.*same mask"):
            use(hidden, *fields)
    else:
        torch.testing.assert_close(use(hidden, *fields), use(model(ids), *fields))


def test_what_lines_up_with_a_moved_batch_is_accepted():
    mask = torch.tensor([[0, 0, 1], [1, 1, 1]])
    x = isonorm.as_padded(torch.ones(2, 3), mask=mask, dim=1)
    assert (x * x.mask).masked_fill(~x.mask, 5).sum(1).tolist() == [1, 3]
    assert (x * torch.tensor([1, 2, 4])).sum(1).tolist() == [1, 7]
    assert (x * torch.tensor([[2], [3]]).expand(2, 3)).sum(1).tolist() == [2, 9]


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_split_module_gets_its_gradient_in_its_own_layout(norm):
    norm = norm(4, affine=True).double().eval()
    conv = nn.Conv2d(4, 4, 3).double().to(memory_format=torch.channels_last)
    split = Call(lambda x: norm(x * int(x.shape[-1])), norm)
    last = Call(lambda x: conv(x.contiguous(memory_format=torch.channels_last)), conv)
    model = isonorm.exact(nn.Sequential(split, last))
    samples = [torch.randn(4, h, w, dtype=torch.float64) for h, w in [(5, 7), (6, 4)]]

    def alone(x):  # all contiguous, where torch's gradients are right
        return F.conv2d(split(x), conv.weight.contiguous(), conv.bias)

    assert_matches_unpadded(model, samples, (1, 2), model.parameters(), alone=alone)


def test_a_plain_argument_that_was_padded_on_the_left_raises():
    ids = torch.tensor([[0, 0, 5], [7, 8, 9]])
    model, batch = isonorm.exact(Call(torch.add)), isonorm.as_padded(ids, mask=ids != 0, dim=1)
    assert torch.equal(model(batch, torch.ones_like(ids)), batch + 1)
    with pytest.raises(PaddingError, match=r"must line up.*same mask"):
        model(batch, ids)


@pytest.mark.parametrize(
    "question", [lambda x: x.shape[1:].numel(), lambda x: x.is_same_size(x[..., :6]) + 1]
)
def test_questions_about_sizes_get_each_samples_answer(question):
    assert_matches_unpadded(isonorm.exact(Call(lambda x: x * question(x))), clips(), (1,), [])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_submodule_runs_for_each_sample():
    model = isonorm.exact(nn.Sequential(torch.jit.script(nn.Softmax(-1))))
    assert_matches_unpadded(model, clips(), (1,), [])


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"must be an nn\.Module: got function"):
        isonorm.exact(lambda x: x)
