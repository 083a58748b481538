"""Cut an input into tasks and parts, and share those among workers. `tasks` explains the terms.

Parts decide the order of a sum, so those of a sample's statistic follow from its shape alone.
"""

import math

import torch

from .arguments import Numbers
from .simd.moves import AHEAD
from .simd.vectors import LANES
from .tasks import in_vectors

# Waking a thread costs about as much as normalizing this many elements. Workers that share their
# sums also wait for each other and fetch from each other's cache, which takes more to pay for.
_ELEMENTS_PER_WORKER, _LEAST_SPLIT = 1 << 14, 1 << 17
# The elements in a part of contiguous lines, and in a batch of them, which fits the first cache.
PART, _BATCH = 1 << 14, 1 << 12
# The lanes in a strip of a row norm or softmax, and its elements, which fit the second cache.
STRIP, _STRIP_ELEMENTS = 16 * LANES, 1 << 17
# A strided part has at least so many rows, to pay for its merge, and a statistic so many parts.
PART_ROWS, _MOST_PARTS = 256, 64
# Channels are cut in strips of so many lanes or more, and a batch in parts of so many rows.
_NARROWEST, _POOLED_ROWS = 8 * LANES, 64
_MOST_FOLDED = 20 * LANES


def count_workers(elements: int) -> int:
    return max(1, min(torch.get_num_threads(), elements // _ELEMENTS_PER_WORKER))


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _busy(n: Numbers, jobs: int) -> float:
    """The share of the workers' time in which they have one of so many equal jobs."""
    return jobs / (_ceil(jobs, n.workers) * n.workers)


def _may_split(n: Numbers, sums: bool) -> bool:
    return n.workers > 1 and (not sums or n.outer * n.width * n.inner >= _LEAST_SPLIT)


def contiguous(n: Numbers, sums: bool, in_parts: bool = True, by_columns: bool = False) -> Numbers:
    """`by_columns` prefers that each worker has its own columns, whatever the number of tasks."""
    statistics, size = n.all_statistics, PART if in_parts else n.width
    lines = n.outer // statistics
    pieces, part_lines = _ceil(n.width, size), min(max(size // n.width, 1), lines)
    batch = 1 << max(min(_BATCH // (lines * n.width), LANES).bit_length() - 1, 0)
    if not sums and (n.pooled or lines == 1):  # the lines can be taken in the order of memory
        batch, part_lines = LANES, _ceil(_BATCH // 2, min(statistics, LANES) * n.width)
        part_lines = min(part_lines, _ceil(lines, n.workers))
    parts = _ceil(lines, part_lines) * pieces
    # Without sums, threads take whole samples, as they do in the layers before and after.
    by_samples = n.pooled and not sums and lines > 1 and _busy(n, parts) > 0.7
    while batch > 1 and not by_samples and _busy(n, _ceil(statistics, batch)) < 0.9:
        batch //= 2
    tasks = _ceil(statistics, batch)
    split = _may_split(n, sums) and _busy(n, parts) > (0.7 if by_columns else 1.2 * _busy(n, tasks))
    workers = min(n.workers, parts if split or by_samples else tasks)
    if by_samples and tasks > 1 and workers == torch.get_num_threads():
        workers = parts  # a thread runs its workers in turn, and so one sample after another
    return n._replace(
        tasks=tasks,
        batch=batch,
        pitch=LANES,
        lines=lines,
        parts=parts,
        part_lines=part_lines,
        part_width=min(in_vectors(_ceil(n.width, pieces)), n.width),
        pieces=pieces,
        split=split or by_samples,
        ahead=batch * n.group_size * n.width if sums else AHEAD,
        joined=not n.pooled and pieces == 1 and n.mask_period % lines == 0 and n.mask_tail == 1,
        workers=workers,
    )


def channels_last(n: Numbers, sums: bool, per_sample: bool, is_padded: bool) -> Numbers:
    """Workers take samples if there are enough, or else parts, or else wide strips.

    Strips come last because neighbours prefetch each other's data, which can treble the time.
    """
    if not is_padded and (n.inner < LANES or not per_sample):
        n = _folded(n)
    lines, strips = n.group_size * n.fold, 1
    rows = max(PART_ROWS, _ceil(4 * PART, n.inner), _ceil(n.width, _MOST_PARTS))
    parts = max(n.width // rows, 1) if per_sample else min(_ceil(n.width, _POOLED_ROWS), n.workers)
    if sums and n.fold == 1 and max(_busy(n, n.outer), _busy(n, parts)) < 0.7:
        strips = max(min(n.workers // math.gcd(n.outer, n.workers), n.inner // _NARROWEST), 1)
    busy = _busy(n, n.outer * strips)
    if not per_sample:
        parts = min(n.workers, n.width) if busy < 0.8 and _may_split(n, sums) else 1
    split = _may_split(n, sums) and _busy(n, parts) > 1.2 * busy
    across, unit = n.inner // lines, LANES // math.gcd(LANES, lines)  # that fill whole vectors
    batch = across if split else min(_ceil(across, strips * unit) * unit, across)
    return _in_strips(n._replace(lines=lines, split=split), parts, batch)


def packed(n: Numbers) -> Numbers:
    """A task is a sample. `shares` cuts it in parts of about `part_width` rows."""
    workers, n = n.workers, _in_strips(n._replace(lines=n.group_size), 1, n.inner // n.group_size)
    return n._replace(workers=workers, part_width=max(PART_ROWS, _ceil(4 * PART, n.inner)))


def _folded(n: Numbers) -> Numbers:
    """As many rows in one as leave the smallest share of their vectors empty."""
    most = max(min(LANES, _MOST_FOLDED // n.inner, n.width // 64), 1)
    folds = (count for count in range(most, 0, -1) if n.width % count == 0)
    fold = min(folds, key=lambda count: in_vectors(count * n.inner) / count)
    return n._replace(width=n.width // fold, inner=n.inner * fold, fold=fold)


def strided_rows(n: Numbers) -> Numbers:
    """Strips of about equal size, and enough of them to keep every worker equally busy."""
    strips = _ceil(n.inner, min(max(_STRIP_ELEMENTS // n.width, 4 * LANES), STRIP))
    if n.outer * strips < 4 * n.workers:
        strips += -strips % (n.workers // math.gcd(n.outer, n.workers))
    return _in_strips(n, 1, in_vectors(_ceil(n.inner, strips)))


def _in_strips(n: Numbers, parts: int, batch: int) -> Numbers:
    tasks, part_width = n.outer * _ceil(n.inner // n.lines, batch), _ceil(n.width, parts)
    parts = _ceil(n.width, part_width)
    # A pitch is no power of two, or a table's rows would evict each other.
    pitch, line_pitch = (in_vectors(size) + LANES | LANES for size in (batch, batch * n.lines))
    n = n._replace(pitch=pitch, line_pitch=line_pitch)
    workers = min(n.workers, parts if n.split else tasks)
    return n._replace(tasks=tasks, batch=batch, parts=parts, part_width=part_width, workers=workers)
