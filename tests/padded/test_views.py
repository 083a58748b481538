"""Views of a batch share memory with it, and have strides, as those of a sample alone do."""

import copy
import itertools
import pickle

import pytest
import torch

import isonorm


@pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded tensors")
def test_a_write_by_a_mask_to_an_expanded_view():
    x = isonorm.pad([torch.tensor([1.0, 3.0, 2.0]), torch.tensor([4.0])])
    x[..., None].expand(-1, -1, 2)[x > 2] = 0
    assert x.tolist() == [[1, 0, 2], [0]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(
    "view", [lambda x: x[:, 1:], lambda x: x[:, -1], lambda x: x[:, :, :1], lambda x: x[:, ::2]]
)
def test_a_write_to_a_sample_of_a_view_reaches_its_source(view, mode):
    def program(x, n):
        sample = view(x)[n]
        x.add_(1)
        sample.mul_(2)
        sample[0] = 7
        sample.flatten()[-1:].neg_() if sample.dim() == 1 else sample[-1].neg_()
        return x

    leaves = [torch.randn(n, 2, requires_grad=True) for n in (3, 5)]
    with mode():
        batch = program(isonorm.pad(leaves), 1)
        alone = program(leaves[1].clone()[None], 0)
    torch.testing.assert_close(batch.unpad(), [leaves[0] + 1, alone[0]])
    if mode is torch.enable_grad:
        grads = (torch.autograd.grad(y.square().sum(), leaves[1]) for y in (batch[1], alone))
        torch.testing.assert_close(*grads)


def test_a_sample_of_a_view_serves_as_any_tensor():
    padded = torch.ones(2, 4, 5)
    batch = isonorm.as_padded(padded, [3, 5], dim=2)
    sample = batch[0].mul_(2)
    assert padded[0, 0].tolist() == [2, 2, 2, 1, 1]
    with isonorm.use_backend("cpu"):
        results = sample + 1, isonorm.LayerNorm(3)(sample), pickle.loads(pickle.dumps(sample))
    assert {type(x) for x in (*results, copy.deepcopy(sample))} == {torch.Tensor}
    assert repr(sample).startswith("tensor(")
    assert (batch * sample[:, :1]).unpad()[1].sum() == 40


@pytest.mark.parametrize("order", list(itertools.permutations([1, 2, 3])))
@pytest.mark.parametrize("grown", [1, 2])
def test_a_result_of_an_expanded_batch_is_contiguous_where_that_of_a_sample_is(grown, order):
    def is_its_own_copy(x):
        x = x.narrow(grown, 0, 1).permute(0, *order)
        y = x.expand(-1, *[2 if d == grown else -1 for d in order]) * 2
        return y.contiguous() is y

    samples = [torch.randn(3, 4, n) for n in (5, 7)]
    assert is_its_own_copy(isonorm.pad(samples, 2)) == is_its_own_copy(samples[0][None])


def test_an_expand_that_changes_nothing_may_be_written_from_its_source():
    x = isonorm.pad([torch.ones(2, 3), torch.ones(4, 3)])
    x.expand(-1, -1, 3).add_(x)
    assert x.sum((1, 2)).tolist() == [12, 24]
