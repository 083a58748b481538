"""Whatever exchanges no sizes compiles as one graph."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import isonorm
from isonorm import distributed as D

from ..support.layers import step
from ..support.ranks import on_ranks


class Everything(nn.Module):
    def __init__(self, offset, group):
        super().__init__()
        self.norm = isonorm.SyncBatchNorm(4, momentum=None, process_group=group)
        self.offset, self.group = offset, group

    def forward(self, x, lengths, target):
        on = {"process_group": self.group}
        known = on | {"class_offset": self.offset}
        y = D.sync_group_norm(self.norm(x, lengths=lengths), 2, lengths=lengths, **on)
        logits = y[..., 0] + D.all_sum(y[..., 1], **on).sin()
        results = [
            D.sharded_cross_entropy(logits, target, label_smoothing=0.1, **known),
            D.sharded_nll_loss(D.sharded_log_softmax(logits, **on), target, **known),
            *D.sharded_topk(logits, 2, **known),
            D.sharded_accuracy(logits, target, (1, 2), **known),
        ]
        return torch.cat([result.flatten().to(x.dtype) for result in results])


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize(
    ("compiler", "explicit", "dynamic"),
    [
        ("inductor", False, False),
        ("aot_eager", True, True),
        ("aot_eager", True, False),
    ],
)
def test_one_graph_gives_the_eager_result(rank, size, compiler, explicit, dynamic):
    torch.compiler.reset()
    group = dist.new_group([0, 1]) if explicit else None
    eager, model = (Everything(4 * rank, group) for _ in range(2))
    compiled = torch.compile(model, fullgraph=True, backend=compiler, dynamic=dynamic)
    x, target = torch.randn(2, 3, 4, 9)[rank, ..., : 6 + rank], torch.tensor([1, 6, -100])
    lengths = torch.tensor([5, 2, 6])
    with isonorm.use_backend("cpu"):
        assert_close(
            step(model, x, lengths, target, call=compiled),
            step(eager, x, lengths, target),
            rtol=1e-5,
            atol=1e-5,
        )


@on_ranks(2)
def test_gradients_pass_where_no_cast_ends_a_stage(rank, size):
    """In float64 on the reference, the result of each stage is also one of its intermediates."""

    def forward(x):
        return D.sharded_log_softmax(D.all_sum(D.sync_group_norm(x, 2)))

    x = torch.randn(2, 3, 4, 5, dtype=torch.float64)[rank]
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    with isonorm.use_backend("reference"):
        assert_close(*(step(nn.Identity(), x, call=call) for call in (compiled, forward)))


@pytest.mark.slow
@on_ranks(2)
def test_split_rows_and_the_entropy(rank, size):
    def forward(x):
        return D.sharded_entropy(D.sync_rms_norm(D.sync_layer_norm(x, (3,)), (3,)))

    x = torch.randn(2, 4, 3)[rank]
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert_close(*(step(nn.Identity(), x, call=call) for call in (compiled, forward)))


@pytest.mark.slow
@on_ranks(2)
def test_a_bad_length_on_one_rank_stops_all(rank, size):
    torch.compiler.reset()
    layer = isonorm.SyncBatchNorm(4)
    with pytest.raises(RuntimeError, match="a rank has a bad mask, length"):
        torch.compile(layer, fullgraph=True)(
            torch.randn(2, 4, 5), lengths=torch.tensor([2, 5 + rank])
        )
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("compiler", ["inductor", "aot_eager"])
@pytest.mark.parametrize("function", [D.all_sum, D.sharded_log_softmax], ids=["sum", "softmax"])
def test_dynamic_shapes_are_compared_in_one_graph(rank, size, compiler, function):
    """Rank 0 is eager, as a rank is that has met the limit on recompiles."""
    torch.compiler.reset()
    compiled = torch.compile(lambda x: function(x), fullgraph=True, backend=compiler, dynamic=True)
    call = compiled if rank else function
    step(nn.Identity(), torch.randn(2, 5, 7), call=call)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(nn.Identity(), torch.randn(4, 3, 900), call=call)
        with pytest.raises((ValueError, RuntimeError), match="call"):
            step(nn.Identity(), torch.randn((2, 5, 6) if rank else (3, 5, 4)), call=call)


def test_without_a_process_group():
    eager, model = Everything(0, None), Everything(0, None)
    inputs = torch.randn(3, 4, 6), torch.tensor([5, 2, 6]), torch.tensor([1, 3, -100])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(step(model, *inputs, call=compiled), step(eager, *inputs))
