"""The gradients of weight and bias: each worker sums its own, and those are added in order.

`totals` is (slots, 2, channels) in float64. A contiguous row norm adds to them in every element, so
it keeps its last few rows' sums in `recent`, which is laid out alike but as narrow as the data.
"""

from isonorm._core.statistics import CENTRED

from .arguments import Arguments
from .compiler import inline
from .simd.lanes import fast_spans, in_full, spans
from .simd.pointers import Pointer, clear
from .simd.vectors import LANES, wide
from .tasks import BLOCK_STEPS, in_vectors, share


@inline
def totals_of(a: Arguments, room: Pointer, worker: int) -> tuple[Pointer, Pointer]:
    """A worker's Σg and Σg·x̂. Workers that own different columns share one slot."""
    size, slot = in_vectors(a.channels), min(worker, a.total_slots - 1)
    return room + 2 * slot * size, room + (2 * slot + 1) * size


@inline
def clear_totals(a: Arguments, worker: int) -> None:
    """A slot that is shared is added to only in the second round."""
    if a.totals and not a.resumes and worker < a.total_slots:
        size = 2 * in_vectors(a.channels)
        clear(a.totals, worker * size, (worker + 1) * size)
        if a.recent:
            clear(a.recent, worker * size, (worker + 1) * size)


@inline
def sums_bias(a: Arguments) -> bool:
    """An RMS norm has a bias only if a shift was folded into one."""
    return a.rule == CENTRED or bool(a.bias)


@inline
def is_due(a: Arguments, line: int) -> bool:
    """Whether the set of parameters that this row has must now be carried."""
    uses = line
    if a.channels > a.width:
        uses = line // (a.period * a.channels // a.width) * a.period + line % a.period
    return (uses + 1) & (BLOCK_STEPS - 1) == 0


@inline
def carry(a: Arguments, worker: int, columns: range) -> None:
    (last_sums, last_dots), (sums, dots) = (
        totals_of(a, a.recent, worker),
        totals_of(a, a.totals, worker),
    )
    for at in fast_spans(columns.start, columns.stop, None):
        if sums_bias(a):
            sums[at] += last_sums[at]
        dots[at] += last_dots[at]
        last_sums[at] = last_dots[at] = 0.0


def collect(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        vectors = share(a, worker, in_vectors(a.channels) // LANES)
        for at in spans(vectors.start * LANES, min(vectors.stop * LANES, a.channels), None):
            grad_sum = grad_dot = wide(0.0)
            for slot in range(a.total_slots):
                sums, dots = totals_of(a, a.totals, slot)
                grad_sum, grad_dot = grad_sum + sums[in_full(at)], grad_dot + dots[in_full(at)]
                if a.recent:
                    last_sums, last_dots = totals_of(a, a.recent, slot)
                    grad_sum += last_sums[in_full(at)]
                    grad_dot += last_dots[in_full(at)]
            a.weight_grad[at], a.bias_grad[at] = grad_dot, grad_sum
