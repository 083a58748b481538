"""Cut an input into tasks and parts, and share those among workers. `tasks` defines these words.

Each schedule takes a call's `Numbers`, in which `workers` is the most that it may use, and returns
them with its choices filled in. `sums` says whether the call finds statistics, or only writes.

Parts decide the order of a sum, so those of a sample's statistic must follow from its shape alone.
"""

import math

import torch

from .arguments import Numbers
from .simd.codegen import LANES
from .simd.moves import AHEAD
from .tasks import in_vectors

_ELEMENTS_PER_WORKER = 1 << 14  # waking a thread costs about as much as normalizing so many
# Workers that merge their sums wait for each other and read each other's cache. That only pays for
# an input of so many elements.
_LEAST_SPLIT = 1 << 17

# Contiguous lines:
PART = 1 << 14  # the most elements of a statistic in one part
_TASK = 1 << 12  # the most elements in a task of several statistics, so that it fits the L1 cache

# Strided lines:
STRIP = 16 * LANES  # the most lanes in a strip of a row norm or softmax
_STRIP_ELEMENTS = 1 << 17  # and its elements, so that it fits the L2 cache
_NARROWEST = 8 * LANES  # the fewest lanes in a strip, where channels are cut into several
_MOST_FOLDED = 20 * LANES  # the most lanes in a row that is folded from several
_PART_ROWS = 256  # the fewest rows in a part of a sample, to pay for its merge
_POOLED_ROWS = 64  # the same for a batch norm
_MOST_PARTS = 64


def count_workers(elements: int) -> int:
    return max(1, min(torch.get_num_threads(), elements // _ELEMENTS_PER_WORKER))


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _busy(n: Numbers, jobs: int) -> float:
    """The fraction of the time that the workers are busy, if they share so many equal jobs."""
    return jobs / (_ceil(jobs, n.workers) * n.workers)


def _may_split(n: Numbers, sums: bool) -> bool:
    return n.workers > 1 and (not sums or n.outer * n.width * n.inner >= _LEAST_SPLIT)


def contiguous(
    n: Numbers, sums: bool, cuts_lines: bool = True, prefers_split: bool = False
) -> Numbers:
    """A part is several whole lines or a slice of a long one, and a task fits the L1 cache.

    With `prefers_split`, the workers share out the parts even if there are enough tasks.
    """
    lines, part_size = n.outer // n.all_statistics, PART if cuts_lines else n.width
    parts_per_line = _ceil(n.width, part_size)
    is_padded_alike = n.mask_period % lines == 0 and n.mask_tail == 1
    n = n._replace(
        pitch=LANES,
        statistic_lines=lines,
        parts_per_line=parts_per_line,
        part_width=min(in_vectors(_ceil(n.width, parts_per_line)), n.width),
        adjacent_lines=not n.pooled and parts_per_line == 1 and is_padded_alike,
    )
    if not sums and (n.pooled or lines == 1):
        return _in_storage_order(n, prefers_split)
    fitting = min(_TASK // (lines * n.width), LANES)
    task_size = 1 << max(fitting.bit_length() - 1, 0)  # rounded down to a power of two
    part_lines = min(max(part_size // n.width, 1), lines)
    return _balanced(n, task_size, part_lines, sums, prefers_split)


def _in_storage_order(n: Numbers, prefers_split: bool) -> Numbers:
    """Without sums, no data is read twice. So tasks are wide, and parts have few samples."""
    task_elements = min(n.all_statistics, LANES) * n.width  # in one sample
    part_lines = min(_ceil(_TASK // 2, task_elements), _ceil(n.statistic_lines, n.workers))
    parts = _ceil(n.statistic_lines, part_lines) * n.parts_per_line
    if n.statistic_lines == 1 or _busy(n, parts) <= 0.7:
        return _balanced(n, LANES, part_lines, False, prefers_split)
    # A batch norm in eval mode. Threads take whole samples, as in the layers before and after it.
    tasks, workers = _ceil(n.all_statistics, LANES), min(n.workers, parts)
    if tasks > 1 and workers == torch.get_num_threads():
        workers = parts  # a thread runs its workers in turn, and so one sample after another
    n = n._replace(tasks=tasks, task_size=LANES, parts=parts, part_lines=part_lines)
    return n._replace(split=True, ahead=AHEAD, workers=workers)


def _balanced(
    n: Numbers, task_size: int, part_lines: int, sums: bool, prefers_split: bool
) -> Numbers:
    """Shrink contiguous tasks until all workers are busy, or else let those share the parts."""
    while task_size > 1 and _busy(n, _ceil(n.all_statistics, task_size)) < 0.9:
        task_size //= 2
    tasks = _ceil(n.all_statistics, task_size)
    parts = _ceil(n.statistic_lines, part_lines) * n.parts_per_line
    to_beat = 0.7 if prefers_split else 1.2 * _busy(n, tasks)
    split = _may_split(n, sums) and _busy(n, parts) > to_beat
    return n._replace(
        tasks=tasks,
        task_size=task_size,
        parts=parts,
        part_lines=part_lines,
        split=split,
        ahead=task_size * n.group_size * n.width if sums else AHEAD,  # to the next task's data
        workers=min(n.workers, parts if split else tasks),
    )


def channels_last(n: Numbers, sums: bool, per_sample: bool, is_padded: bool) -> Numbers:
    """Workers take samples if there are enough, or else parts, or else wide strips.

    Strips come last because neighbours prefetch each other's data, which can treble the time.
    A batch norm is not `per_sample`, and so its parts may depend on the number of workers.
    """
    if not is_padded and (n.inner < LANES or not per_sample):
        n = _folded(n)
    lines, strips = n.group_size * n.fold, 1
    rows = max(_part_rows(n), _ceil(n.width, _MOST_PARTS))
    parts = max(n.width // rows, 1) if per_sample else min(_ceil(n.width, _POOLED_ROWS), n.workers)
    if sums and n.fold == 1 and max(_busy(n, n.outer), _busy(n, parts)) < 0.7:
        strips = max(min(n.workers // math.gcd(n.outer, n.workers), n.inner // _NARROWEST), 1)
    busy = _busy(n, n.outer * strips)
    if not per_sample:
        parts = min(n.workers, n.width) if busy < 0.8 and _may_split(n, sums) else 1
    split = _may_split(n, sums) and _busy(n, parts) > 1.2 * busy
    across = n.inner // lines  # the statistics of a sample
    unit = LANES // math.gcd(LANES, lines)  # the fewest statistics that fill whole vectors
    task_size = across if split else min(_ceil(across, strips * unit) * unit, across)
    return _in_strips(n._replace(statistic_lines=lines, split=split), parts, task_size)


def packed(n: Numbers) -> Numbers:
    """A task is a sample. The kernel cuts it in parts of about `part_width` rows: see `shares`."""
    whole_samples = _in_strips(n._replace(statistic_lines=n.group_size), 1, n.inner // n.group_size)
    return whole_samples._replace(workers=n.workers, part_width=_part_rows(n))


def strided_rows(n: Numbers) -> Numbers:
    """Strips of about equal size, and enough of them to keep every worker equally busy."""
    strips = _ceil(n.inner, min(max(_STRIP_ELEMENTS // n.width, 4 * LANES), STRIP))
    if n.outer * strips < 4 * n.workers:
        strips += -strips % (n.workers // math.gcd(n.outer, n.workers))
    return _in_strips(n, 1, in_vectors(_ceil(n.inner, strips)))


def _part_rows(n: Numbers) -> int:
    return max(_PART_ROWS, _ceil(4 * PART, n.inner))


def _folded(n: Numbers) -> Numbers:
    """View several rows of few channels as one, so that the fewest lanes of a vector stay empty."""
    most = max(min(LANES, _MOST_FOLDED // n.inner, n.width // 64), 1)
    folds = (count for count in range(most, 0, -1) if n.width % count == 0)
    fold = min(folds, key=lambda count: in_vectors(count * n.inner) / count)
    return n._replace(width=n.width // fold, inner=n.inner * fold, fold=fold)


def _in_strips(n: Numbers, parts: int, task_size: int) -> Numbers:
    tasks, part_width = (
        n.outer * _ceil(n.inner // n.statistic_lines, task_size),
        _ceil(n.width, parts),
    )
    parts = _ceil(n.width, part_width)
    return n._replace(
        tasks=tasks,
        task_size=task_size,
        parts=parts,
        part_width=part_width,
        pitch=_pitch(task_size),
        lane_pitch=_pitch(task_size * n.statistic_lines),
        workers=min(n.workers, parts if n.split else tasks),
    )


def _pitch(size: int) -> int:
    """An odd number of vectors, with one to spare. Rows a power of two apart evict each other."""
    return (in_vectors(size) + LANES) | LANES
