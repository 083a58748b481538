"""Bad input gets a clear error before any kernel runs or any state changes."""

import pytest
import torch
from torch import nn

import isonorm
from isonorm import functional as F

X = torch.arange(24.0).view(2, 4, 3)
ONES = torch.ones(4)

BAD_CALLS = {
    "channels": (dict(input=torch.ones(2, 5, 3)), "5"),
    "integer input": (dict(input=X.long()), "torch.int64"),
    "wider input": (dict(input=X.double()), "must be torch.float64 .* got torch.float32"),
    "device": (dict(input=X.to("meta")), "input's device meta"),
    "sparse input": (dict(input=X.to_sparse()), "dense"),
    "mask rank": (dict(mask=torch.ones(3)), r"\(2, 3\) or \(2, 4, 3\).* got \(3,\)"),
    "mask size": (dict(mask=torch.ones(2, 4)), r"got \(2, 4\)"),
    "mask of channels": (dict(mask=torch.ones(4, 3)), r"got \(4, 3\)"),
    "mask device": (dict(mask=torch.ones(2, 3, device="meta")), "on meta"),
    "additive mask": (dict(mask=torch.tensor([[0, 0, -torch.inf]])), "got -inf.*mask == 0"),
    "soft mask": (dict(mask=torch.full((2, 3), 0.5)), "got 0.5"),
    "nan mask": (dict(mask=torch.full((2, 3), torch.nan)), "got nan"),
    "token ids": (dict(mask=torch.tensor([[1, 2, 0]])), "got 2"),
    "both": (dict(mask=torch.ones(2, 3), lengths=[1, 2]), "both"),
    "negative length": (dict(lengths=[1, -1]), "got -1"),
    "long length": (dict(lengths=torch.tensor([4, 1])), "padded size 3: got 4"),
    "fractional length": (dict(lengths=[1.5, 2]), "integers"),
    "relative lengths": (dict(lengths=torch.ones(2)), "relative"),
    "too few lengths": (dict(lengths=[3]), "per sample: got 1"),
    "lengths rank": (dict(lengths=[(1, 1), (2, 2)]), r"shape \(N,\)"),
    "one length": (dict(lengths=torch.tensor(2)), r"shape \(N,\)"),
    "ragged lengths": (dict(lengths=[(1,), (2, 2)]), "list of integers"),
    "lengths device": (dict(lengths=torch.ones(2, dtype=torch.long, device="meta")), "got meta"),
}


@pytest.mark.parametrize(("arguments", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
@pytest.mark.parametrize(
    "build",
    [
        lambda: isonorm.BatchNorm1d(4),
        lambda: isonorm.InstanceNorm1d(4, affine=True, track_running_stats=True),
        lambda: isonorm.GroupNorm(1, 4),
    ],
    ids=["batch", "instance", "group"],
)
def test_layer_refuses_and_keeps_its_state(build, arguments, message):
    layer = build()
    with pytest.raises(ValueError, match=message):
        layer(**{"input": X} | arguments)
    torch.testing.assert_close(layer.state_dict(), build().state_dict(), rtol=0, atol=0)


BAD_FUNCTIONS = [
    (lambda: F.batch_norm(X, ONES, ONES[:1].expand(4), training=True), ValueError, "expanded"),
    (lambda: F.group_norm(X, 2, mask=torch.tensor([3, 2])), ValueError, "Pass lengths as"),
    (lambda: F.normalize(X, eps=nn.Parameter(ONES[0])), TypeError, "gets no gradient"),
    (lambda: isonorm.lengths_to_mask([1], torch.tensor(2.5)), ValueError, "got 2.5"),
    (lambda: isonorm.convert(nn.ReLU(), process_group=object()), ValueError, "sync=True"),
    (lambda: isonorm.GroupNorm(3, 8), ValueError, "got 3 groups for 8 channels. Use 1, 2, 4 or 8."),
    (lambda: F.group_norm(X, 0), RuntimeError, "got 0 groups"),
    (lambda: F.group_norm(X, 2.0), TypeError, "integer"),
    (lambda: F.group_norm(ONES, 1), RuntimeError, "at least 2 dimensions"),
    (
        lambda: F.group_norm(X, 2, ONES, ONES[:3]),
        RuntimeError,
        "bias must have a value per channel",
    ),
    (lambda: F.group_norm(X, 2, eps=float("nan")), ValueError, "eps"),
    (lambda: F.group_norm(X, 2, mask=[1, 2]), TypeError, "lengths="),
    (lambda: F.group_norm(X[None], 2, lengths=[2]), ValueError, r"shape \(N, 2\)"),
    (lambda: F.group_norm(X.half(), 2, ONES.bfloat16()), RuntimeError, "float16 or torch.float32"),
    (lambda: F.batch_norm(X, None, None), RuntimeError, "no running_mean"),
    (lambda: F.batch_norm(X, ONES, None, training=True), ValueError, "no running_var"),
    (lambda: F.batch_norm(X, ONES, ONES[:2]), RuntimeError, "running_var must have a value per"),
    (
        lambda: F.batch_norm(X, ONES.long(), ONES),
        RuntimeError,
        "running_mean must be torch.float32",
    ),
    (lambda: F.batch_norm(X, nn.Parameter(ONES), ONES), RuntimeError, "not differentiable"),
    (lambda: F.batch_norm(X, None, None, training=True, eps=0.0), ValueError, "must be positive"),
    (
        lambda: F.batch_norm(X[..., 0], ONES, ONES, lengths=[1, 1]),
        ValueError,
        r"mask of shape \(N,\)",
    ),
    (lambda: isonorm.BatchNorm1d(4)(X[:1, :, :1]), ValueError, "more than 1 value per channel"),
    (lambda: isonorm.InstanceNorm1d(4)(X[..., :1]), ValueError, "more than 1 spatial element"),
    (lambda: isonorm.BatchNorm2d(4)(X), ValueError, "expected 4D input"),
    (lambda: F.layer_norm(X, (4,)), RuntimeError, r"got \(4,\) for an input of shape"),
    (lambda: F.layer_norm(X, ()), RuntimeError, "one or more"),
    (lambda: F.layer_norm(X, (3,), ONES), RuntimeError, r"normalized shape \(3,\): got \(4,\)"),
    (lambda: F.layer_norm(X, (3,), mask=torch.ones(4, 3)), ValueError, r"\(2, 4\) or \(2, 4, 3\)"),
    (lambda: F.rms_norm(X, (3,), torch.ones(3, dtype=torch.long)), RuntimeError, "weight must be"),
    (lambda: F.normalize(X, dim=3), IndexError, "Dimension out of range"),
    (lambda: F.normalize(X, dim=(1, -2)), RuntimeError, "each dimension once"),
    (lambda: isonorm.L2Norm(eps_mode="max"), ValueError, "got 'max'"),
    (lambda: F.softmax(X, -4), IndexError, "Dimension out of range"),
    (lambda: F.softmax(X, 1, mask=torch.ones(4, 3)), ValueError, r"shape \(2, 4, 3\), where"),
    (lambda: F.softmax([1.0], 0), TypeError, "must be a tensor"),
    (lambda: isonorm.lengths_to_mask([5], 4), ValueError, "got 5"),
    (lambda: isonorm.lengths_to_mask([5] * 100, 4), ValueError, "got 5"),
    (lambda: isonorm.lengths_to_mask([1], 2.5), ValueError, "max_length"),
    (lambda: isonorm.use_backend("cuda").__enter__(), ValueError, "got 'cuda'"),
    (lambda: isonorm.convert([nn.LayerNorm(3)]), TypeError, "got list"),
]


@pytest.mark.parametrize(
    ("call", "error", "message"), BAD_FUNCTIONS, ids=[m for *_, m in BAD_FUNCTIONS]
)
def test_function_refuses(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_instance_norm_without_parameters_only_warns_about_channels():
    with pytest.warns(UserWarning, match="does not match num_features"):
        assert isonorm.InstanceNorm1d(9)(X).shape == X.shape


def test_implicit_softmax_dimension_warns_at_the_caller():
    with pytest.warns(UserWarning, match="Implicit dimension") as caught:
        torch.testing.assert_close(F.softmax(X), X.softmax(0))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("view", [lambda w: w[:4], lambda w: w[4:]], ids=["start", "offset"])
def test_freed_storage_is_never_read(view):
    storage = torch.ones(8)
    weight = view(storage)
    storage.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        F.group_norm(X, 2, weight)


@pytest.mark.parametrize("build", [lambda: isonorm.GroupNorm(2, 4), lambda: isonorm.LayerNorm(3)])
@pytest.mark.parametrize("victim", ["input", "weight"])
def test_tensors_swapped_before_backward_are_never_overrun(build, victim):
    layer, x = build(), X.clone().requires_grad_()
    y = layer(x)
    tensor = x if victim == "input" else layer.weight
    tensor.data = tensor.data[:1].clone()
    with pytest.raises(RuntimeError, match=r"needs|must have shape"):
        y.sum().backward()
