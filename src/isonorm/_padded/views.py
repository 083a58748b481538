"""Views that packed data can only copy, such as `x[:, 1:]`, and writes in place.

Such a copy keeps a link to its source. A write to the copy is made in the source too, and a write
to the source reaches the copy before that is next read. True views of the copy share its link.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor

from isonorm._core.values import known_true
from isonorm._internals.modes import is_watched, subclasses_ignored
from isonorm._internals.tensors import PLAIN, has_storage, is_alias, version

from .calls import Arguments, Function, Keywords, mapped, name_of, replaced, values_in, written_by
from .context import current
from .errors import refuse
from .tensor import PaddedTensor, data_of, for_caller, from_data

View = Callable[..., PaddedTensor]  # takes the view again, of a tensor like the source
_CLONE = "Write to a .clone() of it, or compute the result out of place."


def stored(x: Tensor) -> Tensor:
    """The plain tensor that holds the values."""
    return data_of(x) if type(x) is PaddedTensor else x


def version_of(data: Tensor) -> int:
    if data.is_inference():  # for which torch counts no writes
        return getattr(data.untyped_storage(), "isonorm_version", 0)
    return version(data)


def _cannot_be_read(x: Tensor) -> bool:
    """Whether reading a plain tensor would wait for a device, or for a graph to run."""
    if current.trace is not None:
        return type(x) in PLAIN
    return type(x) is Tensor and not x.is_cpu and has_storage(x)


def marked_as_arange(x: Tensor) -> Tensor:
    """For the result of `torch.arange(n)`, so that `is_arange` need not wait for its values."""
    if _cannot_be_read(x):
        x.untyped_storage().isonorm_arange = version_of(x), x.dtype  # type: ignore[attr-defined]
    return x


def is_arange(x: Tensor) -> bool:
    """Whether `x` is known to hold 0, 1, 2, and so on."""
    if not _cannot_be_read(x):
        return False
    mark = getattr(x.untyped_storage(), "isonorm_arange", None)
    return mark == (version_of(x), x.dtype) and x.is_contiguous() and not x.storage_offset()


class Link:
    """Keeps a copy and its source in step. Without a `view`, it refuses once either is written."""

    def __init__(
        self, source: Tensor, copy: Tensor, view: View | None, has_strides: bool, overlaps: bool
    ) -> None:
        self.source, self.has_strides, self.is_writable = source, has_strides, view is not None
        self._copy, self._view, self._overlaps = copy, view, overlaps
        self._version, self._has_grad = version_of(stored(source)), torch.is_grad_enabled()

    def refresh(self) -> None:
        """Take the view again, if the source has been written."""
        now = version_of(stored(self.source))
        if now != self._version:
            if self._view is None:
                refuse(
                    "a tensor is read that may or may not share memory with one that was written",
                    _CLONE,
                )
            with torch.set_grad_enabled(self._has_grad):
                self._copy.copy_(self._view(self.source)._data)
            self._version = now
            _count_write(self._copy)

    def accept(self, written: Tensor) -> None:
        """The copy already holds what has just been written to this tensor."""
        if written is self.source:
            self._version = version_of(stored(written))

    def write_back(self) -> None:
        """Write the copy's values to the source. A view of flat indices shows where they go."""
        assert self._view is not None
        indices = self._view(numbered_like(self.source))
        if indices._layout.batch_dim is None and type(self.source) is not PaddedTensor:
            refuse("each sample writes to its own part of a plain tensor that all share", _CLONE)
        put(self.source, indices._data, self._copy, refuses_repeats=self._overlaps)
        self._version = version_of(stored(self.source))

    def sample_view(self, sample: Tensor, owner: PaddedTensor) -> Tensor:
        if type(sample) is not Tensor or is_watched() or not is_alias(sample, self._copy):
            return sample
        result = sample.as_subclass(SampleView)
        result.owner = owner
        return result


class SampleView(Tensor):
    """A sample of a linked copy, or a view of one. Any other result is a plain tensor."""

    owner: PaddedTensor

    @classmethod
    def __torch_function__(
        cls,
        function: Function,
        types: Sequence[type],
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        owners = [x.owner for x in values_in(args, [*kwargs.values()]) if type(x) is cls]
        written = [x.owner for x in written_by(function, args, kwargs) if type(x) is cls]
        for owner in owners:
            data_of(owner)  # takes up any write to the source
        for owner in written:
            before_write(owner)
        with subclasses_ignored():
            if name_of(function).startswith("isonorm_"):  # the kernels take no subclass
                args, kwargs = replaced(_without_subclass, args, kwargs)
            result = function(*args, **kwargs)
        for owner in written:
            after_write(owner)
        for owner in owners:
            if isinstance(result, Tensor) or type(result) is tuple:
                result = mapped(functools.partial(for_caller, x=owner), result)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_without_subclass(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return _without_subclass(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return _without_subclass(self).__deepcopy__(memo)


def _without_subclass(x: Tensor) -> Tensor:
    if type(x) is not SampleView:
        return x
    data_of(x.owner)
    return x.as_subclass(Tensor)


def linked(
    result: PaddedTensor,
    source: Tensor,
    view: View,
    has_strides: bool = False,
    overlaps: bool = False,
) -> PaddedTensor:
    """Make `result` behave as a view of `source`.

    `has_strides` says that its data is contiguous just where each sample's own view would be.
    `overlaps` says that it may show one element several times. A write must then look for that,
    which waits for a GPU.
    """
    if is_alias(result._data, stored(source)):
        result._link = source._link if type(source) is PaddedTensor else None
    else:
        has_strides = has_strides and has_true_strides(source)
        result._link = Link(source, result._data, view, has_strides, overlaps)
    return result


def undecided(result: PaddedTensor, source: Tensor) -> PaddedTensor:
    """`result` may or may not be a view of `source`. It is right until either is written."""
    result = from_data(result._data, result._layout, result._batch)
    result._link = Link(source, result._data, None, False, False)
    return result


def has_true_strides(x: Tensor) -> bool:
    """Whether `contiguous` and `reshape` copy its data just if they would copy a sample alone."""
    return type(x) is not PaddedTensor or x._link is None or x._link.has_strides


def numbered_like(x: Tensor) -> Tensor:
    """A tensor like `x` that holds the flat index of each of its stored values."""
    data = stored(x)
    numbers = torch.arange(data.numel(), device=data.device).view(data.shape)
    return from_data(numbers, x._layout, x._batch) if type(x) is PaddedTensor else numbers


def put(x: Tensor, indices: Tensor, values: Tensor, refuses_repeats: bool) -> None:
    """Write `values` to these `indices` from `numbered_like(x)`."""
    data = stored(x)
    is_expanded = any(
        known_true(step == 0) and size > 1
        for size, step in zip(data.shape, data.stride(), strict=True)
    )
    is_checked = refuses_repeats and current.trace is None
    if is_expanded or (is_checked and len(indices.unique()) < indices.numel()):
        refuse("several positions or samples write to the same element of a tensor", _CLONE)
    before_write(x)
    # `torch.unravel_index` would wait for the device, and ONNX has no `%` by a dynamic size.
    outer = [indices // math.prod(data.shape[d:]) for d in range(data.dim() + 1)]
    index = [outer[d + 1] - outer[d] * size for d, size in enumerate(data.shape)]
    data.index_put_(tuple(index), values.to(data.dtype, copy=True))
    after_write(x)


def before_write(x: Tensor) -> None:
    """Refuse a write that cannot reach its source, and let `exact` save what it may undo."""
    link = x._link if type(x) is PaddedTensor else None
    while link is not None:
        if not link.is_writable:
            refuse("a tensor is written that may or may not share memory with another", _CLONE)
        link = getattr(link.source, "_link", None)
    if current.run is not None:
        for save in current.run.before_write:
            save(stored(x), type(x) is not PaddedTensor)


def after_write(x: Tensor) -> None:
    """Pass the write on to the source, if `x` stands for a view."""
    if type(x) is not PaddedTensor:
        _count_write(x)
        return
    _count_write(x._data)
    if x._link is not None:
        x._link.write_back()


def _count_write(data: Tensor) -> None:
    if data.is_inference() and data.layout is torch.strided and type(data) is Tensor:
        data.untyped_storage().isonorm_version = version_of(data) + 1  # type: ignore[attr-defined]
