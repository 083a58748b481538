"""The adapters against recordings of the originals, and the faults of those that are fixed."""

from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from isonorm import compat

from ..support.ranks import expect_collectives, leaf, on_ranks, raises_alike


def recording(name, prefix=""):
    with numpy.load(Path(__file__).parents[1] / "data" / f"{name}.npz") as arrays:
        return {
            k.removeprefix(prefix): torch.tensor(v)
            for k, v in arrays.items()
            if k.startswith(prefix)
        }


def assert_recorded(got, recorded):
    assert_close(got, recorded, rtol=0, atol=1e-5 * recorded.abs().max().item())


def test_masked_batch_norm():
    data, layer = recording("masked_batch_norm"), compat.MaskedBatchNorm1d(5)
    layer.load_state_dict({name: data[name] for name in ("weight", "bias")}, strict=False)
    x, mask = leaf(data["input"]), data["mask"]
    y = layer(inp=x, mask=mask)
    y.backward(data["output_grad"])
    assert isinstance(layer, nn.BatchNorm1d)
    assert_recorded(y, data["output"] * mask)
    assert_recorded(layer.eval()(x, mask), data["eval_output"] * mask)
    assert_recorded(x.grad, data["input_grad"])
    for name in "weight", "bias":
        assert_recorded(getattr(layer, name).grad, data[f"{name}_grad"])
    for name in "running_mean", "running_var":
        assert_recorded(getattr(layer, name), data[name])


@on_ranks(2)
def test_masked_batch_norm_really_syncs(rank, size):
    x, layer = torch.randn(3, 2, 5) + 1e4, compat.MaskedBatchNorm1d(2, track_running_stats=False)
    own = x.split([1, 2])[rank]
    assert_close(layer(own), nn.BatchNorm1d(2).double()(own.double()).float())
    layer.distributed_sync = True
    with expect_collectives(1):
        y = layer(own, torch.ones(len(own), 1, 5))
    assert_close(y, nn.BatchNorm1d(2).double()(x.double()).float().split([1, 2])[rank])


@on_ranks(2)
def test_sharded_softmax(rank, size):
    data = {name: both[rank] for name, both in recording("sharded_softmax").items()}
    features, weight, target = leaf(data["features"]), leaf(data["weight"]), data["target"]
    logits = compat.all_cat(features, dim=0, rank=rank, world_size=size) @ weight.T
    log_probs, correct = (
        compat.all_log_softmax(logits),
        compat.shard_correct_mask(target, logits, rank),
    )
    loss = compat.all_nll_loss(log_probs, correct)
    loss.backward()
    found = dict(
        log_probs=log_probs,
        correct_mask=correct,
        loss=loss,
        features_grad=features.grad,
        weight_grad=weight.grad,
    )
    found["summed"] = summed = compat.all_sum(features)
    (found["summed_grad"],) = torch.autograd.grad((summed * (rank + 1)).square().sum(), features)
    for name, value in found.items():
        assert_recorded(value, data[name])
    assert_close(
        compat.shard_target_and_mask(target, 6, rank), (data["local_target"], data["is_local"])
    )
    assert compat.shard_correct_predictions(target, logits, size) == data["top1"]
    assert compat.shard_topk_correct_predictions(target, logits, 3, size) == data["top3"]
    assert compat.shard_topk_correct_predictions(target, logits, 12, size) == 8


@on_ranks(2)
def test_sharded_mistakes_raise_on_every_rank(rank, size):
    x, target = torch.ones(2, 4), torch.tensor([1, 6])
    for call, message in [
        (lambda: compat.shard_correct_mask(torch.tensor([1, 8]), x, rank), "shards: got 8"),
        (lambda: compat.shard_target_and_mask(torch.tensor([-100]), 4, rank), "got -100"),
        (lambda: compat.shard_correct_mask(target + rank, x, rank), "same targets"),
        (lambda: compat.shard_correct_mask(target, x[:, rank:], rank), "width.*4.0, 3.0"),
        (lambda: compat.shard_correct_mask(target, x), "on rank 1: rank must.*got 0"),
        (lambda: compat.all_cat(x, world_size=size), "on rank 1: rank must"),
        (lambda: compat.all_cat(x, rank=rank), "world_size must.*2: got 1"),
        (lambda: compat.shard_correct_predictions(target, x, 2 + rank), "rank 1: world_size"),
        (lambda: compat.all_nll_loss(x[rank:], x[rank:]), r"\(2, 4\).*\(1, 4\)"),
        (lambda: compat.all_nll_loss(x, x[rank:]), "on rank 1: correct_mask"),
        (lambda: compat.all_log_softmax(x, 1e-8 * rank), "agree on epsilon"),
    ]:
        raises_alike(call, message)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("given", [(), ("mean",), ("inv_stdev",), ("mean", "inv_stdev")], ids=str)
def test_instance_norm_gradient(order, given, backend):
    data, channel = recording("instance_norm_gradient", f"{order}_"), order.index("C")
    x, scale, bias, grad = data["input"], data["scale"], torch.rand(3), data["output_grad"]
    y, mean, inv_stdev = compat.instance_norm(x, scale, bias, order=order)
    planes = x.movedim(channel, 1).contiguous()
    assert y.is_contiguous()
    assert_close(
        y.movedim(channel, 1), nn.functional.instance_norm(planes, weight=scale, bias=bias)
    )
    assert_close(
        (mean, inv_stdev), (planes.mean((2, 3)), (planes.var((2, 3), correction=0) + 1e-5).rsqrt())
    )
    saved = {name: t for name, t in (("mean", mean), ("inv_stdev", inv_stdev)) if name in given}
    grads = compat.instance_norm_gradient(x, scale, bias, grad, order=order, **saved)
    wanted = data["input_grad"], data["scale_grad"], grad.movedim(channel, 0).sum((1, 2, 3))
    for got, recorded in zip(grads, wanted, strict=True):
        assert_recorded(got, recorded)


def test_instance_norm_gradient_uses_what_it_is_given(backend):
    (x, grad), ones = torch.randn(2, 2, 3, 4, 5), torch.ones(3)
    mean, inv_stdev = torch.rand(2, 2, 3, 1, 1)
    about_mean = ((x - mean).square().mean((2, 3), True) + 1e-5).rsqrt()
    for given, used in (inv_stdev[..., 0, 0], inv_stdev), (None, about_mean):
        scale_grad = compat.instance_norm_gradient(x, ones, ones, grad, mean[..., 0, 0], given)[1]
        assert_close(scale_grad, (grad * (x - mean) * used).sum((0, 2, 3)))


def test_instance_norm_gradient_of_no_samples_and_of_bad_shapes():
    x, ones = torch.ones(0, 3, 4, 5), torch.ones(3)
    assert compat.instance_norm_gradient(x, ones, ones, x)[1].tolist() == [0, 0, 0]
    for bad, message in [
        (dict(order="NHWC"), r"scale must have shape \(5,\)"),
        (dict(order="CHWN"), "CHWN"),
        (dict(mean=ones), r"mean must have shape \(0, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            compat.instance_norm_gradient(x, ones, ones, x, **bad)


@pytest.mark.parametrize(("prefix", "axis"), [("axis_1_", 1), ("axis_1_2_", (1, 2))])
def test_l2_normalize(prefix, axis):
    data = recording("l2_normalize", prefix)
    x = leaf(data["input"])
    y = compat.normalize(x, axis=axis)
    (plain,) = torch.autograd.grad(y, x, data["output_grad"], retain_graph=True)
    (first,) = torch.autograd.grad(y, x, data["output_grad"], create_graph=True)
    (second,) = torch.autograd.grad(first, x, data["second_direction"])
    for got, name in (
        (y, "output"),
        (plain, "input_grad"),
        (first, "input_grad"),
        (second, "second_grad"),
    ):
        for sample, recorded in zip(got, data[name], strict=True):
            assert_recorded(sample, recorded)
