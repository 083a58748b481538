"""What several kinds of rule share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import axis

from ..batching import grown
from ..context import current, for_graph, under_exact
from ..errors import Refusal, require, require_lengths
from ..fill import fill
from ..moves import moved_from, note_moved, require_moved_too
from ..padding import Dim, Factor, Padding, is_padded, is_scattered, joined, require_unit
from ..tensor import PaddedTensor, dims_of, filled, padding_of, samples_of, wrap, zero_padding


def axes(dim: Any, rank: int) -> list[int]:
    """A `dim` argument as a list. None and () mean all, as in a reduction."""
    if isinstance(dim, list | tuple):
        return [axis(d, rank) for d in dim] or list(range(rank))
    return list(range(rank)) if dim is None else [axis(dim, rank)]


def listed(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The sizes or dimensions of `view(2, 3)`, `view((2, 3))` or `view(size=(2, 3))`."""
    values = list(args) or [v for v in kwargs.values() if isinstance(v, list | tuple)]
    return list(values[0] if values and isinstance(values[0], list | tuple) else values)


def repeated(value: Any, count: int) -> list[Any]:
    """A setting that is given once, or once per spatial dimension."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * count if len(values) == 1 else values


def with_size(shape: Sequence[int], d: int, size: int) -> list[int]:
    return [size if i == d else other for i, other in enumerate(shape)]


def zero_filled(operand: Any) -> Any:
    """A mask or an index, which may be plain or absent, with zeros in any padding."""
    return filled(operand, 0) if isinstance(operand, PaddedTensor) else operand


def each(result: Any, mark: Callable[[Tensor], Tensor]) -> Any:
    """Mark a result, or each tensor of one such as (values, indices)."""
    if isinstance(result, Tensor):
        return mark(result)
    return type(result)([mark(tensor) for tensor in result])


def lowest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return False
    return -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return True
    return torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def aligned(operands: Sequence[tuple[Tensor, Sequence[Any]]]) -> dict[Any, Dim]:
    """Line operands up by a label for each dimension. Return what each label then holds."""
    sizes: dict[Any, int] = {}
    for tensor, labels in operands:
        for label, size in zip(labels, tensor.shape, strict=True):
            if label in sizes and size != 1 and sizes[label] != 1 and size != sizes[label]:
                raise RuntimeError(
                    f"The size of tensor a ({sizes[label]}) must match the size of tensor b "
                    f"({size}): got shapes {[tuple(t.shape) for t, _ in operands]}"
                )
            if label not in sizes or size != 1:
                sizes[label] = size
    held: dict[Any, Dim] = dict.fromkeys(sizes, ())
    for tensor, labels in operands:
        if isinstance(tensor, PaddedTensor):
            for label, size, dim in zip(labels, tensor.shape, dims_of(tensor), strict=True):
                if size == sizes[label]:
                    held[label] = joined(held[label], dim)
                else:
                    require_unit(dim)
    if under_exact():
        for tensor, labels in operands:
            _require_own_sizes(tensor, [held[label] for label in labels])
    elif any(moved_from(dim) is not None for dim in held.values()):
        for tensor, labels in operands:
            if not isinstance(tensor, PaddedTensor):
                require_moved_too(tensor, [held[label] for label in labels])
    for label, dim in held.items():
        if len(dim) > 1 and is_scattered(dim):
            for tensor, labels in operands:
                if label in labels:
                    _require_constant(tensor, list(labels).index(label))
    return held


def _require_own_sizes(x: Tensor, held: list[Dim]) -> None:
    """What is the same for every sample must fit each, and not only the padded batch."""
    run = current.run
    assert run is not None
    for size, own, dim in zip(x.shape, dims_of(x), held, strict=True):
        lined_up = dim and not own and size != 1
        if lined_up and not run.plain.lines_up(x) and set(run.counts_of(dim)) != {size}:
            raise Refusal(f"an operand has size {size} where the samples have other sizes")


def _require_constant(x: Tensor, d: int) -> None:
    """Along a flattened image, there is no telling which entries of a plain tensor are whose."""
    if x.shape[d] == 1 or x.stride(d) == 0 or is_padded(dims_of(x)[d]):
        return
    values = zero_filled(x)
    require(
        (values == values.narrow(d, 0, 1)).all(),
        "an unpadded operand must not vary along a dimension into which a padded one was flattened",
        "Apply it before flattening.",
    )


def broadcast(operands: Sequence[Tensor]) -> list[Dim]:
    """The dimensions of the operands, broadcast together."""
    held = aligned([(x, range(-x.dim(), 0)) for x in operands])
    return [held[d] for d in range(-len(held), 0)]


def aligned_except(tensors: Sequence[Tensor], d: int) -> list[Dim]:
    """The dimensions that tensors of one rank share. They may differ along `d`, left ordinary."""
    labels = range(tensors[0].dim())
    held = aligned([(x, [(d, n) if i == d else i for i in labels]) for n, x in enumerate(tensors)])
    return [() if i == d else held[i] for i in labels]


def covers(x: Tensor, padding: Padding) -> bool:
    """Whether `x`, once broadcast, is padding wherever `padding` is."""
    if not isinstance(x, PaddedTensor):
        return False
    own, offset = x._padding, len(padding.dims) - x.dim()
    return own is padding or all(d - offset in own.padded for d in padding.padded)


def zero_padding_to(x: Tensor, padding: Padding) -> Tensor:
    """`x`, broadcast as far as it takes to have zeros in all of `padding`."""
    if covers(x, padding):
        return zero_padding(x)
    x, mask = torch.broadcast_tensors(x, padding.mask(x.device))
    return fill(x, mask, 0)


def require_longer(lengths: Tensor, ok: Tensor, what: str) -> None:
    """An unpadded run would raise for a sample that is too short. An empty one stays empty."""
    fix = "Drop or lengthen that sample. If the size came from x.shape, run this part on .unpad()."
    require_lengths(
        ok | (lengths == 0), lengths, f"each sample must be long enough for {what}", fix
    )


def resized(dims: list[Dim], result: Tensor, lengths: dict[int, Tensor]) -> Tensor:
    """Mark a result in which some padded dimensions have new lengths."""
    for d, new in lengths.items():
        if (origin := moved_from(dims[d])) is not None:
            note_moved(new, origin)
        dims[d] = (Factor(result.shape[d], new),)
    return wrap(result, dims)


def positions(size: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A row of positions and a column of lengths, from which to compute an (N, size) table."""
    return torch.arange(size, device=lengths.device).unsqueeze(0), lengths.unsqueeze(1)


def take(x: Tensor, d: int, index: Tensor, lengths: Tensor) -> Tensor:
    """For each sample, the positions in its row of `index`, which is arbitrary past `lengths`."""
    index = padding_of(x).spread(index.clamp(0, max(x.shape[d] - 1, 0)), d, x.device)
    shape = with_size(x.shape, d, index.shape[d])
    return resized(dims_of(x), x.gather(d, index.expand(shape)), {d: lengths})


def sample_by_sample(
    x: Tensor, function: Callable[[Tensor], Tensor], shape: Sequence[int] | None = None
) -> Tensor:
    """The last resort, exact and slow. With a `shape`, each result is padded to it."""
    if for_graph():
        raise Refusal("it runs sample by sample, which a graph cannot")
    padding = padding_of(x)
    d = padding.batch_dim
    if d is not None and (not padding.dims[d][0].batch or d in padding.padded):
        raise Refusal("the batch has been merged into another dimension")
    results = [function(sample) for sample in samples_of(x, keepdim=True)]
    if shape is not None:
        results = [
            grown(r, [r.shape[i] if i == d else size for i, size in enumerate(shape)])
            for r in results
        ]
    return torch.cat(results, d or 0)
