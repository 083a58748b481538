"""Moments across ranks."""

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group, Ranks
from isonorm._core.statistics import wide
from isonorm._ops.moments import Moments, check_moments, pooled


def sync_moments(moments: Moments, process_group: Group = None) -> Moments:
    """Merge the moments of all ranks, in one collective. Every rank gets the same bits.

    Gradients are as for `all_sum`. Shapes must agree.

    >>> from isonorm.functional import moments
    >>> sync_moments(moments(torch.tensor([[[1.0, 3.0]]]))).mean.item()
    2.0
    """
    like = moments.mean if isinstance(getattr(moments, "mean", None), Tensor) else torch.empty(0)
    check_moments("moments", moments, like.device, [like.shape])
    return merged_over(moments, process_group, shared=True)


def merged_over(moments: Moments, group: Ranks, shared: bool) -> Moments:
    """The result is `shared` if each rank has its own loss of it, and otherwise counts once."""
    own, rank = torch.stack([wide(t) for t in moments]), collectives.rank(group)
    tables = [torch.zeros_like(own)] * collectives.world_size(group)
    tables[rank] = own
    everyone = collectives.sum_once(torch.stack(tables), group, call="the merge of moments")
    count, mean, var = (collectives.share(everyone, group) if shared else everyone).unbind(1)
    return pooled(Moments(count.long(), mean, var), 0)
