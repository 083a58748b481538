"""A shard's logits, one tile of classes at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm import functional
from isonorm._core.statistics import L2_CLAMP
from isonorm._reference import row as reference

# On a CPU a tile should stay in cache. Elsewhere it must be large enough to fill the device.
_CPU_TILE, _DEVICE_TILE = 480 * 1024, 16 * 1024 * 1024
_FEWEST_CLASSES = 256  # narrower matmuls are slow


class Geometry(NamedTuple):
    """How a head turns features and class weights into logits."""

    dtype: torch.dtype  # of the matmuls
    normalized: bool  # class weights count as unit vectors
    target_logit: Callable[[Tensor], Tensor]  # from the plain logit


class Tile(NamedTuple):
    classes: slice | Tensor  # of the shard
    weight: Tensor  # as it is stored
    operand: Tensor  # as it is multiplied; if that differs, autograd links the two
    logits: Tensor  # overwritten by the next tile
    targets: tuple[Tensor, Tensor] | None  # the rows and columns of those that lie here


def unit_rows(rows: Tensor) -> Tensor:
    """A row for each sample, normalized in float64, which not every backend's kernels take."""
    return reference.normalize(rows.double(), None, None, None, (1,), L2_CLAMP, 1e-12)


def tiles(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    sampled: Tensor | None = None,
    columns: Tensor | None = None,
) -> Iterator[Tile]:
    """Walk over the `sampled` classes, or all. `columns` places each row's target among those.

    A target's logit is −inf here. It has a margin, and decides the loss, so the caller computes it
    apart and in float64. A column of −1 is no target.
    """
    count, (rows, features) = len(weight if sampled is None else sampled), x.shape
    budget = _CPU_TILE if x.is_cpu else _DEVICE_TILE
    width = max(budget // max(rows, features, 1) // 64 * 64, _FEWEST_CLASSES)
    places = defaultdict(list)
    for row, column in enumerate([] if columns is None else columns.tolist()):
        places[column // width].append((row, column % width))

    x = x.to(geometry.dtype)
    room = x.new_empty(rows * min(width, count))
    for number, start in enumerate(range(0, count, width)):
        classes = slice(start, start + width) if sampled is None else sampled[start : start + width]
        stored = operand = weight.detach()[classes]
        if geometry.normalized:
            with torch.enable_grad():
                operand = functional.normalize(stored.requires_grad_(weight.requires_grad))
        logits = room[: rows * len(stored)].view(rows, len(stored))
        factor = operand.detach().to(geometry.dtype).T
        if bias is None:
            torch.mm(x, factor, out=logits)
        else:
            torch.addmm(bias[classes].to(geometry.dtype), x, factor, out=logits)
        targets = None
        if number in places:
            at_rows, at_columns = torch.tensor(places[number], device=x.device).unbind(1)
            targets = at_rows, at_columns
            logits[targets] = -torch.inf
        yield Tile(classes, stored, operand, logits, targets)
