"""The arguments of the row kernels, and the denominators that tell the norms apart."""

from typing import Any, NamedTuple

from isonorm._core.statistics import L2_ADD, L2_CLAMP

from ..compiler import inline
from ..simd import Data, Doubles, Flags, Integers, Real, choose, sqrt


class Arguments(NamedTuple):
    width: int
    inner: int
    mask_step: int
    mask: Flags
    mask_strides: Integers
    rule: int
    eps: float
    x: Data
    out: Data  # the output in forward, the input gradient in backward
    weight: Real
    bias: Real = None
    grad: Data = None
    totals: Doubles = None  # (workers, 2, width), if parameters need gradients
    recent: Real = None  # the same for a worker's last few rows


_LARGEST_RECIPROCAL = 2.0**1022


@inline
def reciprocal(a: Any, count: Any, squares: Any, zoom: Any) -> tuple[Any, Any]:
    """1 / denominator and the `pull` of backward, from the sum of squares of (x − mean) · zoom.

    With x̂ = (x − mean) · reciprocal, every rule has the gradient
    dx = reciprocal · (g·w − x̂ · pull · Σg·w·x̂), less the mean of g·w if it is centred.
    The arguments are all scalars or all vectors.
    """
    zoom = choose(squares == 0.0, 1.0, zoom)  # or eps, all that is left, might underflow
    if a.rule == L2_CLAMP:
        norm, floor = sqrt(squares), a.eps * zoom
        denominator, pull = choose(norm < floor, floor, norm), choose(norm < floor, 0.0, 1.0)
    elif a.rule == L2_ADD:
        norm = sqrt(squares)
        denominator = norm + a.eps * zoom
        pull = choose(norm == 0.0, 0.0, denominator / norm)
    else:
        pull = choose(count == 0.0, 0.0, 1.0 / count)
        denominator = sqrt(squares * pull + a.eps * zoom * zoom)
    result = choose(denominator == 0.0, 0.0, zoom / denominator)
    return choose(result > _LARGEST_RECIPROCAL, _LARGEST_RECIPROCAL, result), pull
