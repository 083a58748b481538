"""Where each valid position of a padded batch lies once it is packed, and the copies both ways."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from isonorm._core import torch_internals
from isonorm._kernels.memory import dense_strides

from ...errors import Refusal
from ...padding import Dim, Factor, Padding, moved

Shape: TypeAlias = Sequence[int]


class Positions:
    """The valid positions of all samples, in order. `counts` has the lengths of each padded axis.

    Tables are computed on the host, so nothing waits for a device.
    """

    def __init__(self, counts: tuple[tuple[int, ...], ...]) -> None:
        self.counts = counts
        self.shapes = list(zip(*counts, strict=True))
        self.each = [math.prod(shape) for shape in self.shapes]
        self.total = sum(self.each)
        self.starts = [0, *itertools.accumulate(self.each)]
        self._indices: dict[Any, Tensor] = {}

    def index(self, starts: tuple[int, ...], steps: tuple[int, ...], device: Any) -> Tensor:
        """For each position, its sample's start plus its coordinates times `steps`."""
        key = starts, steps, device
        if key not in self._indices:
            with torch.inference_mode(False):  # or a later training step could not save it
                owners, *coordinates = self._coordinates
                index = _table(starts)[owners]
                for coordinate, step in zip(coordinates, steps, strict=True):
                    index.add_(coordinate, alpha=step)
                self._indices[key] = moved(index, device)
        return self._indices[key]

    @functools.cached_property
    def _coordinates(self) -> list[Tensor]:
        """Each position's sample, and its place along each padded axis."""
        columns = [torch.arange(len(self.each), device="cpu")]
        for counts in self.counts:
            sizes = _table(counts)[columns[0]]
            rows = torch.repeat_interleave(sizes)
            places = torch.arange(len(rows), device="cpu") - (sizes.cumsum(0) - sizes)[rows]
            columns = [*[column[rows] for column in columns], places]
        return columns

    @functools.cached_property
    def offsets(self) -> Tensor:
        with torch.inference_mode(False):
            return _table(self.starts)


def _table(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu")


class Layout:
    """How a tensor with this padding is packed: its positions lie along dimension `axis`."""

    def __init__(self, padding: Padding, positions: Positions) -> None:
        self.padding, self.positions = padding, positions
        self.axis = padding.padded[0]
        if padding.padded[-1] - self.axis >= len(padding.padded) or any(
            factor.ordinary for d in padding.padded for factor in padding.dims[d]
        ):
            raise Refusal("it has features among its padded dimensions")
        self.size = padding.samples * math.prod([f.size for f in padded_factors(padding)])

    def packed_shape(self, shape: Shape, count: int) -> list[int]:
        """The shape of `count` packed positions of a batch of this shape."""
        sizes, batch = list(shape), self.padding.batch_dim
        if batch is not None:
            sizes[batch] //= self.padding.samples
        for d in self.padding.padded:
            sizes[d] = count if d == self.axis else 1
        return sizes

    def padded_shape(self, packed: Shape) -> list[int]:
        sizes, batch = list(packed), self.padding.batch_dim
        if batch is not None:
            sizes[batch] *= self.padding.samples
        for d in self.padding.padded:
            sizes[d] = math.prod([factor.size for factor in self.padding.dims[d]])
        return sizes

    def sample_shapes(self, packed: Shape) -> list[list[int]]:
        """Each sample's shape, as it would be alone."""
        dims, padded = self.padding.dims, self.padding.padded
        ranks = [sum(not factor.batch for factor in dims[d]) for d in padded]
        before, after = packed[: self.axis], packed[padded[-1] + 1 :]
        if max(ranks) == 1:
            return [[*before, *shape, *after] for shape in self.positions.shapes]
        return [
            [*before, *[math.prod(itertools.islice(counts, rank)) for rank in ranks], *after]
            for counts in map(iter, self.positions.shapes)
        ]

    def steps(self, x: Tensor) -> list[tuple[int, int]]:
        """The size and the stride of each padded axis of `x`, which tell one from another."""
        found = []
        for d in self.padding.padded:
            stride = x.stride(d) * math.prod([factor.size for factor in self.padding.dims[d]])
            for factor in self.padding.dims[d]:
                stride //= factor.size
                found += [] if factor.batch else [(factor.size, stride)]
        return found

    def gather(self, x: Tensor) -> Tensor:
        """The valid positions of `x`, which broadcasts against such a batch. It may be `x`."""
        front, shape = self._positions_first(x)
        sizes = front.shape[: len(self.positions.counts) + 1]
        if math.prod(sizes) == 1 and self.size > 1:
            return x
        rows = front.reshape(math.prod(sizes), *front.shape[len(sizes) :])
        rows = rows.index_select(0, self._index(sizes, x.device))
        del shape[self.axis]
        return rows.view(len(rows), *shape).movedim(0, self.axis)

    def spread(self, joined: Tensor, strides: Shape) -> Tensor:
        """The padded batch, with zeros in its padding."""
        return _spread(joined, self, strides)

    def _positions_first(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """A view with the batch and the padded axes in front, and the shape of one position."""
        view, factors = by_factor(x, self.padding.dims)
        batch = [i for i, factor in enumerate(factors) if factor.batch]
        axes = batch + [i for i, factor in enumerate(factors) if factor.lengths is not None]
        front = view.permute(axes + [i for i in range(len(factors)) if i not in axes])
        shape = [1] * (len(self.padding.dims) - x.dim()) + list(x.shape)
        shape = [max(size, 1) for size in self.packed_shape(shape, 1)]
        return front if batch else front.unsqueeze(0), shape

    def _index(self, sizes: Shape, device: torch.device) -> Tensor:
        """Each valid position's index in a flattened grid of these sizes, of which any may be 1."""
        first, *steps = [math.prod(sizes[i + 1 :]) * (n > 1) for i, n in enumerate(sizes)]
        starts = tuple([n * first for n in range(self.padding.samples)])
        return self.positions.index(starts, tuple(steps), device)


class _Spread(torch.autograd.Function):
    """It saves no tensor, so it keeps no values alive, and a checkpoint has nothing to count."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, layout: Layout, strides: Shape) -> Tensor:
        ctx.layout = layout
        result = joined.new_empty_strided(layout.padded_shape(joined.shape), strides)
        front, _ = layout._positions_first(result)
        rank = len(layout.positions.counts) + 1
        canvas = front.zero_() if front.is_contiguous() else front.new_zeros(front.shape)
        rows = joined.movedim(layout.axis, 0).reshape(-1, *front.shape[rank:])
        index = layout._index(front.shape[:rank], joined.device)
        canvas.flatten(0, rank - 1).index_copy_(0, index, rows)
        if canvas is not front:
            front.copy_(canvas)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        with torch_internals.overrides_ignored():
            return ctx.layout.gather(grad), None, None


_spread = torch_internals.direct_apply(_Spread)


def padded_factors(padding: Padding) -> list[Factor]:
    return [f for d in padding.padded for f in padding.dims[d] if f.lengths is not None]


def by_factor(x: Tensor, dims: Sequence[Dim]) -> tuple[Tensor, list[Factor]]:
    """A view of `x` with a dimension for each factor, of size 1 wherever `x` is broadcast."""
    sizes: list[int] = []
    factors: list[Factor] = []
    shape = [1] * (len(dims) - x.dim()) + list(x.shape)
    for size, dim in zip(shape, dims, strict=True):
        dim = dim or (Factor(size),)
        sizes += [1 if size == 1 else factor.size for factor in dim]
        factors += dim
    return x.view(sizes), factors


def result_strides(shape: Shape, like: Sequence[Tensor]) -> Shape:
    """The strides that torch gives an elementwise result of these operands."""
    if all(x.is_contiguous() for x in like):
        return dense_strides(shape)
    return dense_strides(shape, _order(tuple(shape), tuple([(x.shape, x.stride()) for x in like])))


@functools.lru_cache(maxsize=1024)
def _order(shape: tuple[int, ...], operands: tuple[tuple[Shape, Shape], ...]) -> list[int]:
    """torch's insertion sort: the first operand that tells two dimensions apart decides."""
    tables = [
        [0] * (len(shape) - len(sizes)) + [s * (n > 1) for n, s in zip(sizes, steps, strict=True)]
        for sizes, steps in operands
    ]
    order = list(range(len(shape)))[::-1]  # innermost first
    for moving in range(1, len(order)):
        for other in reversed(range(moving)):
            pairs = [(table[order[other]], table[order[moving]]) for table in tables]
            difference = next((a - b for a, b in pairs if a and b and a != b), 0)
            if difference < 0:
                break
            if difference > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return order[::-1]
