"""The steps of a sharded cross entropy that take a few numbers per row, as Triton kernels.

They do what takes `_cross_entropy` a hundred torch operations. Importing this imports Triton.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from isonorm._kernels.problem import Launch
from isonorm._kernels.triton.arguments import disguised, size
from isonorm._kernels.triton.arithmetic import narrowed, program, ratio, widened
from isonorm._kernels.triton.launch import Round, kernel, launcher

from ._exchange import FACTS, HEADER

ROWS, _WARPS = 128, 4  # of a program
_ROWS, _FACTS, _HEADER = map(tl.constexpr, (ROWS, FACTS, HEADER))
_NOTHING = tl.constexpr(-math.inf)


class Data(NamedTuple):
    x: Any = None  # the logits, or their gradient
    target: Any = None
    weight: Any = None
    valid: Any = None
    picked: Any = None  # (3, rows): the target, and its logit and weight if this rank has it
    gathered: Any = None  # each rank's header, offset, width, Σ weight, `picked` and statistics
    terms: Any = None  # (6, rows): the fields of `Terms`, and the target's logit
    sums: Any = None  # (programs, 3): of the losses, of the targets' weights, and of faults
    loss: Any = None
    share: Any = None  # of a row in the loss
    ok: Any = None
    grad: Any = None
    table: Any = None  # what `stages.distribute` is given


class Sizes(NamedTuple):
    """Integers are `disguised`. The logits are (samples, width, positions), with these strides."""

    rows: Any
    positions: Any
    width: Any
    sample_stride: Any
    class_stride: Any
    position_stride: Any
    offset: Any
    ignore_index: Any
    ranks: Any
    smoothing: Any
    smoothing_remainder: Any  # what a float32 argument cannot hold of it
    REDUCTION: Any


def launch(function: Any, sizes: tuple[Any, ...], **tensors: Tensor | None) -> None:
    """`sizes` has the integers of `Sizes` as they are, the smoothing and the reduction."""
    given = {name: t for name, t in tensors.items() if t is not None}
    dtypes, device = tuple(t.dtype for t in given.values()), next(iter(given.values())).device
    _launcher(function, sizes, " ".join(given), dtypes, device)(tuple(given.values()))


@functools.lru_cache(maxsize=1024)
def _launcher(function: Any, sizes: Any, names: str, dtypes: Any, device: torch.device) -> Launch:
    *integers, smoothing, reduction = sizes
    rounded = torch.tensor(smoothing, dtype=torch.float32, device="cpu").item()
    fields: list[Any] = [*map(disguised, integers), rounded, smoothing - rounded]
    programs = 1 if function is finish else -(-integers[0] // ROWS)
    rounds = [Round(function, programs, _WARPS, Sizes(*fields, tl.constexpr(reduction)), names)]  # type: ignore[call-arg]
    return launcher(names.split(), {}, rounds, device, Data)


@triton.jit
def _own_rows(first: tl.tensor, sizes: Sizes) -> tl.tuple:
    row, rows = program(first) * _ROWS + tl.arange(0, _ROWS), size(sizes.rows).to(tl.int64)
    return row, row < rows, rows


@triton.jit
def _place(
    sizes: Sizes, data: Data, row: tl.tensor, inside: tl.tensor, target: tl.tensor
) -> tl.tuple:
    """Whether this rank has a row's target, where its logit is, and the weight of its class."""
    column, positions = target - size(sizes.offset), size(sizes.positions)
    owned = (
        inside & (target != size(sizes.ignore_index)) & (column >= 0) & (column < size(sizes.width))
    )
    offset = row // positions * size(sizes.sample_stride) + column * size(sizes.class_stride)
    weight = owned.to(tl.float64)
    if data.weight is not None:
        weight = _wide(tl.load(data.weight + column, owned, 0.0))
    return owned, data.x + offset + row % positions * size(sizes.position_stride), weight


@triton.jit
def _wide(stored: tl.tensor) -> tl.tensor:
    return stored if stored.dtype == tl.float64 else widened(stored).to(tl.float64)


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pointer, narrowed(value.to(tl.float32), pointer.dtype.element_ty), inside)


@kernel
def pick(first: tl.int64, sizes: Sizes, data: Data) -> None:
    row, inside, rows = _own_rows(first, sizes)
    target = tl.load(data.target + row, inside, 0)
    owned, logit, weight = _place(sizes, data, row, inside, target)
    tl.store(data.valid + row, target != size(sizes.ignore_index), inside)
    tl.store(data.picked + row, target.to(tl.float64), inside)
    tl.store(data.picked + rows + row, _wide(tl.load(logit, owned, 0.0)), inside)
    tl.store(data.picked + 2 * rows + row, weight, inside)


@kernel
def merge_ranks(first: tl.int64, sizes: Sizes, data: Data) -> None:
    row, inside, rows = _own_rows(first, sizes)
    pitch, zeros = _HEADER + 3 + 6 * rows, tl.zeros([_ROWS], tl.float64)
    target = tl.load(data.gathered + _HEADER + 3 + row, inside, 0.0)
    logit, weight, peak, classes, weights = zeros, zeros, zeros + _NOTHING, zeros, zeros
    differs, rank = zeros != 0.0, sizes.ranks * 0
    while rank < size(sizes.ranks):
        shard = data.gathered + rank * pitch + _HEADER
        differs |= tl.load(shard + 3 + row, inside, 0.0) != target
        logit += tl.load(shard + 3 + rows + row, inside, 0.0)
        weight += tl.load(shard + 3 + 2 * rows + row, inside, 0.0)
        peak = tl.maximum(peak, tl.load(shard + 3 + 3 * rows + row, inside, 0.0))
        classes += tl.load(shard + 1)
        weights += tl.load(shard + 2)
        rank += 1
    peak = tl.where(peak == _NOTHING, 0.0, peak)
    mass, gaps, rank = zeros, zeros, sizes.ranks * 0
    while rank < size(sizes.ranks):
        shard = data.gathered + rank * pitch + _HEADER
        own = tl.load(shard + 3 + 3 * rows + row, inside, 0.0)
        mass += tl.load(shard + 3 + 4 * rows + row, inside, 0.0) * tl.exp(own - peak)
        gaps += tl.load(shard + 3 + 5 * rows + row, inside, 0.0)
        gaps += tl.load(shard + 2) * (peak - tl.where(own == _NOTHING, 0.0, own))
        rank += 1

    smoothing = tl.full([1], sizes.smoothing, tl.float32).to(tl.float64)
    smoothing += tl.full([1], sizes.smoothing_remainder, tl.float32).to(tl.float64)
    log_mass = tl.log(tl.where(mass == 0.0, 1.0, mass))
    at_target, spread = (1.0 - smoothing) * weight, smoothing / tl.maximum(classes, 1.0)
    loss = tl.where(smoothing < 1.0, at_target * (peak - logit + log_mass), 0.0)
    loss += tl.where(smoothing > 0.0, spread * (gaps + weights * log_mass), 0.0)
    valid = inside & (target != size(sizes.ignore_index))
    loss = tl.where(valid, loss, 0.0)
    terms = peak, mass, at_target + spread * weights, at_target, spread, logit
    for index in tl.static_range(len(terms)):
        tl.store(data.terms + index * rows + row, terms[index], inside)
    if sizes.REDUCTION == "none":
        _store(data.loss + row, loss, inside)
    sums = loss, weight, (differs | (valid & ((target < 0.0) | (target >= classes)))).to(tl.float64)
    for index in tl.static_range(len(sums)):
        tl.store(data.sums + 3 * program(first) + index, tl.sum(sums[index], 0))


@kernel
def finish(first: tl.int64, sizes: Sizes, data: Data) -> None:
    """One program reduces the loss, and checks the ranks' headers and offsets."""
    lane, rows, ranks = tl.arange(0, _ROWS), size(sizes.rows).to(tl.int64), size(sizes.ranks)
    zeros, pitch, start = tl.zeros([_ROWS], tl.float64), _HEADER + 3 + 6 * rows, rows * 0
    losses, weights, faults = zeros, zeros, zeros
    while start * _ROWS < rows:
        sums, inside = data.sums + 3 * (start + lane), (start + lane) * _ROWS < rows
        losses += tl.load(sums, inside, 0.0)
        weights += tl.load(sums + 1, inside, 0.0)
        faults += tl.load(sums + 2, inside, 0.0)
        start += _ROWS
    facts, rank = tl.load(data.gathered + lane, lane < _FACTS, 0.0), ranks * 0
    while rank < ranks:
        header = data.gathered + rank * pitch
        offset, width = tl.load(header + _HEADER), tl.load(header + _HEADER + 1)
        filled, other = zeros, ranks * 0  # by the shards that start at or before this one
        while other < ranks:
            shard, exists = data.gathered + (other + lane) * pitch + _HEADER, other + lane < ranks
            filled += tl.load(shard + 1, exists & (tl.load(shard, exists, 0.0) <= offset), 0.0)
            other += _ROWS
        gap = zeros + (tl.sum(filled, 0) - offset - width) * width
        theirs = tl.load(header + lane, lane < _FACTS, 0.0)  # the first is 1, or 0 for an error
        is_bad = (gap != 0.0) | (theirs != facts) | ((lane == 0) & (theirs == 0.0))
        faults += is_bad.to(tl.float64)
        rank += 1
    tl.store(data.ok, tl.sum(faults, 0) == 0.0)
    share = tl.full([], 1.0, tl.float64)
    if sizes.REDUCTION == "mean":
        share = ratio(share, tl.sum(weights, 0))
    tl.store(data.share, share)
    if sizes.REDUCTION != "none":
        loss = tl.where(share == 0.0, 0.0, tl.sum(losses, 0) * share)
        _store(data.loss + lane, zeros + loss, lane == 0)


@kernel
def scale_gradient(first: tl.int64, sizes: Sizes, data: Data) -> None:
    """The table for the gradient of all logits. Given that gradient, it sets the targets' instead.

    A target's entry is a difference, so it is rounded only once.
    """
    row, inside, rows = _own_rows(first, sizes)
    grad = _wide(tl.load(data.grad + (row if sizes.REDUCTION == "none" else row * 0), inside, 0.0))
    grad, term = grad * tl.load(data.share), data.terms + row
    peak, mass = tl.load(term, inside, 0.0), tl.load(term + rows, inside, 0.0)
    scale = grad * tl.load(term + 2 * rows, inside, 0.0) / tl.where(mass == 0.0, 1.0, mass)
    offset = grad * tl.load(term + 4 * rows, inside, 0.0)
    if data.x is None:
        tl.store(data.table + row, peak, inside)
        tl.store(data.table + rows + row, scale, inside)
        tl.store(data.table + 2 * rows + row, offset, inside)
    else:
        target = tl.load(data.picked + row, inside, 0.0).to(tl.int64)
        owned, entry, weight = _place(sizes, data, row, inside, target)
        share = tl.exp(tl.load(term + 5 * rows, inside, 0.0) - peak) * scale
        _store(entry, share - offset * weight - grad * tl.load(term + 3 * rows, inside, 0.0), owned)
