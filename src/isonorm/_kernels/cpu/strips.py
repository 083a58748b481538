"""Strips: batches of neighbouring statistics, one in each lane, for the row and softmax families.

They lie that way in memory if `inner` is more than 1. Contiguous rows that would leave most of a
vector empty are turned into a strip on the stack, and the results are turned back.
"""

from typing import Any, NamedTuple

from .compiler import helper, inline
from .rows import SHORT_ROW, TURNED_ROWS, mask_of
from .simd import Pointer, move, only_if, valid_prefix

ROWS_AT_ONCE = 8  # summed in registers, while as many more are fetched
_TURNED = SHORT_ROW * TURNED_ROWS
TURNING_ROOM = 3 * _TURNED


class Strip(NamedTuple):
    """`width` rows of `lanes` elements, `step` apart."""

    x: Pointer
    grad: Pointer
    out: Pointer
    mask: Pointer
    lanes: int
    step: int


@inline
def strip_of(a: Any, task: int) -> tuple[int, int, Pointer]:
    """Where a strip starts, how many lanes it has, and its mask if it needs one."""
    strips = (a.inner + a.batch - 1) // a.batch
    outer, first = task // strips, task % strips * a.batch
    lanes, mask = min(a.batch, a.inner - first), mask_of(a, outer) + first
    if mask and a.mask_step == 0:
        mask = only_if(valid_prefix(mask, lanes) < lanes, mask)
    return outer * a.width * a.inner + first, lanes, mask


@inline
def strip_row(a: Any, start: int) -> int:
    """The number of the statistic in a strip's first lane."""
    return start // (a.width * a.inner) * a.inner + start % a.inner


@inline
def ahead_of(a: Any, strip: Strip, d: int) -> int:
    """How far it is from row `d` to the one due a few rows later, in this strip or the next."""
    rows = min(ROWS_AT_ONCE, a.width)
    return rows * strip.step if d + rows < a.width else (rows - a.width) * strip.step + strip.lanes


@helper
def _turn(width: int, lanes: int, to: Pointer, source: Pointer, to_strip: bool) -> None:
    to_step, source_step = (1, width) if to_strip else (width, 1)
    for d in range(width):
        row = d * TURNED_ROWS
        move(
            to + (row if to_strip else d),
            to_step,
            source + (d if to_strip else row),
            source_step,
            lanes,
        )


@helper
def open_strip(a: Any, task: int, room: Pointer) -> Strip:
    if a.inner > 1:
        start, lanes, mask = strip_of(a, task)
        return Strip(a.x + start, a.grad + start, a.out + start, mask, lanes, a.inner)
    start, lanes = task * a.batch * a.width, min(a.batch, a.outer - task * a.batch)
    _turn(a.width, lanes, room, a.x + start, True)
    _turn(a.width if a.grad else 0, lanes, room + _TURNED, a.grad + start, True)
    return Strip(room, room + _TURNED, room + 2 * _TURNED, a.mask, lanes, TURNED_ROWS)


@inline
def close_strip(a: Any, task: int, strip: Strip) -> None:
    if a.inner == 1 and a.out:
        _turn(a.width, strip.lanes, a.out + task * a.batch * a.width, strip.out, False)
