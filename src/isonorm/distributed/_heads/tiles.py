"""A shard's logits, one tile of classes at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm import functional
from isonorm._core.collectives import Group
from isonorm._core.statistics import L2_CLAMP, wide
from isonorm._reference import row as reference

from .._shards import tile_width


class LogitFormula(NamedTuple):
    """How a head turns features and class weights into logits."""

    dtype: torch.dtype  # of the matmuls
    normalized: bool  # whether each class's weight is scaled to unit length
    target_logit: Callable[[Tensor], Tensor]  # adds the margin, if the head has one


class Sample(NamedTuple):
    """The classes that a sampling step uses, one for each column of the logits.

    Every row's target gets a column, needed or not, so the host knows their number without a wait.
    """

    classes: Tensor  # indices into the shard: those that were drawn, and then the sorted targets
    unused: Tensor  # the columns whose class is a duplicate, or belongs to another rank
    columns: Tensor  # the column of each row's target, or −1


class LossSetup(NamedTuple):
    """What a step needs besides the features and the parameters. Ignored rows are already gone."""

    formula: LogitFormula
    smoothing: float
    group: Group
    targets: Tensor  # each row's, as an index into this shard, or −1 if another rank has it
    sample: Sample | None


def target_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, formula: LogitFormula
) -> tuple[Tensor, Tensor]:
    """Each row's logit without and with the margin, from its target's weight and bias."""
    weight = unit_rows(weight) if formula.normalized else wide(weight)
    plain = (wide(x) * weight).sum(1) + (0.0 if bias is None else wide(bias))
    return plain, formula.target_logit(plain)


def sample_with_targets(drawn: Tensor, targets: Tensor) -> Sample:
    """`drawn` is ascending. `targets` is each row's target, or −1."""

    def find(ascending: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        place = torch.searchsorted(ascending, values)
        return place, torch.searchsorted(ascending, values, right=True) > place

    ordered = targets.sort().values
    is_repeat = find(ordered, ordered)[0] < torch.arange(len(ordered), device=targets.device)
    unused = (ordered < 0) | is_repeat | find(drawn, ordered)[1]
    place, is_drawn = find(drawn, targets)
    columns = torch.where(is_drawn, place, len(drawn) + find(ordered, targets)[0])
    return Sample(
        torch.cat([drawn, ordered.clamp_min(0)]),
        torch.cat([torch.zeros_like(drawn, dtype=torch.bool), unused]),
        torch.where(targets < 0, -1, columns),
    )


class Tile(NamedTuple):
    classes: slice | Tensor  # indices into the shard
    weight: Tensor  # those rows of the parameter
    operand: Tensor  # `weight`, or that normalized, with a `grad_fn` that leads back to it
    logits: Tensor  # overwritten by the next tile, unless `tiles` got a buffer
    columns: Tensor | None  # (rows, 1): each target's column, counted from this tile's first
    unused: Tensor | None  # this tile's part of `Sample.unused`, if it may have any

    def overwrite(self, values: Tensor, fill: Tensor | float) -> Tensor:
        """Fill the targets' entries of `values` in place. A scalar also fills unused columns."""
        if self.columns is not None:
            inside = self.columns.clamp(0, values.shape[1] - 1)
            kept = values.gather(1, inside)
            values.scatter_(1, inside, torch.where(inside == self.columns, fill, kept))
        if self.unused is None or isinstance(fill, Tensor):
            return values
        return values.masked_fill_(self.unused, fill)


def unit_rows(rows: Tensor) -> Tensor:
    """Normalize in a wide dtype, by the reference: not every backend's kernels take float64."""
    return reference.normalize(wide(rows), None, (1,), L2_CLAMP, 1e-12)


def tiles(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    formula: LogitFormula,
    setup: LossSetup | None = None,
    buffer: Tensor | None = None,
) -> Iterator[Tile]:
    """The tiles of the sampled classes, or of all.

    For a loss, each target's logit is −inf here. It has a margin, and dominates the loss, so the
    caller computes it in float64. With a `buffer` for all the logits, no tile overwrites another.
    """
    sample, targets = (None, None) if setup is None else (setup.sample, setup.targets)
    count, (rows, features) = len(weight if sample is None else sample.classes), x.shape
    width = tile_width(x, max(rows, features), kept=buffer is not None)
    columns = targets if sample is None else sample.columns

    x = x.to(formula.dtype)
    stride = 0 if buffer is None else rows
    buffer = x.new_empty(rows * min(width, count)) if buffer is None else buffer
    for start in range(0, count, width):
        span = slice(start, start + width)
        classes = span if sample is None else sample.classes[span]
        stored = operand = weight.detach()[classes]
        if formula.normalized:
            with torch.enable_grad():
                operand = functional.normalize(stored.requires_grad_(weight.requires_grad))
        logits = buffer[start * stride :][: rows * len(stored)].view(rows, len(stored))
        factor = operand.detach().to(formula.dtype).T
        if bias is None:
            torch.mm(x, factor, out=logits)
        else:
            torch.addmm(bias[classes].to(formula.dtype), x, factor, out=logits)
        own = None if columns is None else (columns - start).unsqueeze(1)
        has_targets = sample is not None and start + width > count - rows
        unused = sample.unused[span] if sample is not None and has_targets else None
        tile = Tile(classes, stored, operand, logits, own, unused)
        tile.overwrite(logits, -torch.inf)
        yield tile
