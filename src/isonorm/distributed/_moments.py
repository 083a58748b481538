"""Moments across ranks."""

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group
from isonorm._core.statistics import wide
from isonorm._ops.moments import Moments, check_moments, pooled


def sync_moments(moments: Moments, process_group: Group = None) -> Moments:
    """Merge the moments of all ranks, in one collective. Every rank gets the same bits.

    Gradients are as for `all_sum`. Shapes must agree, which is not checked.

    >>> from isonorm.functional import moments
    >>> sync_moments(moments(torch.tensor([[[1.0, 3.0]]]))).mean.item()
    2.0
    """
    like = moments.mean if isinstance(getattr(moments, "mean", None), Tensor) else torch.empty(0)
    check_moments("moments", moments, like.device, [like.shape])
    own, rank = torch.stack([wide(t) for t in moments]), collectives.rank(process_group)
    others = [torch.zeros_like(own)] * collectives.world_size(process_group)
    everyone = torch.stack([*others[:rank], own, *others[rank + 1 :]], 1)
    count, mean, var = collectives.sum_shared(everyone, process_group).unbind()
    return pooled(Moments(count.long(), mean, var), 0)
