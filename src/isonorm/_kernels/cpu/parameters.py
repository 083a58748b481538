"""Weight and bias: where a row finds its own, and how their gradients are summed.

Each worker sums gradients in its own slot of `a.totals`, which is (`total_slots`, 2, channels) in
float64, and `collect` adds the slots in order. A contiguous row norm would add to its totals for
every element. So it adds to `a.recent`, which has the same layout in the precision of the data, and
*carries* that over to the totals after each block of rows.
"""

from isonorm._core.statistics import CENTRED

from .arguments import Arguments
from .compiler import inline
from .simd.codegen import LANES
from .simd.pointers import Pointer, clear
from .simd.spans import as_whole, fast_spans, spans
from .simd.vectors import wide
from .tasks import BLOCK_STEPS, in_vectors, share


@inline
def first_parameter(a: Arguments, outer: int) -> int:
    """Where a row norm's weight starts. It is 0 unless samples have their own sets of weights."""
    return outer // a.period * a.width % a.channels if a.channels > a.width else 0


@inline
def totals_of(a: Arguments, slots: Pointer, worker: int) -> tuple[Pointer, Pointer]:
    """A worker's Σg and Σg·x̂, in `a.totals` or `a.recent`. In a split row norm, all share one."""
    size, slot = in_vectors(a.channels), min(worker, a.total_slots - 1)
    return slots + 2 * slot * size, slots + (2 * slot + 1) * size


@inline
def clear_totals(a: Arguments, worker: int) -> None:
    """Only the first round clears. Workers add to a shared slot only in the second."""
    if a.totals and not a.second_round and worker < a.total_slots:
        size = 2 * in_vectors(a.channels)
        clear(a.totals, worker * size, (worker + 1) * size)
        if a.recent:
            clear(a.recent, worker * size, (worker + 1) * size)


@inline
def needs_bias_grad(a: Arguments) -> bool:
    """An RMS norm has a bias only if a shift was folded into one."""
    return a.rule == CENTRED or bool(a.bias)


@inline
def ends_block(a: Arguments, line: int) -> bool:
    """Whether this row ends a block of the rows that use its set of parameters."""
    uses = line
    if a.channels > a.width:
        uses = line // (a.period * a.channels // a.width) * a.period + line % a.period
    return (uses + 1) & (BLOCK_STEPS - 1) == 0


@inline
def carry(a: Arguments, worker: int, columns: range) -> None:
    recent_sums, recent_dots = totals_of(a, a.recent, worker)
    sums, dots = totals_of(a, a.totals, worker)
    for at in fast_spans(columns.start, columns.stop):
        if needs_bias_grad(a):
            sums[at] += recent_sums[at]
        dots[at] += recent_dots[at]
        recent_sums[at] = recent_dots[at] = 0.0


def collect(first_worker: int, last_worker: int, a: Arguments) -> None:
    """Add up the slots, with what has not been carried yet, and write the gradients."""
    for worker in range(first_worker, last_worker):
        vectors = share(a, worker, in_vectors(a.channels) // LANES)
        for at in spans(vectors.start * LANES, min(vectors.stop * LANES, a.channels)):
            grad_sum = grad_dot = wide(0.0)
            for slot in range(a.total_slots):
                sums, dots = totals_of(a, a.totals, slot)
                grad_sum, grad_dot = grad_sum + sums[as_whole(at)], grad_dot + dots[as_whole(at)]
                if a.recent:
                    recent_sums, recent_dots = totals_of(a, a.recent, slot)
                    grad_sum += recent_sums[as_whole(at)]
                    grad_dot += recent_dots[as_whole(at)]
            a.weight_grad[at], a.bias_grad[at] = grad_dot, grad_sum
