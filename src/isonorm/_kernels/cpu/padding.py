"""Where a line's valid elements are.

Contiguous lines read `a.lengths`, which has a length for each row of the `MaskLayout`. All beyond
it is padding, and is skipped. A negative length says that there is padding before its end too, so
the mask must be read. The user's lengths along one dimension serve as they are. Those of a mask are
found by `scan`.

Strided lines read only the mask. For them, and for lengths along several dimensions, `fill` first
makes a mask. It gets the user's lengths as `a.boxes`, since each sample's valid region is a box.
"""

from .arguments import Arguments
from .compiler import inline
from .simd.pointers import IntPointer, Pointer, clear, only_if, set_flags, store_result, vector_like
from .simd.spans import count_valid, fast_spans, valid_stop
from .tasks import in_vectors, share


@inline
def mask_row(a: Arguments, outer: int) -> int:
    """The row of the mask for an outer index, by the formula of `MaskLayout`."""
    row = outer // a.mask_period
    if row >= a.mask_heads:
        row = row % a.mask_heads
    return row * a.mask_tail + outer % a.mask_tail if a.mask_tail > 1 else row


@inline
def valid_columns(a: Arguments, line: int, columns: range) -> tuple[int, IntPointer]:
    """Where a contiguous line's valid columns end, and its mask, or null if it has no holes."""
    if not a.padded:
        return columns.stop, only_if(False, a.mask)
    row = mask_row(a, line)
    length = a.lengths[row] if a.lengths else a.width * a.mask[row]  # or one flag for the line
    stop = max(min(max(length, -length), columns.stop), columns.start)
    return stop, only_if(length < 0, a.mask + row * a.width)


@inline
def padded_alike(a: Arguments, line: int, stop: int) -> range:
    """The lines from `line` on that share its row of the mask, as a sample's channels do."""
    if not a.padded:
        return range(line, stop)
    period = 1 if a.mask_tail > 1 else a.mask_period
    return range(line, min(line + 1 if period == 1 else (line // period + 1) * period, stop))


@inline
def strided_mask(a: Arguments, outer: int, first_line: int) -> tuple[IntPointer, int]:
    """The mask of a strip's first row, and the stride to the next row's."""
    if not a.padded:
        return only_if(False, a.mask), 0
    start = mask_row(a, outer) * a.mask_width * a.mask_inner
    step = a.mask_inner if a.mask_width > 1 else 0
    return a.mask + (start + first_line if a.mask_inner > 1 else start), step


@inline
def pad(a: Arguments, out: Pointer, start: int, stop: int, value: float) -> None:
    """`out[start:stop] = value`."""
    if (a.padded or a.packed) and start < stop:
        for at in fast_spans(start, stop):
            store_result(a, out, at, vector_like(out, value))


def scan(first_worker: int, last_worker: int, a: Arguments) -> None:
    """Find `a.lengths` from `a.mask`."""
    for worker in range(first_worker, last_worker):
        for row in share(a, worker, a.mask_heads * a.mask_tail):
            count = stop = 0
            for at in fast_spans(0, a.width, a.mask + row * a.width):
                count, stop = count + count_valid(at), max(stop, valid_stop(at))
            a.lengths[row] = stop if count == stop else -in_vectors(stop)


def fill(first_worker: int, last_worker: int, a: Arguments) -> None:
    """Make `a.mask` from `a.boxes`."""
    size = a.box_depth * a.box_height * a.box_width
    samples = a.mask_heads * a.mask_tail * a.mask_width // size
    for worker in range(first_worker, last_worker):
        for sample in share(a, worker, samples):
            end = a.boxes + (sample + 1) * a.box_rank
            depth = min(end[-3], a.box_depth) if a.box_rank > 2 else 1
            height = min(end[-2], a.box_height) if a.box_rank > 1 else 1
            clear(a.mask, sample * size, (sample + 1) * size)
            for z in range(depth):
                for y in range(height):
                    start = sample * size + (z * a.box_height + y) * a.box_width
                    set_flags(a.mask + start, 0, min(end[-1], a.box_width))
