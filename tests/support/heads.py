"""The heads, and their plain formulas."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from isonorm.distributed import ShardedLinearHead, ShardedMarginHead

HEADS = {
    "linear": ShardedLinearHead,
    "arcface": ShardedMarginHead,
    "both margins": functools.partial(
        ShardedMarginHead, scale=9.0, angular_margin=1.4, cosine_margin=0.2
    ),
}
each_kind = pytest.mark.parametrize("kind", HEADS)


def plain_logits(head, parameters, x):
    if isinstance(head, ShardedLinearHead):
        return F.linear(x, **parameters)
    return head.scale * F.linear(F.normalize(x), F.normalize(parameters["weight"]))


def plain_loss(head, parameters, x, target, classes=None):
    """Over the ascending `classes`, or all."""
    logits = plain_logits(head, parameters, x)
    if isinstance(head, ShardedMarginHead):
        index, margin = target.clamp_min(0)[:, None], head.angular_margin
        cosine = logits.gather(1, index) / head.scale
        angle = cosine.acos() + margin
        own = torch.where(angle <= math.pi, angle.cos(), cosine - margin * math.sin(margin))
        logits = logits.scatter(1, index, head.scale * (own - head.cosine_margin))
    if classes is not None:
        logits, target = logits[:, classes], torch.searchsorted(classes, target)
    return F.cross_entropy(
        logits, target, reduction=head.reduction, label_smoothing=head.label_smoothing
    )
