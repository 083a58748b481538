"""A worker's share of strided tasks, with or without a packed batch.

In a packed batch a task is a sample, and the plan does not know the samples' lengths. So each
worker takes an equal range of the *cost*, which counts rows, and finds the parts that start in that
range. A sample of several parts is summed in the first round, and merged and written in the second.
A sample of one part needs only the first.
"""

from typing import NamedTuple

from .arguments import SUM, Arguments
from .compiler import inline
from .tasks import PARTIAL_ROWS, Task, columns_of, parts_of, share, strided_task, tasks_of

_OVERHEAD = 8  # a sample costs about as much as so many more rows


class Work(NamedTuple):
    """What a worker does of one task in this round."""

    own: range  # the parts that this worker takes
    parts: int  # of the whole task
    rows: int
    stages: int  # 0 if there is nothing to do


@inline
def _cost_before(a: Arguments, sample: int) -> int:
    return a.offsets[sample] + _OVERHEAD * sample


@inline
def _samples_before(a: Arguments, cost: int) -> int:
    """How many samples start before that cost, by bisection."""
    low, high = 0, a.outer
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if _cost_before(a, middle) < cost else (low, middle)
    return low


@inline
def strided_tasks(a: Arguments, worker: int) -> range:
    if not a.packed:
        return tasks_of(a, worker)
    costs = share(a, worker, _cost_before(a, a.outer))
    return range(max(_samples_before(a, costs.start) - 1, 0), _samples_before(a, costs.stop))


@inline
def work_of(a: Arguments, worker: int, number: int) -> tuple[Task, Work]:
    if not a.packed:
        task = strided_task(a, worker, number)
        return task, Work(parts_of(a, worker), a.parts, a.width, a.stages)
    costs, start = share(a, worker, _cost_before(a, a.outer)), _cost_before(a, number)
    rows, size = a.offsets[number + 1] - a.offsets[number], a.part_width
    parts = max(rows // size, 1)
    first = min((max(costs.start - start, 0) + size - 1) // size, parts)
    stop = min((max(costs.stop - start, 0) + size - 1) // size, parts)
    slot, stages = worker, 0 if a.second_round else a.stages
    if parts > 1:  # each part has `size` rows or more, so no other sample's can have these slots
        slot = a.workers + a.offsets[number] // size
        stages = SUM if a.stages & SUM else a.stages
    partials = a.partials + slot * PARTIAL_ROWS * a.pitch
    task = Task(number, 0, a.task_size, number * a.task_size, partials, first == 0)
    return task, Work(range(first, stop), parts, rows, stages if first < stop else 0)


@inline
def rows_of(a: Arguments, work: Work, part: int) -> range:
    if not a.packed:
        return columns_of(a, part)
    stop = work.rows if part + 1 == work.parts else (part + 1) * a.part_width
    return range(part * a.part_width, stop)


@inline
def padding_of(a: Arguments, worker: int) -> range:
    """A worker's share of the elements after the last sample, which are padding."""
    start = a.offsets[a.outer] * a.inner
    own = share(a, worker, 0 if a.second_round else a.width * a.inner - start)
    return range(start + own.start, start + own.stop)
