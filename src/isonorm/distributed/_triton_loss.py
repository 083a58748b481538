"""The steps of a sharded cross entropy that take a few numbers per row, as Triton kernels.

They do what takes `_cross_entropy` a hundred torch operations. Importing this imports Triton.

Each rank sends these float64 numbers, which `gathered` holds for one rank after another:

- the header of its `Exchange`
- its shard's first class, number of classes, and Σ weight
- six tables of rows: the three of `picked`, and its softmax's peak, mass and gaps
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from isonorm._kernels.problem import Launch
from isonorm._kernels.triton.arguments import decode, joined_float, split_float
from isonorm._kernels.triton.arithmetic import NEG_INF, program_id, rounded_to, safe_div, to_float32
from isonorm._kernels.triton.launch import KernelCall, kernel, launcher

from ._exchange import FACTS, HEADER
from ._fused_loss import Options

_WARPS, _ROWS = 4, tl.constexpr(128)  # of a program
_FACTS, _HEADER = tl.constexpr(FACTS), tl.constexpr(HEADER)


class Pointers(NamedTuple):
    x: tl.tensor = None  # the logits, or their gradient
    target: tl.tensor = None
    weight: tl.tensor = None
    valid: tl.tensor = None
    picked: tl.tensor = None  # (3, rows): the target, and its logit and weight if this rank has it
    gathered: tl.tensor = None
    terms: tl.tensor = None  # (6, rows): the fields of `Terms`, and the target's logit
    sums: tl.tensor = None  # (programs, 3): of the losses, of the targets' weights, and of faults
    loss: tl.tensor = None
    share: tl.tensor = None  # a row's factor in the loss: 1, or for a mean 1 / Σ weight
    ok: tl.tensor = None
    grad: tl.tensor = None
    table: tl.tensor = None  # (3, rows): the peak, scale and offset of `stages.distribute`


class Sizes(NamedTuple):
    """The logits are viewed as (samples, width, positions). A row is a position of a sample."""

    rows: tl.tensor
    positions: tl.tensor
    width: tl.tensor
    sample_stride: tl.tensor
    class_stride: tl.tensor
    position_stride: tl.tensor
    offset: tl.tensor  # this rank's first class
    ignore_index: tl.tensor
    ranks: tl.tensor
    smoothing: tl.tensor
    smoothing_remainder: tl.tensor  # see `split_float`
    REDUCTION: tl.constexpr


@functools.lru_cache(maxsize=1024)
def launcher_for(
    function: triton.JITFunction,
    logits: tuple[int, int, int, bool],
    options: Options,
    ranks: int,
    names: tuple[str, ...],
    dtypes: tuple[torch.dtype, ...],  # only a key: a launcher keeps the kernel compiled for them
    device: torch.device,
) -> Launch:
    rows, positions, width, is_contiguous = logits
    strides = (width * positions, positions, 1) if is_contiguous else (width * positions, 1, width)
    settings = options.offset, options.ignore_index, ranks, *split_float(options.smoothing)
    sizes = Sizes(rows, positions, width, *strides, *settings, options.reduction)
    programs = 1 if function is finish else -(-rows // _ROWS.value)
    call = KernelCall(function, programs, _WARPS, sizes, " ".join(names))
    return launcher(list(names), {}, [call], device, Pointers)


@triton.jit
def _program_rows(first: tl.tensor, sizes: Sizes) -> tl.tuple:
    row, rows = program_id(first) * _ROWS + tl.arange(0, _ROWS), decode(sizes.rows).to(tl.int64)
    return row, row < rows, rows


@triton.jit
def _locate_target(
    sizes: Sizes, ptrs: Pointers, row: tl.tensor, inside: tl.tensor, target: tl.tensor
) -> tl.tuple:
    """Whether this rank has a row's target, where its logit is, and the weight of its class."""
    column, positions = target - decode(sizes.offset), decode(sizes.positions)
    valid = inside & (target != decode(sizes.ignore_index))
    owned = valid & (column >= 0) & (column < decode(sizes.width))
    offset = row // positions * decode(sizes.sample_stride) + column * decode(sizes.class_stride)
    weight = owned.to(tl.float64)
    if ptrs.weight is not None:
        weight = _to_float64(tl.load(ptrs.weight + column, owned, 0.0))
    return owned, ptrs.x + offset + row % positions * decode(sizes.position_stride), weight


@triton.jit
def _to_float64(stored: tl.tensor) -> tl.tensor:
    return stored if stored.dtype == tl.float64 else to_float32(stored).to(tl.float64)


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pointer, rounded_to(value.to(tl.float32), pointer.dtype.element_ty), inside)


@kernel
def pick(first: tl.int64, sizes: Sizes, ptrs: Pointers) -> None:
    """Before the exchange: fill `valid` and `picked`."""
    row, inside, rows = _program_rows(first, sizes)
    target = tl.load(ptrs.target + row, inside, 0)
    owned, logit, weight = _locate_target(sizes, ptrs, row, inside, target)
    tl.store(ptrs.valid + row, target != decode(sizes.ignore_index), inside)
    tl.store(ptrs.picked + row, target.to(tl.float64), inside)
    tl.store(ptrs.picked + rows + row, _to_float64(tl.load(logit, owned, 0.0)), inside)
    tl.store(ptrs.picked + 2 * rows + row, weight, inside)


@kernel
def merge_ranks(first: tl.int64, sizes: Sizes, ptrs: Pointers) -> None:
    """After the exchange: each row's loss and `terms`, as in `cross_entropy_of_rows`."""
    row, inside, rows = _program_rows(first, sizes)
    stride, zeros = _HEADER + 3 + 6 * rows, tl.zeros([_ROWS], tl.float64)
    target = tl.load(ptrs.gathered + _HEADER + 3 + row, inside, 0.0)
    logit, weight, peak, classes, weights = zeros, zeros, zeros + NEG_INF, zeros, zeros
    differs, rank = zeros != 0.0, sizes.ranks * 0
    while rank < decode(sizes.ranks):
        shard = ptrs.gathered + rank * stride + _HEADER
        differs |= tl.load(shard + 3 + row, inside, 0.0) != target
        logit += tl.load(shard + 3 + rows + row, inside, 0.0)
        weight += tl.load(shard + 3 + 2 * rows + row, inside, 0.0)
        peak = tl.maximum(peak, tl.load(shard + 3 + 3 * rows + row, inside, 0.0))
        classes += tl.load(shard + 1)
        weights += tl.load(shard + 2)
        rank += 1
    peak = tl.where(peak == NEG_INF, 0.0, peak)
    mass, gaps, rank = zeros, zeros, sizes.ranks * 0
    while rank < decode(sizes.ranks):
        shard = ptrs.gathered + rank * stride + _HEADER
        rank_peak = tl.load(shard + 3 + 3 * rows + row, inside, 0.0)
        mass += tl.load(shard + 3 + 4 * rows + row, inside, 0.0) * tl.exp(rank_peak - peak)
        gaps += tl.load(shard + 3 + 5 * rows + row, inside, 0.0)
        gaps += tl.load(shard + 2) * (peak - tl.where(rank_peak == NEG_INF, 0.0, rank_peak))
        rank += 1

    smoothing = joined_float(sizes.smoothing, sizes.smoothing_remainder)
    log_mass = tl.log(tl.where(mass == 0.0, 1.0, mass))
    at_target, spread = (1.0 - smoothing) * weight, smoothing / tl.maximum(classes, 1.0)
    loss = tl.where(smoothing < 1.0, at_target * (peak - logit + log_mass), 0.0)
    loss += tl.where(smoothing > 0.0, spread * (gaps + weights * log_mass), 0.0)
    valid = inside & (target != decode(sizes.ignore_index))
    loss = tl.where(valid, loss, 0.0)
    terms = peak, mass, at_target + spread * weights, at_target, spread, logit
    for index in tl.static_range(len(terms)):
        tl.store(ptrs.terms + index * rows + row, terms[index], inside)
    if sizes.REDUCTION == "none":
        _store(ptrs.loss + row, loss, inside)
    is_bad = differs | (valid & ((target < 0.0) | (target >= classes)))
    sums = loss, weight, is_bad.to(tl.float64)
    for index in tl.static_range(len(sums)):
        tl.store(ptrs.sums + 3 * program_id(first) + index, tl.sum(sums[index], 0))


@kernel
def finish(first: tl.int64, sizes: Sizes, ptrs: Pointers) -> None:
    """One program reduces the loss, and checks the ranks' headers and offsets."""
    lane, rows, ranks = tl.arange(0, _ROWS), decode(sizes.rows).to(tl.int64), decode(sizes.ranks)
    zeros, stride, start = tl.zeros([_ROWS], tl.float64), _HEADER + 3 + 6 * rows, rows * 0
    losses, weights, faults = zeros, zeros, zeros
    while start * _ROWS < rows:
        sums, inside = ptrs.sums + 3 * (start + lane), (start + lane) * _ROWS < rows
        losses += tl.load(sums, inside, 0.0)
        weights += tl.load(sums + 1, inside, 0.0)
        faults += tl.load(sums + 2, inside, 0.0)
        start += _ROWS
    facts, rank = tl.load(ptrs.gathered + lane, lane < _FACTS, 0.0), ranks * 0
    while rank < ranks:
        header = ptrs.gathered + rank * stride
        offset, width = tl.load(header + _HEADER), tl.load(header + _HEADER + 1)
        # The shards that start at or before this one must add up to offset + width classes.
        filled, other = zeros, ranks * 0
        while other < ranks:
            shard, exists = ptrs.gathered + (other + lane) * stride + _HEADER, other + lane < ranks
            filled += tl.load(shard + 1, exists & (tl.load(shard, exists, 0.0) <= offset), 0.0)
            other += _ROWS
        gap = zeros + (tl.sum(filled, 0) - offset - width) * width
        theirs = tl.load(header + lane, lane < _FACTS, 0.0)  # the first is 1, or 0 for an error
        is_bad = (gap != 0.0) | (theirs != facts) | ((lane == 0) & (theirs == 0.0))
        faults += is_bad.to(tl.float64)
        rank += 1
    tl.store(ptrs.ok, tl.sum(faults, 0) == 0.0)
    share = tl.full([], 1.0, tl.float64)
    if sizes.REDUCTION == "mean":
        share = safe_div(share, tl.sum(weights, 0))
    tl.store(ptrs.share, share)
    if sizes.REDUCTION != "none":
        loss = tl.where(share == 0.0, 0.0, tl.sum(losses, 0) * share)
        _store(ptrs.loss + lane, zeros + loss, lane == 0)


@kernel
def scale_gradient(first: tl.int64, sizes: Sizes, ptrs: Pointers) -> None:
    """Backward runs this twice. Without `x`, it fills the `table` from which dx is computed.

    With dx as `x`, it overwrites each target's entry. That is a difference which may cancel, so it
    is taken in float64.
    """
    row, inside, rows = _program_rows(first, sizes)
    grad_index = row if sizes.REDUCTION == "none" else row * 0
    grad = _to_float64(tl.load(ptrs.grad + grad_index, inside, 0.0))
    grad, term = grad * tl.load(ptrs.share), ptrs.terms + row
    peak, mass = tl.load(term, inside, 0.0), tl.load(term + rows, inside, 0.0)
    scale = grad * tl.load(term + 2 * rows, inside, 0.0) / tl.where(mass == 0.0, 1.0, mass)
    offset = grad * tl.load(term + 4 * rows, inside, 0.0)
    if ptrs.x is None:
        tl.store(ptrs.table + row, peak, inside)
        tl.store(ptrs.table + rows + row, scale, inside)
        tl.store(ptrs.table + 2 * rows + row, offset, inside)
    else:
        target = tl.load(ptrs.picked + row, inside, 0.0).to(tl.int64)
        owned, entry, weight = _locate_target(sizes, ptrs, row, inside, target)
        dx = tl.exp(tl.load(term + 5 * rows, inside, 0.0) - peak) * scale - offset * weight
        _store(entry, dx - grad * tl.load(term + 3 * rows, inside, 0.0), owned)
