"""Layer and RMS norm of plain tensors whose features are split, and synced norms that run dry."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import isonorm
from isonorm import functional
from isonorm.distributed import all_sum, sync_layer_norm, sync_rms_norm

from ..support.ranks import EXACT, expect_collectives, from_all, leaf, on_ranks, uneven

NORMS = {
    "layer": (sync_layer_norm, functional.layer_norm),
    "rms": (sync_rms_norm, functional.rms_norm),
}
each_name = pytest.mark.parametrize("name", NORMS)


@on_ranks(1, 2, 3)
@each_name
def test_slices_give_the_slices_of_one_process(rank, size, name):
    (ours, local), mask = NORMS[name], torch.rand(3) > 0.3
    for empty, dims in itertools.product([False, True], [1, 2]):
        x, residual, gate, grad = torch.randn(4, 3, 2, 7).double()
        tensors = {
            "weight": torch.randn(x.shape[-dims:]).double(),
            "residual": residual,
            "gate": gate,
        }
        tensors |= {"bias": torch.randn(x.shape[-dims:]).double()} if name == "layer" else {}
        options = {"activation": "silu", "weight_offset": 1.0, "return_residual": True}
        options["mask"] = mask.view(3, *[1] * (2 - dims))

        def run(
            norm, part, count, tensors=tensors | {"input": x}, options=options, dims=dims, grad=grad
        ):
            leaves = {key: leaf(part(t)) for key, t in tensors.items()}
            with isonorm.use_backend("reference"), expect_collectives(count):
                y, h = norm(normalized_shape=part(grad).shape[-dims:], **leaves, **options)
            with expect_collectives(count):
                return y, h, *torch.autograd.grad([y, h], leaves.values(), [part(grad)] * 2)

        def own(t, empty=empty):
            return t.split(uneven(7, size, empty), -1)[rank]

        assert_close(run(ours, own, 1), tuple(map(own, run(local, lambda t: t, 0))), **EXACT)


@on_ranks(2)
@each_name
def test_padded_and_jagged_batches(rank, size, name):
    (ours, local), clips = NORMS[name], [torch.randn(n, 6) for n in (4, 1)]
    mine = [clip.chunk(2, 1)[rank] for clip in clips]
    wanted = [local(clip, (6,)).chunk(2, 1)[rank] for clip in clips]
    assert_close(ours(isonorm.pad(mine), (3,), mask=torch.ones(2, 4)).unpad(), wanted)
    jagged = torch.nested.nested_tensor(mine, layout=torch.jagged)
    assert_close(list(ours(jagged, (3,)).unbind()), wanted)


@on_ranks(2)
@each_name
def test_a_fault_on_one_rank_raises_on_all(rank, size, name):
    good = {"input": torch.randn(2, 3), "normalized_shape": (3,), "eps": 1e-5}
    for fault, message in [
        ({"normalized_shape": (6,)}, "on rank 1: normalized_shape"),
        ({"weight": torch.ones(6)}, "on rank 1: weight"),
        ({"mask": torch.tensor([1, 2])}, "on rank 1: a mask"),
        ({"residual": 1.0}, "on rank 1: residual"),
        ({"eps": 1e-3}, "agree on eps"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            NORMS[name][0](**good | (fault if rank else {}))
        assert len(set(from_all(str(caught.value)))) == 1


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()


@on_ranks(2)
def test_uneven_inputs_can_stop_every_rank_with_the_first(rank, size):
    model, done = DistributedDataParallel(isonorm.convert(small_model(), sync=True)), 0

    def train():
        nonlocal done
        with model.join(throw_on_early_termination=True):
            for x in torch.randn(2 + rank, 5, 3).double():
                model(x).sum().backward()
                done += 1

    with pytest.raises(RuntimeError, match="exhausted"):
        train()
    assert done == model.module[1].num_batches_tracked == 2


@on_ranks(2)
def test_uneven_inputs_can_go_on_with_empty_batches(rank, size):
    model, whole = DistributedDataParallel(isonorm.convert(small_model(), sync=True)), small_model()
    for step, both in enumerate(torch.randn(3, 2, 5, 3).double()):
        batches = [both[0][: 5 * (step < 2)], both[1]]
        x = batches[rank]
        (model(x).square().sum() / all_sum(torch.tensor(len(x))) * size).backward()
        whole(torch.cat(batches)).square().mean().backward()
    assert_close(model.module.state_dict(), whole.state_dict(), **EXACT)
    assert_close(
        [p.grad for p in model.parameters()], [p.grad for p in whole.parameters()], **EXACT
    )
