"""Making batches, taking them apart, and the operations that involve more than one sample."""

import io
import math
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import isonorm
from isonorm import PaddedTensor

from .oracle import poisoned


@pytest.fixture
def samples():
    return [torch.randn(4, n, dtype=torch.float64, requires_grad=True) for n in (7, 3, 5)]


def test_pad_and_unpad(samples):
    batch = isonorm.pad(iter(samples), dim=-1)
    assert batch.filled().shape == (3, 4, 7)
    assert batch.lengths.dtype == torch.int64
    assert batch.lengths.tolist() == [7, 3, 5]
    assert torch.equal(batch.mask, isonorm.lengths_to_mask([7, 3, 5], 7)[:, None])
    assert torch.equal(batch.filled(-1)[1], F.pad(samples[1], (0, 4), value=-1))
    assert {type(x) for x in (batch.lengths, batch.mask, batch.filled(), *batch.unpad())} == {
        torch.Tensor
    }
    torch.testing.assert_close(batch.unpad(), samples, rtol=0, atol=0)
    assert all(grad.eq(1).all() for grad in torch.autograd.grad(batch.sum(), samples))


def test_several_padded_dimensions_with_the_batch_anywhere():
    tensor = torch.randn(5, 3, 2, 6)
    batch = isonorm.as_padded(tensor, [(4, 5), (6, 2)], dim=(-1, 0), batch_dim=2)
    assert type(tensor) is torch.Tensor
    assert batch.lengths.tolist() == [[5, 4], [2, 6]]
    assert batch.mask.shape == (5, 1, 2, 6)
    torch.testing.assert_close(batch.unpad(), [tensor[:, :, 0, :4], tensor[:2, :, 1]])


def test_a_batch_shares_no_lengths_or_mask_with_its_user():
    lengths = torch.tensor([3, 1])
    batch = isonorm.as_padded(torch.ones(2, 3), lengths, dim=1)
    for tensor in lengths, batch.lengths, batch.mask, batch.filled():
        tensor.zero_()
    assert batch.sum(1).tolist() == [3, 1]


@pytest.mark.parametrize("lengths", [[3, 1], [3, 3]])
def test_as_padded_gives_a_view(lengths):
    tensor = torch.ones(2, 3)
    batch = isonorm.as_padded(tensor, lengths, dim=1)
    tensor.mul_(2)
    assert batch.sum(1).tolist() == [2 * n for n in lengths]
    batch += 1
    assert torch.equal(tensor, 2.0 + batch.mask)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (2, 0, 1, 3)])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.batch_norm(x[..., 0], None, None, training=True),
        lambda x: F.group_norm(x, 2),
        F.instance_norm,
        lambda x: F.layer_norm(x, (3,)),
        lambda x: x.softmax(2),
        F.gelu,
        lambda x: F.conv2d(x, torch.ones(2, 4, 3, 3)),
    ],
)
def test_results_have_torchs_layout_so_that_a_later_view_works(call, order):
    tensor = torch.empty_permuted((2, 4, 7, 3), order).normal_().requires_grad_()
    result, stock = call(isonorm.as_padded(tensor, [7, 4], dim=2)), call(tensor)
    assert result.is_contiguous() or not stock.is_contiguous()
    torch.testing.assert_close(result.view(2, -1).unpad()[1], result.unpad()[1].flatten())


def test_lengths_on_a_device_without_values():
    batch = isonorm.pad([torch.ones(2, 9), torch.ones(2, 5)], 1).to("meta")
    output = torch.nn.Conv1d(2, 2, 3, 2, device="meta")(batch).softmax(-1)
    assert (output.device.type, output.mask.device.type) == ("meta", "meta")
    assert output.lengths.tolist() == [4, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: isonorm.pad([]), ValueError, "at least one sample"),
        (lambda: isonorm.pad([[1, 2]]), TypeError, "sample 0 must be a tensor: got list"),
        (
            lambda: isonorm.pad([torch.ones(2, 3), torch.ones(2, 4)]),
            ValueError,
            r"only along dim=0.*\(2, 4\) for sample 1",
        ),
        (lambda: isonorm.pad([torch.ones(2), torch.ones(2, 4)]), ValueError, "only along"),
        (lambda: isonorm.pad([torch.ones(2), torch.ones(3).double()]), ValueError, "float64"),
        (lambda: isonorm.pad([torch.ones(2)], 1), ValueError, "that has 1: got 1"),
        (lambda: isonorm.pad([torch.ones(())]), ValueError, "that has 0"),
        (lambda: isonorm.pad([torch.ones(2, 2)], (1, -1)), ValueError, "distinct"),
        (lambda: isonorm.pad([torch.ones(2, 2)], ()), ValueError, "distinct"),
        (lambda: isonorm.pad([torch.ones(2, 2)], 1.0), TypeError, "integers"),
        (lambda: isonorm.pad([torch.ones(2).to_sparse()]), ValueError, "dense"),
        (lambda: isonorm.as_padded(isonorm.pad([torch.ones(2)]), [1], dim=1), ValueError, "filled"),
        (lambda: isonorm.as_padded(torch.ones(2, 3), [1, 4], dim=1), ValueError, "size 3: got 4"),
        (lambda: isonorm.as_padded(torch.ones(2, 3), [1, -1], dim=1), ValueError, "got -1"),
        (lambda: isonorm.as_padded(torch.ones(2, 3), [1.0, 0.5], dim=1), ValueError, "integers"),
        (lambda: isonorm.as_padded(torch.ones(2, 3), [1], dim=1), ValueError, "entry per sample"),
        (lambda: isonorm.as_padded(torch.ones(2, 3), [1, 1], dim=0), ValueError, "dim=1"),
        (
            lambda: isonorm.as_padded(torch.ones(2, 3, 3), [1, 1], dim=(1, 2)),
            ValueError,
            r"\(N, 2\)",
        ),
        (lambda: PaddedTensor([1.0]), TypeError, "isonorm.pad"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_choosing_samples(samples):
    x = isonorm.pad(samples, 1)
    chosen = {
        (1, 2): [
            x[1:],
            x.narrow(0, 1, 2),
            x[torch.tensor([False, True, True])],
            x.split([1, 2])[1],
        ],
        (2, 0): [
            x[[2, 0]],
            x.index_select(0, torch.tensor([2, 0])),
            x.mT.transpose(0, 1)[:, [-1, 0]].permute(1, 2, 0),
        ],
        (2, 1, 0): [x.flip(0)],
        (1, 0, 1, 2): [torch.cat([x[1:2], x])],
    }
    for order, batches in chosen.items():
        for batch in batches:
            torch.testing.assert_close(batch.unpad(), [samples[n] for n in order])
    torch.testing.assert_close([x[0], x[-2], x.select(0, 2)], samples)
    torch.testing.assert_close(list(x), samples)
    torch.testing.assert_close(x.permute(2, 0, 1)[6, 0], samples[0][:, 6])
    torch.testing.assert_close(
        [x[1, :, -1], x[2, 1:, None, :-1]], [samples[1][:, -1], samples[2][1:, None, :-1]]
    )


def labels(x):
    return x[:, 0].detach().sigmoid().mul(4).long()


WEIGHT = torch.tensor([0.5, 1.0, 2.0, 3.0], dtype=torch.float64)
JOINED = {
    **{
        name: getattr(torch, name)
        for name in ["sum", "mean", "prod", "max", "min", "var", "std", "norm", "median"]
    },
    "per channel": lambda x: torch.stack(torch.var_mean(x, (0, 2))),
    "einsum": lambda x: torch.einsum("nct,ndt->cd", x, x),
    "rows": lambda x: x.mT.reshape(-1, 4).mean(0),
    "batch norm of rows": lambda x: (
        F.batch_norm(x.mT.reshape(-1, 4), None, None, training=True).pow(3).sum()
    ),
    "mask": lambda x: x.mT[x[:, 0] > 0],
    "plain mask": lambda x: x.mT[torch.ones(x.mT.shape[:2], dtype=torch.bool)],
    "masked_select": lambda x: x.mT.masked_select(x.mT > 0),
    **{
        f"{loss.__name__}, {reduction}": lambda x, f=loss, r=reduction: f(
            x.sigmoid(), x.cos().square(), reduction=r
        )
        for loss in (
            F.l1_loss,
            F.mse_loss,
            F.smooth_l1_loss,
            F.huber_loss,
            F.binary_cross_entropy,
            F.binary_cross_entropy_with_logits,
            F.poisson_nll_loss,
        )
        for reduction in ("mean", "sum")
    },
    "weighted mse": lambda x: F.mse_loss(x, x.cos(), weight=x.detach().exp()),
    "pos_weight": lambda x: F.binary_cross_entropy_with_logits(
        x, x.sigmoid(), pos_weight=WEIGHT[:, None]
    ),
    "kl_div of rows": lambda x: F.kl_div(
        x.mT.flatten(0, 1).log_softmax(1),
        x.mT.flatten(0, 1).cos().softmax(1),
        reduction="batchmean",
    ),
    "cross entropy": lambda x: F.cross_entropy(
        x, labels(x), WEIGHT, ignore_index=1, label_smoothing=0.1
    ),
    "cross entropy of rows": lambda x: F.cross_entropy(x.mT.reshape(-1, 4), labels(x).view(-1)),
    "soft labels": lambda x: F.cross_entropy(x, x.cos().softmax(1), WEIGHT),
    "nll": lambda x: torch.nn.NLLLoss(reduction="sum")(x.log_softmax(1), labels(x)),
}


@pytest.mark.parametrize("name", JOINED)
def test_across_the_batch_the_samples_are_joined(name, samples):
    leaf, batch = poisoned(samples, (1,))
    actual, expected = JOINED[name](batch), JOINED[name](torch.cat(samples, 1)[None])
    torch.testing.assert_close(torch.tensor(actual.tolist(), dtype=expected.dtype), expected)
    (grad,) = torch.autograd.grad(actual.square().sum(), leaf)
    torch.testing.assert_close(
        grad, isonorm.pad(torch.autograd.grad(expected.square().sum(), samples), 1).filled()
    )


def test_plain_targets_may_hold_anything_in_the_padding(samples):
    leaf, x = poisoned(samples, (1,))
    for loss, target, junk in (
        (F.cross_entropy, labels(x), 99),
        (F.mse_loss, x.cos().detach(), torch.nan),
    ):
        actual, expected = loss(x, target.filled(junk)), loss(x, target)
        assert actual == expected
        assert torch.autograd.grad(actual, leaf)[0].isfinite().all()


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("size_average", [False, True])
def test_deprecated_arguments_of_a_loss_override_its_reduction(size_average, reduction):
    samples, target = (
        [torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0.0, 1.0])],
        torch.tensor([0, 1]),
    )
    options, batch = dict(size_average=size_average, reduction=reduction), isonorm.pad(samples)
    expected = F.cross_entropy(batch.filled(-math.inf), target, **options)
    torch.testing.assert_close(F.cross_entropy(batch, target, **options), expected)
    expected = F.mse_loss(torch.cat(samples), torch.zeros(5), **options)
    torch.testing.assert_close(F.mse_loss(batch, torch.zeros_like(batch), **options), expected)


def test_ctc_loss(samples):
    leaf, x = poisoned(samples, (1,))
    texts = [torch.tensor(text) for text in ([1, 2, 3], [2], [3, 1])]
    targets = isonorm.pad(texts)
    actual = F.ctc_loss(x.permute(2, 0, 1).log_softmax(-1), targets, x.lengths, targets.lengths)
    expected = sum(
        F.ctc_loss(s.T[:, None].log_softmax(-1), t[None], [s.shape[1]], [len(t)]) / 3
        for s, t in zip(samples, texts, strict=True)
    )
    torch.testing.assert_close(actual, expected)
    grads = isonorm.pad(torch.autograd.grad(expected, samples), 1).filled()
    torch.testing.assert_close(torch.autograd.grad(actual, leaf)[0], grads)


def test_comparisons_ignore_the_padding(samples):
    x, clean = poisoned(samples, (1,))[1], isonorm.pad(samples, 1)
    assert torch.equal(x, clean)
    assert torch.allclose(x, clean + 1e-12)
    assert not torch.allclose(x, clean + 1)
    assert x.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_mean_counts_and_sums_in_float32(dtype):
    x = isonorm.pad([torch.full((70001,), 3.0, dtype=dtype), torch.full((257,), 3.0, dtype=dtype)])
    assert x.mean(1).dtype == dtype
    assert x.mean(1).tolist() == [3, 3]
    assert x.std(1).tolist() == [0, 0]


def test_the_mean_of_an_empty_sample_is_zero():
    x = isonorm.pad([torch.tensor([1.0, 3.0]), torch.ones(0)]).requires_grad_()
    assert x.mean(1).tolist() == [2, 0]
    assert torch.autograd.grad(x.mean(1).sum(), x)[0].filled().isfinite().all()


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_mask_moves_the_valid_positions_to_the_front(batch_first, dtype):
    mask = torch.tensor([[0, 0, 1, 1], [1, 0, 1, 0], [1, 1, 1, 0], [0, 0, 0, 0]], dtype=dtype)
    x = torch.randn(4, 3, 4).masked_fill(mask[:, None] == 0, torch.nan).requires_grad_()
    given, dims = (
        (x, {"dim": 2}) if batch_first else (x.permute(2, 1, 0), {"dim": 0, "batch_dim": 2})
    )
    batch = isonorm.as_padded(given, mask=mask, **dims)
    assert batch.filled().shape == given.shape
    parts = [part if batch_first else part.T for part in batch.unpad()]
    torch.testing.assert_close(parts, [row[:, own != 0] for row, own in zip(x, mask, strict=True)])
    assert torch.equal(torch.autograd.grad(batch.sum(), x)[0], mask[:, None].expand_as(x).float())


def test_dicts_and_tuples_are_batched_field_by_field():
    pair = namedtuple("pair", "image score")
    samples = [
        {
            "ids": [1, 2],
            "wave": np.ones((2, 5)),
            "label": 1,
            "name": "a",
            "none": None,
            "pair": pair(torch.ones(3, 2, 4), 1),
        },
        {
            "label": 0,
            "ids": [],
            "wave": np.ones((2, 3)),
            "name": "b",
            "none": None,
            "pair": pair(torch.ones(3, 5, 1), 0.5),
        },
    ]
    batch = isonorm.pad(samples, {"wave": 1, "pair": [(1, 2), 0]})
    assert (batch["ids"].dtype, batch["ids"].lengths.tolist()) == (torch.int64, [2, 0])
    assert batch["wave"].lengths.tolist() == [5, 3]
    assert (type(batch["label"]), batch["label"].tolist()) == (torch.Tensor, [1, 0])
    assert (batch["name"], batch["none"]) == (["a", "b"], None)
    assert batch["pair"].image.lengths.tolist() == [[2, 4], [5, 1]]
    assert batch["pair"].score.tolist() == [1, 0.5]
    images, labels = isonorm.pad(
        [(torch.ones(1, 2), torch.tensor(3)), (torch.ones(2, 1), torch.tensor(4))], (0, 1)
    )
    assert (images.lengths.tolist(), labels.tolist()) == ([[1, 2], [2, 1]], [3, 4])


@pytest.mark.parametrize(
    "arrange",
    [lambda x: x, lambda x: x.permute(2, 1, 0), lambda x: x.mT, lambda x: x.mT.flatten(0, 1)],
)
def test_packed(arrange):
    samples = [torch.randn(3, n, requires_grad=True) for n in (4, 0, 2)]
    values, offsets = arrange(isonorm.pad(samples, 1)).packed()
    assert (offsets.dtype, offsets.tolist()) == (torch.int64, [0, 4, 4, 6])
    assert type(values) is torch.Tensor
    assert torch.equal(values, torch.cat(samples, 1).T)
    assert torch.equal(torch.autograd.grad(values.square().sum(), samples)[2], 2 * samples[2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: isonorm.as_padded(x, dim=1), ValueError, "got neither"),
        (lambda x: isonorm.as_padded(x, [1, 1], mask=x, dim=1), ValueError, "got both"),
        (lambda x: isonorm.as_padded(x, mask=x.T, dim=1), ValueError, r"\(2, 3\): got \(3, 2\)"),
        (lambda x: isonorm.as_padded(x, mask=x * 2, dim=1), ValueError, "only 1"),
        (
            lambda x: isonorm.as_padded(x, mask=x.tolist(), dim=1),
            TypeError,
            "mask must be a tensor",
        ),
        (lambda x: isonorm.as_padded(x[..., None], mask=x, dim=(1, 2)), ValueError, r"\*sizes"),
        (
            lambda x: isonorm.pad([{"a": x}, {"b": x}]),
            ValueError,
            r"same fields.*\['b'\] for sample 1",
        ),
        (lambda x: isonorm.pad([(x, x), (x,)]), ValueError, "same fields"),
        (lambda x: isonorm.pad([{"a": x}, x]), ValueError, "Tensor for sample 1"),
        (lambda x: isonorm.pad([{"a": x}], {"b": 0}), ValueError, r"fields.*got \['b'\]"),
        (lambda x: isonorm.pad([(x, x)], [0]), ValueError, "an entry for each field"),
        (
            lambda x: isonorm.pad([{"a": x}, {"a": x.T}]),
            ValueError,
            "in field 'a', samples may differ",
        ),
        (
            lambda x: isonorm.pad([{"a": x}, {"a": None}]),
            TypeError,
            "in field 'a', sample 1 must hold",
        ),
        (lambda x: isonorm.pad([{"a": [[1], [2, 3]]}]), ValueError, "rectangular"),
        (lambda x: isonorm.pad([x, x.T], (0, 1)).packed(), ValueError, "one padded dimension"),
    ],
)
def test_bad_masks_and_fields(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))


def test_a_saved_batch_loads_with_weights_only():
    batch = isonorm.pad([torch.randn(2, 3, 4), torch.randn(2, 5, 1)], (1, 2)).flatten(2)
    torch.save(batch, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(loaded.view(2, 2, 5, 4).unpad(), batch.view(2, 2, 5, 4).unpad())


def test_masked_statistics_count_no_padding():
    x = isonorm.as_padded(torch.tensor([[1.0, 3.0, *[torch.nan] * 6]]), [2], dim=1)
    for name, value in ("mean", 2), ("var", 2), ("std", 2**0.5):
        for mask in None, torch.ones(1, 8, dtype=torch.bool):
            assert getattr(torch.masked, name)(x, 1, mask=mask).item() == pytest.approx(value)
    assert torch.masked.mean(x, 1, mask=x > 2).item() == 3
    assert torch.masked.mean(x.filled(), 1).item() == 0.5
