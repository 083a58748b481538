"""The linear head and the margin head."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.errors import ArgumentError
from isonorm._core.values import Require
from isonorm._ops.autograd import needs_grad
from isonorm._ops.checks import check_tensor
from isonorm._ops.overrides import overridable

from .base import Head
from .batches import Batch
from .tiles import LogitFormula, unit_rows


class ShardedLinearHead(Head):
    """`cross_entropy(linear(input), target)`, with the classes split and no logits held.

    `weight` and `bias` have this rank's `classes`, and start as those of `nn.Linear` do.

    Args:
        in_features: The width of the input.
        num_classes: Over all ranks.
        bias: Whether each class has one.
        **common: `batch` is "split" if each rank has rows of its own, as under DDP, or
            "replicated" if all have the same. `sample_rate` below 1 trains on the batch's classes
            and that share of the others. `label_smoothing`, `ignore_index` and `reduction` are as
            in `sharded_cross_entropy`. There are also `device`, `dtype` and `process_group`.

    >>> head, features = ShardedLinearHead(16, 1000), torch.randn(4, 16)
    >>> head(features, torch.tensor([3, 999, 0, 7])).backward()
    >>> head.weight.grad.shape, head.topk(features, 5)[1].shape
    (torch.Size([1000, 16]), torch.Size([4, 5]))
    """

    def __init__(
        self, in_features: int, num_classes: int, *, bias: bool = True, **common: Any
    ) -> None:
        super().__init__(in_features, num_classes, bias, **common)

    def embed(self, ids: Tensor) -> Tensor:
        """Look up classes in the head's own weight, which makes it a tied embedding.

        `ids` of shape `(*)` give `(*, in_features)`. Every rank must call it, with its own ids in
        a split batch and with the same in a replicated one. The weight's gradient is that of one
        process, summed over this use and the head's.

        >>> head = ShardedLinearHead(16, 1000)
        >>> torch.equal(head.embed(torch.tensor([[3, 999]]))[0, 1], head.weight[999])
        True
        """
        if torch.compiler.is_compiling():  # exchanging sizes would break the graph anyway
            return torch.compiler.disable(embedding_of)(ids, self)
        return embedding_of(ids, self)

    def _draw(self, block: Tensor, generator: torch.Generator) -> Tensor:
        bound = self.in_features**-0.5
        return block.uniform_(-bound, bound, generator=generator)

    def _prepare(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, LogitFormula]:
        return x, LogitFormula(dtype, normalized=False, target_logit=lambda logit: logit)


@overridable
def embedding_of(ids: Tensor, head: ShardedLinearHead) -> Tensor:
    """`head.embed`, as a function that a `PaddedTensor` can take over."""
    check_tensor(ids)

    def check() -> dict[str, float]:
        head._check_placement()
        if ids.dtype not in (torch.int64, torch.int32) or ids.device != head.weight.device:
            raise ArgumentError(
                f"ids must be int64 or int32, on {head.weight.device}: got {ids.dtype} on "
                f"{ids.device}."
            )
        return head._call_settings(-2)

    def check_range(own: Tensor, require: Require) -> None:
        rule = f"an id must be from 0 to {head.num_classes - 1}"
        require((own >= 0) & (own < head.num_classes), own, rule, "Pad with a real class.")

    batch, weight = Batch(head, ids, None, check, check_range, has_features=False), head.weight
    index = batch.all_ids() - head.classes.start
    owned = (index >= 0) & (index < len(weight))
    table = weight if len(weight) > 0 else weight.sum(0, keepdim=True)
    # Multiplying, unlike `where`, lets an infinite gradient reach every rank's `GradScaler`.
    rows = F.embedding(index * owned, table) * owned[:, None]
    if batch.is_split and needs_grad(weight):
        head._embedded_for = batch.replicas
    return batch.own(collectives.sum_once(rows, head.process_group), averaged=True)


class ShardedMarginHead(Head):
    """ArcFace and CosFace, with the classes split and no logits held.

    With θ the angle between a feature and a class's weight, a logit is scale · cos θ, and the
    target's is

        scale · (cos(θ + angular_margin) − cosine_margin)

    Past θ + m = π, where the cosine would rise again, cos(θ + m) continues as cos θ − m · sin m.
    `common` is as in `ShardedLinearHead`.

    >>> head = ShardedMarginHead(2, 2, scale=1.0, angular_margin=0.0, cosine_margin=1.0)
    >>> _ = head.load_state_dict({"weight": torch.eye(2)})
    >>> head(torch.tensor([[5.0, 0.0]]), torch.tensor([0])).detach()  # log 2
    tensor(0.6931)
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        scale: float = 64.0,
        angular_margin: float = 0.5,
        cosine_margin: float = 0.0,
        **common: Any,
    ) -> None:
        self.scale, self.angular_margin, self.cosine_margin = scale, angular_margin, cosine_margin
        super().__init__(in_features, num_classes, False, **common)

    def _checked_settings(self) -> dict[str, float]:
        found = self.scale, self.angular_margin, self.cosine_margin
        if not (
            all(map(math.isfinite, found)) and self.scale > 0 and 0 <= self.angular_margin < math.pi
        ):
            raise ArgumentError(
                "scale must be positive, angular_margin in radians from 0 to below π, and "
                f"cosine_margin finite: got {found}."
            )
        names = "scale", "angular_margin", "cosine_margin"
        return super()._checked_settings() | dict(zip(names, found, strict=True))

    def _draw(self, block: Tensor, generator: torch.Generator) -> Tensor:
        return block.normal_(0.0, 0.01, generator=generator)

    def _prepare(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, LogitFormula]:
        margin = functools.partial(
            _with_margin, self.scale, self.angular_margin, self.cosine_margin
        )
        # In float64, or the sine that follows from a cosine near ±1 would be all rounding error.
        return unit_rows(x) * self.scale, LogitFormula(dtype, True, margin)


def _with_margin(scale: float, angle: float, offset: float, logit: Tensor) -> Tensor:
    cosine = logit / scale
    square = (1 - cosine) * (1 + cosine)
    inside = square > 0  # the gradient of sqrt is infinite at 0
    sine = torch.where(inside, torch.where(inside, square, 1.0).sqrt(), 0.0)
    turned = cosine * math.cos(angle) - sine * math.sin(angle)
    beyond = cosine - angle * math.sin(angle)
    return scale * (torch.where(cosine > -math.cos(angle), turned, beyond) - offset)
