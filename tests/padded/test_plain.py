"""`exact` on plain tensors, with models of the user's own."""

import copy
import pickle
import threading
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint

import isonorm

from .oracle import assert_close, assert_gradients_close, objective
from .plain import SIDES, assert_rows, padded

LENGTHS = [9, 4, 7]


def clips(lengths=LENGTHS, width=4):
    torch.manual_seed(0)
    return [torch.randn(n, width, dtype=torch.float64) for n in lengths]


class Masked(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, attention_mask=None, other=None):
        return self.body(x) if other is None else self.body(x, other)


def centered(x):
    return x - x.mean(1, keepdim=True)


class Speech(nn.Module):
    """It uses its lengths as such models do, and leaks through its convolution and its norm."""

    def __init__(self, total_length=False):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 6, 3, 2, 1), nn.GroupNorm(2, 6)
        self.lstm = nn.LSTM(6, 3, batch_first=True, bidirectional=True)
        self.after, self.total_length = nn.Conv1d(6, 5, 3, padding=1), total_length
        self.double()

    def forward(self, x, lengths):
        x, lengths = self.norm(self.conv(x.mT)).mT, (torch.as_tensor(lengths) + 1) // 2
        x = x * (torch.arange(x.shape[1]) < lengths[:, None]).unsqueeze(2)
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, (h, _) = self.lstm(packed)
        total = x.shape[1] if self.total_length else None
        x, _ = pad_packed_sequence(output, batch_first=True, total_length=total)
        return centered(self.after(x.tanh().mT + 1).mT), h.transpose(0, 1), lengths


@pytest.mark.parametrize("kind", [torch.tensor, list])
@pytest.mark.parametrize("total_length", [False, True])
def test_a_model_that_takes_lengths(kind, total_length):
    model, samples = Speech(total_length), clips()
    expected = [model(x[None], [len(x)]) for x in samples]
    x = padded(samples, extra=2 * total_length)[0].requires_grad_()
    stock = model(x, LENGTHS)
    y, h, lengths = isonorm.exact(model, lengths="lengths", strict=True)(x, kind(LENGTHS))
    assert (y.shape, type(lengths), lengths.tolist()) == (stock[0].shape, torch.Tensor, [5, 2, 4])
    assert_rows(y, [own[0][0] for own in expected])
    assert_close(h, torch.cat([own[1] for own in expected]), 1e-9)
    wanted = sum(objective(own[0]) for own in expected)
    found = sum(objective(row[:n]) for row, n in zip(y, lengths, strict=True))
    grads = [torch.autograd.grad(loss, list(model.parameters())) for loss in (found, wanted)]
    assert_gradients_close(*grads, 1e-9)


@pytest.mark.parametrize("dim", [0, 2, -1])
def test_dim_counts_on_the_batch(dim):
    class Scaled(nn.Module):
        def forward(self, x, valid):
            return x / x.shape[dim]

    (x, mask), order = padded(clips()), (1, 0, 2) if dim == 0 else (0, 2, 1)
    y = isonorm.exact(Scaled(), mask="valid", dim=dim)(x.permute(order), mask)
    assert_rows(y.permute(order), [x / len(x) for x in clips()])


def test_lengths_along_two_dimensions():
    class Pool(nn.Module):
        def forward(self, images, *, sizes):
            return images.mean((2, 3))

    images = torch.randn(2, 3, 5, 6)
    y = isonorm.exact(Pool(), lengths="sizes", dim=(2, 3))(images, sizes=[(5, 2), (3, 6)])
    assert_close(
        y, torch.stack([images[0, :, :, :2].mean((1, 2)), images[1, :, :3].mean((1, 2))]), 1e-6
    )


@pytest.mark.parametrize("side", [*SIDES, "holes"])
@pytest.mark.parametrize("lengths", [LENGTHS, [5], [6, 6]], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        lambda x, other: centered(x) * other[..., None].cumsum(2),
        lambda x, other: centered(x + other[:, : x.shape[1], None]),
        lambda x, other: centered(x * other.view(x.shape[0], x.shape[1], 1)),
        lambda x, other: (x.flatten(0, 1) * other.view(-1, 1)).view(x.shape).cumsum(1),
        lambda x, other: x + torch.arange(11.0)[None, : x.shape[1], None],
        lambda x, other: torch.cat([x[:, :1], x[:, :-1]], 1) / x.abs().max(),
    ],
)
def test_other_arguments_line_up_where_the_caller_has_them(body, lengths, side):
    samples = clips(lengths)
    (x, mask), (other, _) = (padded(own, side, 2) for own in (samples, [x[:, 0] for x in samples]))
    y = isonorm.exact(Masked(body), strict=True)(x, mask, other)
    assert_rows(y, [body(x[None], x[None, :, 0])[0] for x in samples], mask)


@pytest.mark.parametrize("side", SIDES)
def test_shifted_labels_line_up(side):
    def loss(x, labels):
        return F.cross_entropy(centered(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    samples = clips()
    labels = [x.argmax(1) for x in samples]
    expected = sum(
        loss(x[None], y[None]) * (len(x) - 1) for x, y in zip(samples, labels, strict=True)
    )
    actual = isonorm.exact(Masked(loss))(*padded(samples, side), padded(labels, side)[0])
    assert_close(actual, expected / (sum(LENGTHS) - 3), 1e-9)


@pytest.mark.parametrize("side", [*SIDES, "holes"])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: torch.cat([x.new_ones(x.shape[0], 2, 4), x], 1),
        lambda x: torch.cat([x, x.new_ones(x.shape[0], 2, 4)], 1),
        lambda x: torch.cat([x, 2 * x, x.new_ones(x.shape[0], 2, 4)], 1)[:, :-1],
        lambda x: torch.cat([x, 2 * x]),
        lambda x: x[[2, 0]],
        lambda x: x.flatten(0, 1),
        lambda x: x @ x.mT,
        lambda x: x.permute(2, 1, 0),
    ],
)
def test_each_position_is_where_stock_has_it(body, side):
    x, mask = padded(clips(), side, 1, fill=0)
    assert_close(isonorm.exact(Masked(body))(x, mask), body(x), 1e-9)


@pytest.mark.parametrize("side", SIDES)
def test_the_padding_keeps_its_side_through_a_stride(side):
    conv, (x, mask) = nn.Conv1d(4, 2, 3, 2).double(), padded(clips(), side, 4)
    y = isonorm.exact(Masked(lambda x: conv(x.mT).mT))(x, mask)
    assert y.shape == (3, 6, 2)
    assert_rows(y, [conv(x.T).T for x in clips()], side)


def test_holes_have_no_place_after_a_stride():
    with pytest.raises(isonorm.PaddingError, match="cannot tell where"):
        isonorm.exact(Masked(lambda x: x[:, ::2]))(*padded(clips(), "holes"))


def test_every_kind_of_output_is_plain():
    def body(x):
        found = dict(table=torch.arange(x.shape[1]), picked=x[x > 0], shape=x.shape)
        return types.SimpleNamespace(loss=x.square().mean(), rest=[found, x.max(2)])

    x, mask = padded(clips(), extra=1)
    y = isonorm.exact(Masked(body))(x, mask)
    (found, peaks), values = y.rest, torch.cat(clips())
    assert_close(y.loss, values.square().mean(), 1e-9)
    assert_close(found["picked"], values[values > 0], 0)
    assert (found["table"].tolist(), found["shape"]) == ([*range(9), 0], x.shape)
    assert_rows(peaks.values, [x.amax(1) for x in clips()])


def test_a_write_to_the_input_reaches_the_callers_tensor():
    x, mask = padded(clips(), "left", fill=0)
    isonorm.exact(Masked(lambda x: x.sub_(x.mean(1, keepdim=True))))(x, mask)
    assert_rows(x, [x - x.mean(0) for x in clips()], "left")


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, [3, 1, 2]], ids=["T > N", "T = N"])
@pytest.mark.parametrize("is_additive", [False, True])
def test_src_key_padding_mask(batch_first, lengths, is_additive):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).double().eval()
    (x, mask), expected = padded(clips(lengths)), [model(x) for x in clips(lengths)]
    mask = mask.double().log() if is_additive else mask == 0
    y = isonorm.exact(model)(x.transpose(0, int(not batch_first)), src_key_padding_mask=mask)
    assert_rows(y.transpose(0, int(not batch_first)), expected)


@pytest.mark.parametrize(
    "as_mask", [lambda mask: mask == 0, lambda mask: mask], ids=["bool", "int"]
)
def test_padding_mask_in_fairseqs_sense_and_in_transformers(as_mask):
    class Audio(nn.Module):
        def encode(self, source, padding_mask):
            return centered(source.mT)

    x, mask = padded(clips(), extra=1)
    model = isonorm.exact(Audio())
    assert_rows(model.encode(x.mT, as_mask(mask)), [x - x.mean(0) for x in clips()])
    with pytest.raises(ValueError, match=r"'padding_mask'.*Invert the mask"):
        model.encode(x.mT, as_mask(1 - mask))


def test_features_with_time_last_are_cut_unless_the_model_has_a_fixed_window():
    class Encoder(nn.Module):
        def forward(self, input_features, attention_mask):
            return input_features.mean(2)

    (x, mask), model = padded(clips(), fill=0), isonorm.exact(Encoder())
    assert_close(model(x.mT, mask), torch.stack([x.mean(0) for x in clips()]), 1e-9)
    model.config = types.SimpleNamespace(max_source_positions=9)
    assert_close(model(x.mT, mask), x.mean(1), 1e-9)


def test_the_outermost_module_that_gets_a_mask_makes_the_batch():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = Masked(lambda x: x.mean(1))

        def forward(self, a, b, attention_mask=None, a_mask=None, b_mask=None):
            return self.tower(a, a_mask) @ self.tower(b, b_mask).T

    others = clips([2, 5, 3])
    (a, a_mask), (b, b_mask) = padded(clips()), padded(others, "left")
    means = [torch.stack([x.mean(0) for x in own]) for own in (clips(), others)]
    model = isonorm.exact(Towers())
    for masks in dict(a_mask=a_mask), dict(attention_mask=a_mask):
        assert_close(model(a, b, b_mask=b_mask, **masks), means[0] @ means[1].T, 1e-9)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Masked(centered)

    def forward(self, x, mask, at=None):
        h = self.encoder(x, attention_mask=mask)
        return h.abs().mean(1) if at is None else h[torch.arange(len(x)), at + 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", SIDES)
def test_the_code_around_an_inner_module_that_gets_the_mask_is_exact(side):
    expected = torch.cat([centered(x[None]).abs().mean(1) for x in clips()])
    assert_close(isonorm.exact(Wrapper())(*padded(clips(), side)), expected, 1e-9)


@pytest.mark.parametrize("mask", [None, "mask"])
def test_an_argument_that_holds_positions_needs_the_padding_on_the_right(mask):
    model, at = isonorm.exact(Wrapper(), mask=mask), torch.tensor([3, 2, 3])
    expected = torch.stack([centered(x[None])[0, n] for x, n in zip(clips(), at, strict=True)])
    assert_close(model(*padded(clips()), at), expected, 1e-9)
    with pytest.raises(isonorm.PaddingError, match="positions"):
        model(*padded(clips(), "left"), at)


def test_labels_are_no_positions():
    model, labels = Masked(lambda x, y: F.cross_entropy(x.mean(1), y)), torch.tensor([3, 2, 3])
    expected = F.cross_entropy(torch.stack([x.mean(0) for x in clips()]), labels)
    assert_close(isonorm.exact(model)(*padded(clips(), "left"), labels), expected, 1e-9)


@pytest.mark.filterwarnings("ignore:.*runs sample by sample")
@pytest.mark.parametrize("lengths", [[4], [4, 4], LENGTHS], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        lambda x: torch.stack([x[:, t] * t for t in range(x.shape[1])], 1),
        lambda x: torch.stack([x[:, t] for t in range(0, x.shape[1], 2)], 1),
        lambda x: x.topk(2, 1).values,
        lambda x: x.median(1).values[:, None],
        lambda x: x * torch.div(x.shape[1], 2, rounding_mode="trunc"),
    ],
)
def test_shapes_that_no_sample_shows(body, lengths):
    x, mask = padded(clips(lengths), "left", 4, fill=0)
    y = isonorm.exact(Masked(body))(x, mask)
    assert y.shape == body(x).shape
    assert_rows(y, [body(x[None])[0] for x in clips(lengths)], "left")


@pytest.mark.parametrize("side", SIDES)
def test_pad_sequence_in_a_loop_over_the_batch(side):
    def body(x):
        return pad_sequence([row[::2] for row in x], True, -1.0, side).mean(1)

    expected = torch.stack([x[::2].mean(0) for x in clips()])
    assert_close(isonorm.exact(Masked(body), strict=True)(*padded(clips())), expected, 1e-9)


def test_a_dict_of_features_gets_the_results_and_keeps_its_inputs():
    class Features(nn.Module):
        def forward(self, features):
            features["tokens"] = centered(features["x"])
            return features

    x, mask = padded(clips(), "left")
    features = {"x": x, "attention_mask": mask}
    assert isonorm.exact(Features())(features) is features
    assert features["x"] is x
    assert features["attention_mask"] is mask
    assert_rows(features["tokens"], [x - x.mean(0) for x in clips()], "left")


def test_rows_of_packed_samples():
    class Packed(nn.Module):
        def forward(self, x, position_ids, attention_mask, weights):
            return centered(x * weights[..., None]) + position_ids[..., None]

    a, b, c = samples = clips()
    x, mask = padded([torch.cat([a, b]), c])
    positions = padded([torch.tensor([*range(9), *range(4)]), torch.arange(7)], fill=0)[0]
    expected = [centered((x * x[:, :1])[None])[0] + torch.arange(len(x))[:, None] for x in samples]
    assert_rows(isonorm.exact(Packed())(x, positions, mask, x[..., 0]), expected, mask)


def test_a_split_method_keeps_the_layout():
    model = isonorm.exact(Masked(lambda x: x * len(range(x.shape[1]))))
    with pytest.warns(UserWarning, match="sample by sample"):
        y = model(*padded(clips(), "left", 2))
    assert y.shape[1] == 11
    assert_rows(y, [x * len(x) for x in clips()], "left")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model(reentrant):
    model, (x, mask) = isonorm.exact(Masked(lambda x: centered(x).exp())), padded(clips(), "left")
    checkpoint(model, x.requires_grad_(), mask, use_reentrant=reentrant).sum().backward()
    assert_rows(x.grad, [centered(centered(x[None]).exp())[0] for x in clips()], "left")


def test_hooks_on_the_model_see_the_callers_tensors():
    model, seen = isonorm.exact(Masked(centered)), []
    model.register_forward_hook(lambda _, args, y: seen.extend([*args, y]))
    model(*padded(clips()))
    assert [type(x) for x in seen] == [torch.Tensor] * 3


def test_replicas_in_threads_share_what_is_known_about_the_model():
    """As `nn.DataParallel` makes and calls them, which it does only on GPUs."""
    model = isonorm.exact(Masked(lambda x: x * len(range(x.shape[1]))))
    (x, mask), results = padded(clips([9, 4, 7, 3])), {}
    with pytest.warns(UserWarning, match="sample by sample"):
        model._replicate_for_data_parallel()(x, mask)

    def run(n):
        results[n] = model._replicate_for_data_parallel()(x.chunk(2)[n], mask.chunk(2)[n])

    with warnings.catch_warnings(action="error"):
        threads = [threading.Thread(target=run, args=[n]) for n in range(2)]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))
    assert_rows(torch.cat([results[0], results[1]]), [x * len(x) for x in clips([9, 4, 7, 3])])


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_options(twin):
    model, x = isonorm.exact(Speech(), lengths="lengths"), padded(clips())[0]
    torch.testing.assert_close(twin(model)(x, LENGTHS), model(x, LENGTHS))


def test_a_batch_of_one_without_padding_runs_as_stock():
    assert isonorm.exact(Masked(type))(*padded(clips([5]))) is torch.Tensor


def test_a_batch_that_says_nothing_runs_as_stock_and_warns_once():
    model, x = isonorm.exact(Masked(centered)), padded(clips(), fill=0)[0]
    with warnings.catch_warnings(record=True, action="always") as seen:
        model(x[:1])
        assert not seen
        assert_close(model(x) + model(x, torch.ones(3, 1, 9, 9)), 2 * centered(x), 0)
    (warning,) = seen
    assert "return_attention_mask=True" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.filterwarnings("error")
def test_mask_false_leaves_the_padding_in():
    x, mask = padded(clips(), fill=0)
    assert_close(isonorm.exact(Masked(centered), mask=False)(x, mask), centered(x), 0)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(3, 8), r"must have shape \(3, 9\): got \(3, 8\)"),
        (torch.ones(3, 10), r"must have shape \(3, 9\): got \(3, 10\)"),
        (torch.ones(9, 9).tril(), r"must have shape \(3, 9\)"),
        (torch.full((3, 9), 2), "one value for valid positions.*got 2"),
        (torch.eye(9)[[0, 1, 2]] * torch.tensor([[1], [0], [1]]), "none of sample 1's"),
    ],
)
def test_a_mask_that_does_not_fit_raises_before_the_model_runs(mask, message):
    with pytest.raises(ValueError, match=f"'attention_mask' does not fit.*{message}"):
        isonorm.exact(Masked(pytest.fail))(padded(clips())[0], mask)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([9, 4], "an entry per sample"), ([10, 4, 7], "between 0 and"), (torch.ones(3), "integer")],
)
def test_lengths_that_do_not_fit(lengths, message):
    with pytest.raises(ValueError, match=f"'lengths' does not fit.*{message}"):
        isonorm.exact(Speech(), lengths="lengths")(padded(clips())[0], lengths)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(lengths="lens"), ValueError, r"lengths='lens' names no argument.*\['x', 'lengths'\]"),
        (dict(mask="valid"), ValueError, "mask='valid' names no argument"),
        (dict(mask="x", lengths="lengths"), ValueError, "one of mask and lengths"),
        (dict(lengths=torch.tensor([3])), TypeError, "the name of"),
        (dict(mask=True), TypeError, "the name of"),
        (dict(dim=1.0), TypeError, "integers"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, error, message):
    model = Speech()
    with pytest.raises(error, match=message):
        isonorm.exact(model, **options)
    assert type(model) is Speech


def test_as_padded_takes_a_mask_for_several_dimensions():
    images, mask = torch.randn(2, 3, 4, 5), torch.zeros(2, 4, 5, dtype=torch.bool)
    mask[0, :2], mask[1, 1:, 2:] = True, True
    batch = isonorm.as_padded(images, mask=mask, dim=(2, 3))
    torch.testing.assert_close(batch.unpad(), [images[0, :, :2], images[1, :, 1:, 2:]])
    mask[1, 0, 0] = True
    with pytest.raises(ValueError, match="whole rows and columns"):
        isonorm.as_padded(images, mask=mask, dim=(2, 3))
