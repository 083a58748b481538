"""How the work of a call is cut up, and how a kernel finds its share. `schedule` picks the sizes.

The input is (outer, width, inner). A *line* spans the width: it is a row of a row norm or softmax,
or one channel of one sample. Lines are *contiguous* if `inner` is 1, and otherwise *strided*.

- A *statistic* is one mean and variance, or one softmax's peak and sum. It covers one line or more.
- A *task* is `a.task_size` neighbouring statistics, whose data stays in cache from the sums to the
  output. The steps in between, such as the square root, take a vector of statistics at a time.
- An *entry* is an index into a task's small arrays, which have a value for each of its statistics.
- A *part* is a slice of a task's data, which is summed on its own. The parts' sums, the *partials*,
  are merged in order. Parts follow from a sample's own shape, so its bits depend neither on its
  batch nor on the threads.
- A *block* is the few vectors of a part that are summed in float32. Blocks are added in float64.
- A *worker* is one share of the work, usually one thread's. It takes some of the tasks, or if
  there are too few of those, some parts of every task. Then the plan is `split`.
- A *round* is one launch of a kernel, which runs the stages in `a.stages`. A split plan needs two,
  because all workers must finish SUM before any can COMBINE.

A group norm of (8, 64, 128, 128) in 32 groups has 512 lines of width 16,384, and 256 statistics of
two lines. Each statistic is a task, and each of its lines a part.
"""

from typing import NamedTuple

from .arguments import Arguments
from .compiler import inline
from .simd.codegen import LANES
from .simd.pointers import Pointer

BLOCK_STEPS = 16  # the vectors in a block
BLOCK = BLOCK_STEPS * LANES

PARTIAL_ROWS = 5  # the most numbers that a part finds for a statistic: see `moments.Moments`
PARTIALS_SIZE = PARTIAL_ROWS * LANES  # of one part of a contiguous task


class Task(NamedTuple):
    outer: int  # the outer index of strided lines, and 0 for contiguous ones
    first: int  # the index of its first statistic, among those of that outer index
    size: int  # how many statistics it has
    statistic: int  # the index of its first statistic in a table
    partials: Pointer  # (parts, PARTIAL_ROWS, pitch)
    records: bool  # this worker is the one that writes the task's statistics to the table


@inline
def share(a: Arguments, worker: int, size: int) -> range:
    """A worker's even share of `range(size)`."""
    return range(worker * size // a.workers, (worker + 1) * size // a.workers)


@inline
def tasks_of(a: Arguments, worker: int) -> range:
    return range(a.tasks) if a.split else share(a, worker, a.tasks)


@inline
def parts_of(a: Arguments, worker: int) -> range:
    return share(a, worker, a.parts) if a.split else range(a.parts)


@inline
def contiguous_task(a: Arguments, worker: int, number: int, stack: Pointer) -> Task:
    """If tasks have one part, the plan has no `a.partials`, and an array on the `stack` serves."""
    first, slot = number * a.task_size, number if a.split else worker
    partials = a.partials + slot * a.parts * PARTIAL_ROWS * LANES if a.partials else stack
    size = min(a.task_size, a.all_statistics - first)
    return Task(0, first, size, first, partials, worker == 0 or not a.split)


@inline
def strided_task(a: Arguments, worker: int, number: int) -> Task:
    """The statistics of each outer index are cut into tasks, whose lines are called strips."""
    across = a.inner // a.statistic_lines
    strips = (across + a.task_size - 1) // a.task_size
    outer, first = number // strips, number % strips * a.task_size
    slot = number if a.split else worker
    partials = a.partials + slot * a.parts * PARTIAL_ROWS * a.pitch
    size = min(a.task_size, across - first)
    return Task(outer, first, size, outer * across + first, partials, worker == 0 or not a.split)


@inline
def columns_of(a: Arguments, part: int) -> range:
    """The indices along the width that a line has in its n-th part."""
    return range(part * a.part_width, min((part + 1) * a.part_width, a.width))


@inline
def in_vectors(size: int) -> int:
    """A size, rounded up to whole vectors."""
    return (size + LANES - 1) & -LANES
