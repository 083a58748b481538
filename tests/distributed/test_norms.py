"""Synced norms give what one process gives on the joined data."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import isonorm
from isonorm import functional
from isonorm.distributed import sync_batch_norm, sync_group_norm, sync_moments

from ..support import steps
from ..support.inputs import each_dtype, each_layout, laid_out, make_mask
from ..support.norms import BY_NAME
from ..support.oracle import BOUNDS, assert_within
from ..support.packing import offsets_for
from ..support.ranks import (
    assert_near,
    expect_collectives,
    from_all,
    leaf,
    on_ranks,
    summed,
    uneven,
)
from ..support.steps import formula, leaves, operands_for

# Each rank's lengths. Each pads to a size of its own.
SPLITS = {
    "uneven": [[5], [9, 2, 7, 1, 3, 9, 4], [20, 11]],
    "no samples": [[], [6, 3, 6, 1], [2]],
    "only padding": [[4, 2], [0, 0], [3]],
}


def joined_batch_norm(theirs, clips, grads):
    x = leaf(torch.cat(clips, 1).T, torch.float64)
    y = theirs(x)
    y.backward(torch.cat(grads, 1).T.double())
    return (t.T.split([clip.shape[1] for clip in clips], 1) for t in (y.detach(), x.grad))


def padded(clips, frames, dtype):
    batch = torch.full((len(clips), 4, frames), torch.nan, dtype=dtype)
    for sample, clip in zip(batch, clips, strict=True):
        sample[:, : clip.shape[1]] = clip
    return batch


@pytest.mark.sampled
@on_ranks(1, 2, 3)
@pytest.mark.parametrize("split", SPLITS)
@each_layout
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_batch_norm_of_the_joined_batch(rank, size, split, layout, dtype):
    everyone = SPLITS[split][-size:]
    lengths, first = everyone[rank], sum(map(len, everyone[:rank]))
    own, frames = slice(first, first + len(lengths)), max([*lengths, 3])
    ours = isonorm.SyncBatchNorm(4, momentum=None, dtype=torch.promote_types(dtype, torch.float32))
    theirs = nn.BatchNorm1d(4, momentum=None).double()
    with torch.no_grad():
        theirs.weight.copy_(ours.weight.uniform_(0.5, 2))
    for backend in "cpu", "reference" if rank else "cpu":  # routes may differ by rank
        clips = [(torch.randn(4, n) + 3 * r).to(dtype) for r, ns in enumerate(everyone) for n in ns]
        grads = list(map(torch.randn_like, clips))
        x = laid_out(padded(clips[own], frames, dtype), layout).requires_grad_()
        with isonorm.use_backend(backend), expect_collectives(1):
            y = ours(x, lengths=lengths)
        with expect_collectives(1):
            y.backward(padded(grads[own], frames, dtype))
        wanted_y, wanted_dx = (
            padded(t[own], frames, torch.float64).nan_to_num()
            for t in joined_batch_norm(theirs, clips, grads)
        )
        assert_near(y, wanted_y, dtype)
        rstd = (torch.cat(clips, 1).double().var(1, correction=0) + 1e-5).rsqrt()
        scale = rstd * torch.cat(grads, 1).abs().amax(1) * theirs.weight.detach()
        assert_within("the input gradient", x.grad, wanted_dx, scale[:, None], BOUNDS[dtype][1])
    for name, parameter in ours.named_parameters():
        assert_near(summed(parameter.grad), theirs.get_parameter(name).grad, parameter.dtype)
    for name, buffer in ours.named_buffers():
        assert_near(buffer, theirs.get_buffer(name), ours.weight.dtype)
        assert all(torch.equal(buffer, other) for other in from_all(buffer))
    with expect_collectives(0):
        ours.eval()(x, lengths=lengths)


def synced(name, x, weight, bias, mask, group=None):
    if name == "batch":
        return sync_batch_norm(x, None, None, weight, bias, True, mask=mask, process_group=group)
    groups = {"group": 2, "instance": x.shape[1]}[name]
    return sync_group_norm(x, groups, weight, bias, mask=mask, process_group=group)


def own_part(name, tensor, rank, size, empty=False):
    dim = 0 if name == "batch" else 2
    return tensor.split(uneven(tensor.shape[dim], size, empty), dim)[rank]


each_name = pytest.mark.parametrize("name", ["batch", "group", "instance"])


@on_ranks(1, 2, 3)
@each_name
@pytest.mark.parametrize("empty", [False, True])
def test_first_and_second_derivatives(rank, size, name, empty):
    x, grad, direction = torch.randn(3, 5, 4, 7, dtype=torch.float64)
    mask, (weight, bias) = make_mask("holes", x.shape), torch.randn(2, 4, dtype=torch.float64)

    def derivatives(call, part, total):
        inputs = leaf(part(x)), leaf(weight), leaf(bias)
        loss = (call(*inputs, part(mask)).sin() * part(grad)).sum()
        plain = torch.autograd.grad(loss, inputs, retain_graph=True)
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        second = torch.autograd.grad((first[0] * part(direction)).sum() + first[1].sum(), inputs)
        return [(dx, total(dw), total(db)) for dx, dw, db in (plain, first, second)]

    def part(tensor):
        return own_part(name, tensor, rank, size, empty)

    wanted = derivatives(BY_NAME[name].call, lambda t: t, lambda t: t)
    got = derivatives(lambda *args: synced(name, *args), part, summed)
    assert_close(got, [(part(dx), dw, db) for dx, dw, db in wanted], rtol=1e-9, atol=1e-9)


@on_ranks(3)
@each_name
@each_dtype
def test_large_means_huge_values_and_constants(rank, size, name, dtype):
    noise, largest = torch.randn(5, 4, 31, dtype=torch.float64), torch.finfo(dtype).max
    for x in noise + min(1e6, 100 / torch.finfo(dtype).eps ** 0.8), noise / 5 * largest:
        x = x.to(dtype)
        wanted = own_part(name, BY_NAME[name].call(x.double(), None, None, None), rank, size)
        y = synced(name, own_part(name, x, rank, size), None, None, None)
        assert_within("the output", y, wanted, wanted.abs().clamp_min(1), BOUNDS[dtype][0])
    constant = own_part(name, torch.full_like(x, 0.1), rank, size, empty=True)
    assert (synced(name, constant, None, None, None) == 0).all()


@on_ranks(2)
def test_too_few_values_over_all_ranks(rank, size):
    layer, fresh = isonorm.SyncBatchNorm(4), nn.BatchNorm1d(4).state_dict()
    assert (layer(torch.randn(2, 4, 3), lengths=[rank, 0]) == 0).all()
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.randn(rank, 4))
    assert_close(layer.state_dict(), fresh, rtol=0, atol=0)
    layer(torch.randn(0, 4))  # torch counts an empty batch
    assert_close(layer(torch.full((1, 4), 100.0 * rank)), torch.full((1, 4), 2.0 * rank - 1))
    assert layer.num_batches_tracked == 2


@on_ranks(2)
def test_a_rank_whose_input_needs_no_gradient_still_serves_the_other(rank, size):
    x, grad = torch.randn(2, 6, 4)
    whole, own = leaf(x), x.chunk(2)[rank].requires_grad_(rank == 0)
    nn.BatchNorm1d(4)(whole).backward(grad)
    isonorm.SyncBatchNorm(4)(own).backward(grad.chunk(2)[rank])
    assert_close(own.grad, None if rank else whole.grad[:3])


@on_ranks(3)
def test_convert_on_a_subgroup_then_copy_and_revert(rank, size):
    group, x = dist.new_group([0, 2]), torch.randn(3, 2, 4, 5, 5)
    if rank == 1:
        with pytest.raises(ValueError, match="belongs to"):
            isonorm.SyncBatchNorm(4, process_group=group)(x[1])
        return
    model = nn.Sequential(nn.BatchNorm2d(4), isonorm.BatchNorm2d(4), nn.SyncBatchNorm(4))
    isonorm.convert(model, sync=True, process_group=group)
    twin = copy.deepcopy(model)
    assert all(type(layer) is isonorm.SyncBatchNorm for layer in twin)
    assert all(layer.process_group is group for layer in twin)
    assert twin[0].weight is not model[0].weight
    assert_close(twin[0](x[rank]), nn.BatchNorm2d(4)(x[::2].flatten(0, 1)).chunk(2)[rank // 2])
    assert list(map(type, isonorm.revert(twin))) == [nn.BatchNorm2d] * 2 + [nn.SyncBatchNorm]
    assert copy.deepcopy(twin[0]).state_dict().keys() == model[0].state_dict().keys()


@on_ranks(2)
def test_ddp_accepts_it_on_cpu(rank, size):
    model, x = (
        nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).double(),
        torch.randn(8, 3).double(),
    )
    ddp = nn.parallel.DistributedDataParallel(isonorm.convert(copy.deepcopy(model), sync=True))
    (ddp(x.split([1, 7])[rank]).sin().sum() * size).backward()
    model(x).sin().sum().backward()
    assert_close([p.grad for p in ddp.parameters()], [p.grad for p in model.parameters()])


@on_ranks(2)
def test_a_padded_tensor_goes_through(rank, size):
    model = nn.Sequential(
        nn.Conv1d(3, 4, 3, stride=2), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 2)
    ).double()
    synced_model = isonorm.convert(copy.deepcopy(model), sync=True)
    clips = [torch.randn(3, n, dtype=torch.float64) for n in (9, 20, 13)]
    own = slice(1) if rank == 0 else slice(1, 3)
    wanted = model(isonorm.pad(clips, dim=1)).unpad()
    got = synced_model(isonorm.pad(clips[own], dim=1)).unpad()
    assert_close(got, wanted[own])
    torch.autograd.backward([y.sin().sum() for y in (*got, *wanted)])
    assert_close(
        [summed(p.grad) for p in synced_model.parameters()], [p.grad for p in model.parameters()]
    )
    assert_close(synced_model.state_dict(), model.state_dict())

    halves = [clip.tensor_split([4], dim=1)[rank] for clip in clips]
    got = sync_group_norm(isonorm.pad(halves, dim=1), 1).unpad()
    alone = [nn.functional.group_norm(clip[None], 1)[0] for clip in clips]
    assert_close(got, [y.tensor_split([4], dim=1)[rank] for y in alone])


@on_ranks(2)
def test_an_empty_placeholder_joins_backward_without_parameters(rank, size):
    x, grad = torch.randn(2, 3, 4)
    own, whole = torch.empty(0, 4) if rank else leaf(x), leaf(x)
    isonorm.SyncBatchNorm(4, affine=False)(own).backward(grad[: len(own)])
    nn.BatchNorm1d(4)(whole).backward(grad)
    assert_close(own.grad, None if rank else whole.grad)


@on_ranks(2)
@pytest.mark.parametrize("name", ["batch", "group"])
@pytest.mark.parametrize("backend_name", ["fallback", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("order", [1, 2])
def test_fused_steps(rank, size, name, backend_name, order):
    """The positions are split, so that both ranks hold every sample's scale."""
    shape, own = (3, 6, 11), slice(4) if rank == 0 else slice(4, None)
    extents = {"residual": "whole", "scale": "sample", "shift": "whole", "gate": "whole"}
    operands, mask = operands_for(name, torch.randn(shape), extents), make_mask("holes", shape)
    is_split = {key: t.shape == shape for key, t in operands.items()}
    local = leaves({key: t[..., own] if is_split[key] else t for key, t in operands.items()})
    wide = leaves(operands, torch.Tensor.double)
    options = {key: t for key, t in local.items() if key != "x"}
    options |= {"mask": mask[..., own], "activation": "silu", "return_residual": True}
    with isonorm.use_backend(backend_name), expect_collectives(1):
        if name == "batch":
            got = sync_batch_norm(local["x"], None, None, training=True, **options)
        else:
            got = sync_group_norm(local["x"], 2, **options)
    wanted = formula(name, mask.expand(shape), wide, "silu", stream_dtype=torch.float32)
    assert_close(got, tuple(t[..., own].float() for t in wanted))

    for (y, h), tensors in (got, local), (wanted, wide):
        loss = (y.sin() + h.cos()).sum()
        if order == 2:
            loss = torch.autograd.grad(loss, tensors["x"], create_graph=True)[0].square().sum()
        loss.backward()
    for key, tensor in local.items():
        exact = wide[key].grad[..., own] if is_split[key] else wide[key].grad
        steps.assert_near(key, tensor.grad if is_split[key] else summed(tensor.grad), exact)


@on_ranks(2)
def test_a_bad_operand_on_one_rank_stops_all(rank, size):
    x = torch.randn(2, 4, 5)
    with pytest.raises((ValueError, RuntimeError), match="gate must have the input's shape"):
        sync_group_norm(x, 2, gate=x[rank:])


@on_ranks(2)
@pytest.mark.parametrize("name", ["batch", "group", "moments"])
@pytest.mark.parametrize("order", [1, 2])
def test_packed_batches(rank, size, name, order):
    """Each rank has a piece of each sample, and some pieces are empty."""
    lengths = [[3, 0, 0, 5], [4, 6, 0, 0]]
    pieces = [leaf(torch.randn(sum(own), 4) + 10) for own in lengths]
    x, offsets = leaf(pieces[rank]), offsets_for(lengths[rank])
    with expect_collectives(1):
        if name == "batch":
            y = sync_batch_norm(x, None, None, training=True, offsets=offsets)
        elif name == "group":
            y = sync_group_norm(x, 2, offsets=offsets)
        else:
            merged = sync_moments(functional.moments(x, 2, offsets=offsets))
            y = functional.group_norm(x, 2, offsets=offsets, moments=merged)

    samples = torch.cat([torch.arange(4).repeat_interleave(torch.tensor(own)) for own in lengths])
    rows, wanted = torch.cat(pieces).double(), torch.zeros(len(samples), 4, dtype=torch.float64)
    for own in [samples >= 0] if name == "batch" else [samples == n for n in (0, 1, 3)]:
        groups = 4 if name == "batch" else 2
        wanted = wanted.index_put((own,), nn.functional.group_norm(rows[own].T[None], groups)[0].T)
    steps.assert_near("the output", y, wanted.split(list(map(sum, lengths)))[rank])
    for output, inputs in (y, [x]), (wanted, pieces):
        loss = output.sin().sum()
        if order == 2:
            loss = torch.cat(torch.autograd.grad(loss, inputs, create_graph=True)).square().sum()
        loss.backward()
    steps.assert_near("the gradient", x.grad, pieces[rank].grad.double())


@on_ranks(2)
def test_bad_offsets_on_one_rank_stop_all(rank, size):
    with pytest.raises((ValueError, RuntimeError), match="offsets must never fall"):
        sync_group_norm(torch.randn(6, 4), 2, offsets=[0, 4, 6 - 3 * rank])


@on_ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_running_statistics_with_a_checkpoint_and_an_overflow(rank, size, reentrant):
    ours, theirs, x = isonorm.SyncBatchNorm(4), nn.BatchNorm1d(4), torch.randn(2, 3, 4, 5)
    theirs(x.flatten(0, 1))
    theirs.running_mean[0], theirs.running_var[0], x[1, 0, 0, 0] = 0.0, 1.0, torch.inf
    checkpoint(ours, leaf(x[rank]), use_reentrant=reentrant).sum().backward()
    assert_close(ours.state_dict(), theirs.state_dict())
