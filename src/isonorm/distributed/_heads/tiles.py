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


class Geometry(NamedTuple):
    """How a head turns features and class weights into logits."""

    dtype: torch.dtype  # of the matmuls
    normalized: bool  # class weights count as unit vectors
    target_logit: Callable[[Tensor], Tensor]  # from the plain logit


class Sample(NamedTuple):
    """The classes of a step that samples. Its size is known on the host, so nothing waits."""

    classes: Tensor  # of the shard: those that were drawn, and then a place for each row's target
    unused: Tensor  # the places whose class is there already, or belongs to another rank
    columns: Tensor  # where each row's target is, or −1


class Problem(NamedTuple):
    """What a step needs besides the features and the parameters. Ignored rows are already gone."""

    geometry: Geometry
    smoothing: float
    group: Group
    local: Tensor  # each row's target in this shard, or −1
    sample: Sample | None


def target_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """Of each row with its own class's weight and bias: the plain logit, and the final one."""
    weight = unit_rows(weight) if geometry.normalized else wide(weight)
    plain = (wide(x) * weight).sum(1) + (0.0 if bias is None else wide(bias))
    return plain, geometry.target_logit(plain)


def sample_with_targets(drawn: Tensor, local: Tensor) -> Sample:
    """`drawn` is ascending. `local` is each row's target, or −1."""

    def find(ascending: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        place = torch.searchsorted(ascending, values)
        return place, torch.searchsorted(ascending, values, right=True) > place

    targets = local.sort().values
    is_repeat = find(targets, targets)[0] < torch.arange(len(targets), device=local.device)
    unused = (targets < 0) | is_repeat | find(drawn, targets)[1]
    place, is_drawn = find(drawn, local)
    columns = torch.where(is_drawn, place, len(drawn) + find(targets, local)[0])
    return Sample(
        torch.cat([drawn, targets.clamp_min(0)]),
        torch.cat([torch.zeros_like(drawn, dtype=torch.bool), unused]),
        torch.where(local < 0, -1, columns),
    )


class Tile(NamedTuple):
    classes: slice | Tensor  # of the shard
    weight: Tensor  # as it is stored
    operand: Tensor  # as it is multiplied; if that differs, autograd links the two
    logits: Tensor  # overwritten by the next tile, unless there is room for all
    columns: Tensor | None  # (rows, 1): each target's, counted from this tile's first
    unused: Tensor | None

    def overwrite(self, values: Tensor, fill: Tensor | float) -> Tensor:
        """Fill the targets' entries of a matrix like the logits. A number fills the unused too."""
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
    geometry: Geometry,
    sample: Sample | None = None,
    local: Tensor | None = None,
    room: Tensor | None = None,
) -> Iterator[Tile]:
    """Walk over the sampled classes, or all. `local` is each row's target in the shard, or −1.

    A target's logit is −inf here. It has a margin, and decides the loss, so the caller computes it
    apart and in float64. With `room` for all the logits, every tile stays as it is.
    """
    count, (rows, features) = len(weight if sample is None else sample.classes), x.shape
    width = tile_width(x, max(rows, features), kept=room is not None)
    columns = local if sample is None else sample.columns

    x = x.to(geometry.dtype)
    step, room = (0, x.new_empty(rows * min(width, count))) if room is None else (rows, room)
    for start in range(0, count, width):
        span = slice(start, start + width)
        classes = span if sample is None else sample.classes[span]
        stored = operand = weight.detach()[classes]
        if geometry.normalized:
            with torch.enable_grad():
                operand = functional.normalize(stored.requires_grad_(weight.requires_grad))
        logits = room[start * step :][: rows * len(stored)].view(rows, len(stored))
        factor = operand.detach().to(geometry.dtype).T
        if bias is None:
            torch.mm(x, factor, out=logits)
        else:
            torch.addmm(bias[classes].to(geometry.dtype), x, factor, out=logits)
        own = None if columns is None else (columns - start).unsqueeze(1)
        has_targets = sample is not None and start + width > count - rows
        unused = sample.unused[span] if sample is not None and has_targets else None
        tile = Tile(classes, stored, operand, logits, own, unused)
        tile.overwrite(logits, -torch.inf)
        yield tile
