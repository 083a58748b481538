"""all_cat and all_sum."""

import pytest
import torch
from torch.testing import assert_close

from isonorm.distributed import all_cat, all_sum, class_range

from ..support.ranks import expect_collectives, from_all, leaf, on_ranks, uneven


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("empty", [False, True])
def test_cat_of_uneven_pieces_in_any_dtype(rank, size, dim, empty):
    for dtype in (
        torch.float32,
        torch.bfloat16,
        torch.int16,
        torch.bool,
        torch.complex64,
        torch.int64,
    ):
        whole = (torch.randn(7, 7) * 99).to(dtype).T + (
            2**60 + 1 if dtype == torch.int64 else False
        )
        with expect_collectives(2):
            assert_close(
                all_cat(whole.split(uneven(7, size, empty), dim)[rank], dim), whole, rtol=0, atol=0
            )
    assert all_cat(torch.ones(0, 3)).shape == (0, 3)


@on_ranks(1, 2, 3)
def test_sum_in_any_dtype(rank, size):
    for dtype in torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.int64:
        terms = (torch.randn(size, 3, 5) * 99).round().to(dtype)
        own = terms[rank].T.clone()
        with expect_collectives(1):
            total = all_sum(own)
        assert torch.equal(own, terms[rank].T)
        assert_close(
            total, terms.sum(0).T.to(torch.int64 if dtype == torch.bool else dtype), rtol=0, atol=0
        )


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("name", ["cat", "sum"])
def test_each_rank_has_its_own_loss_to_second_order(rank, size, name):
    rows = uneven(7, size, empty=True) if name == "cat" else [2] * size
    pieces = [torch.randn(n, 3, dtype=torch.float64) for n in rows]

    def derivatives(joined, inputs, ranks):
        loss = sum((joined * (r + 1)).sin().sum() for r in ranks)
        loss = loss + sum(x.pow(3).sum() for x in inputs)
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    inputs, own = list(map(leaf, pieces)), leaf(pieces[rank])
    wanted = derivatives(torch.cat(inputs) if name == "cat" else sum(inputs), inputs, range(size))
    got = derivatives(all_cat(own) if name == "cat" else all_sum(own), [own], [rank])
    assert_close([g[0] for g in got], [w[rank] for w in wanted])


@on_ranks(2)
def test_a_rank_without_a_gradient_joins_the_backward_of_cat(rank, size):
    x = torch.ones(2, 3, requires_grad=True) if rank else torch.empty(0, 3)
    all_cat(x).relu_().sum().backward()
    assert_close(x.grad, torch.full((2, 3), 2.0) if rank else None)


@on_ranks(1, 2, 3)
def test_class_range_splits_as_chunk_does(rank, size):
    for classes in range(11):
        ranges = from_all(class_range(classes))
        chunks = [chunk.tolist() for chunk in torch.arange(classes).chunk(size)]
        assert [list(r) for r in ranges] == chunks + [[]] * (size - len(chunks))
