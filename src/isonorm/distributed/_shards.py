"""What all calls on sharded classes need: each rank's classes, and the checks of the targets."""

import numbers
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import computed_dtype
from isonorm._core.values import Require, require
from isonorm._ops.checks import check_input, check_tensor

from ._exchange import Exchange

# Ranks exchange targets as floats, and float32 holds integers exactly only up to this.
MAX_FLOAT32_CLASSES = 1 << 24
FLOAT32_RULE = f"a device without float64 takes up to {MAX_FLOAT32_CLASSES} classes"

# The number of logits in a tile.
_CPU_TILE, _KEPT_CPU_TILE, _DEVICE_TILE = 480 * 1024, 4 * 1024 * 1024, 16 * 1024 * 1024
_FEWEST_CLASSES = 256  # narrower matmuls are slow


def class_range(num_classes: int, process_group: Group = None) -> range:
    """The classes of this rank, split as `torch.chunk` splits. The last ranks may get none.

    >>> class_range(10)
    range(0, 10)
    """
    if operator.index(num_classes) < 0:
        raise ArgumentError(f"num_classes must not be negative: got {num_classes}.")
    ranks, rank = collectives.world_size(process_group), collectives.rank(process_group)
    start, size = chunk(0, num_classes, ranks, rank)
    return range(start, start + size)


def chunk(start: int, size: int, count: int, index: int) -> tuple[int, int]:
    """The start and size of one of the `count` parts that `torch.chunk` makes of a range."""
    width = -(-size // count)
    first = min(index * width, size)
    return start + first, min(width, size - first)


def check_offset(class_offset: int | None) -> None:
    if class_offset is not None and (
        not isinstance(class_offset, numbers.Integral | torch.SymInt) or class_offset < 0
    ):
        raise ArgumentError(
            f"class_offset must be an int, this rank's first class: got {class_offset!r}. "
            "Pass class_range(num_classes).start."
        )


def checked_ignore_index(ignore_index: int) -> int:
    if (
        not isinstance(ignore_index, (int, torch.SymInt, numbers.Integral))
        or abs(ignore_index) > 2**53
    ):
        raise ArgumentError(f"ignore_index must be an int within ±2**53: got {ignore_index!r}.")
    return ignore_index


def class_dim(x: Tensor) -> int:
    """As in torch's cross entropy: (C,), (N, C) or (N, C, *)."""
    return 1 if x.dim() > 1 else 0


def row_shape(x: Tensor, dim: int) -> tuple[int, ...]:
    return (*x.shape[:dim], 1, *x.shape[dim + 1 :])


def loss_dtype(x: Tensor) -> torch.dtype:
    """As for torch's losses: the input's, except that autocast raises it to float32."""
    raised = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return computed_dtype(x.dtype) if raised else x.dtype


def check_has_classes(x: Tensor) -> None:
    check_tensor(x)
    if x.dim() == 0:
        raise ArgumentError("the input must have a dimension of classes: got a scalar.")


def checked_target(x: Tensor, target: Tensor) -> Tensor:
    """The targets as int64, with a dimension of size 1 where the classes are."""
    dim = class_dim(x)
    check_target(x, target, dim)
    return target.long().unsqueeze(dim)


def check_target(x: Tensor, target: Tensor, dim: int) -> None:
    """Require a class index for each row of `x`, whose classes lie along `dim`."""
    check_input(x)
    if x.dim() == 0:
        raise ArgumentError("the input must have shape (C,), (N, C) or (N, C, *): got a scalar.")
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor: got {type(target).__name__}.")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise ArgumentError(
            f"target must hold class indices: got {target.dtype}. Probabilities are not supported."
        )
    shape = (*x.shape[:dim], *x.shape[dim + 1 :])
    if target.shape != shape or target.device != x.device:
        raise ArgumentError(
            f"target must have shape {shape} and lie on {x.device}, for an input of shape "
            f"{tuple(x.shape)}: got {tuple(target.shape)} on {target.device}."
        )


def resolve_offset(exchange: Exchange, dim: int, class_offset: int | None) -> int:
    """This rank's first class. If it is not given, the ranks exchange and compare their sizes."""
    if class_offset is not None:
        return 0 if exchange.error else class_offset
    if collectives.world_size(exchange.group) == 1:
        return 0
    widths, _ = exchange.sizes(dim)
    return sum(widths[: collectives.rank(exchange.group)])


def count_classes(shards: Tensor) -> Tensor:
    """The number of classes, from each rank's (offset, width). They must not overlap or skip."""
    offset, width = shards.long().unbind(1)
    # The widths of the shards that start at or before a shard must add up to where it ends.
    filled = (width * (offset <= offset[:, None])).sum(1)
    require(
        (width == 0) | (filled == offset + width),
        offset,
        "each class_offset must be the number of classes before that shard",
        "Pass class_range(num_classes).start, or leave class_offset out.",
    )
    total = width.sum()
    if shards.dtype != torch.float64:
        require(total <= MAX_FLOAT32_CLASSES, total, FLOAT32_RULE, "Use the CPU.")
    return total


def check_targets(targets: Tensor, classes: Tensor, ignore_index: int) -> None:
    """Check every rank's targets, so that all ranks find the same fault."""
    check_target_range(targets.long(), classes, ignore_index)
    check_same_targets(targets)


def check_target_range(
    targets: Tensor, classes: Tensor | int, ignore_index: int, require: Require = require
) -> None:
    require(
        (targets == ignore_index) | ((targets >= 0) & (targets < classes)),
        targets,
        "a target must be ignore_index, or a class of one of the shards",
        "Targets count the classes of all ranks, from 0.",
    )


def check_same_targets(targets: Tensor) -> None:
    require(
        targets == targets[0],
        targets.long(),
        "every rank must pass the same targets as rank 0",
        "Join the ranks' batches with all_cat first.",
    )


class Picked(NamedTuple):
    """One element of each row of a shard, or 0 if the class belongs to another rank."""

    column: Tensor  # within the shard
    owned: Tensor
    value: Tensor


def pick(x: Tensor, dim: int, classes: Tensor, offset: int, valid: Tensor | None = None) -> Picked:
    index = classes - offset
    owned = (index >= 0) & (index < x.shape[dim])
    owned = owned if valid is None else owned & valid
    index = torch.where(owned, index, 0)
    value = x.gather(dim, index) if x.shape[dim] > 0 else x.sum(dim, keepdim=True)
    return Picked(index, owned, torch.where(owned, value, 0.0))


def tile_width(x: Tensor, rows: int, kept: bool = False) -> int:
    """The number of classes in a tile of logits with `rows` rows.

    On a CPU a tile should stay in cache. Tiles that are `kept` for a second pass leave the cache
    anyway, so larger ones are faster. Elsewhere a tile must be large enough to fill the device.
    """
    budget = _DEVICE_TILE if not x.is_cpu else _KEPT_CPU_TILE if kept else _CPU_TILE
    return max(budget // max(rows, 1) // 64 * 64, _FEWEST_CLASSES)
