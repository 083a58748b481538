"""How a kernel finds its share of the work.

A *task* is a `batch` of neighbouring statistics, few enough to stay in cache from one stage to the
next. The slow steps between the stages take a vector of them at a time.

A long statistic is summed in *parts*, which are then merged in order. The parts follow from a
sample's own shape, so its bits depend neither on its batch nor on the threads. Each worker takes
some of the tasks, or if the plan says `split`, some parts of every task.
"""

from typing import NamedTuple

from .arguments import Arguments
from .compiler import inline
from .simd.pointers import Pointer
from .simd.vectors import LANES

# The stages of a kernel. A split plan has all workers finish SUM before any goes on.
SUM, MERGE, WRITE = 1, 2, 4

# Vectors summed in float32 before their sum is added to a float64 one, and the elements in them.
BLOCK_STEPS = 16
BLOCK = BLOCK_STEPS * LANES

PARTIAL_ROWS = 5  # the most numbers that a part finds of a statistic
PARTIALS_ROOM = PARTIAL_ROWS * LANES  # those of one part of a contiguous task


class Task(NamedTuple):
    outer: int  # 0 for contiguous lines
    first: int  # the first statistic of that outer index
    size: int  # the statistics
    statistic: int  # the first one's place in a table
    partials: Pointer  # (parts, PARTIAL_ROWS, pitch)
    records: bool  # this worker writes the task's results to the table


@inline
def share(a: Arguments, worker: int, size: int) -> range:
    return range(worker * size // a.workers, (worker + 1) * size // a.workers)


@inline
def tasks_of(a: Arguments, worker: int) -> range:
    return range(a.tasks) if a.split else share(a, worker, a.tasks)


@inline
def parts_of(a: Arguments, worker: int) -> range:
    return share(a, worker, a.parts) if a.split else range(a.parts)


@inline
def contiguous_task(a: Arguments, worker: int, number: int, room: Pointer) -> Task:
    """Statistics of one part need no scratch memory, but only `room` on the stack."""
    first, slot = number * a.batch, number if a.split else worker
    partials = a.partials + slot * a.parts * PARTIAL_ROWS * LANES if a.partials else room
    size = min(a.batch, a.all_statistics - first)
    return Task(0, first, size, first, partials, worker == 0 or not a.split)


@inline
def strided_task(a: Arguments, worker: int, number: int) -> Task:
    across = a.inner // a.lines
    strips = (across + a.batch - 1) // a.batch
    outer, first, slot = number // strips, number % strips * a.batch, number if a.split else worker
    partials = a.partials + slot * a.parts * PARTIAL_ROWS * a.pitch
    size = min(a.batch, across - first)
    return Task(outer, first, size, outer * across + first, partials, worker == 0 or not a.split)


@inline
def first_parameter(a: Arguments, outer: int) -> int:
    """The index of a row's first parameter. Rows may have sets of parameters, which take turns."""
    return outer // a.period * a.width % a.channels if a.channels > a.width else 0


@inline
def columns_of(a: Arguments, piece: int) -> range:
    return range(piece * a.part_width, min((piece + 1) * a.part_width, a.width))


@inline
def in_vectors(size: int) -> int:
    """A size, rounded up to whole vectors."""
    return (size + LANES - 1) & -LANES
