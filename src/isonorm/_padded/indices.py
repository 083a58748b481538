"""The caller's integer tensors, in a call whose padding is not on the right.

One may hold positions, such as the start of a span. The caller counts those in the padded row, and
the model from the sample's start. So such tensors get a subclass, which may not index a batch.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from isonorm._internals.modes import subclasses_ignored
from isonorm._internals.tensors import PLAIN

from .calls import Arguments, Function, Keywords, Values, name_of, replaced
from .errors import PaddingError
from .tensor import INTEGERS, PaddedTensor

_PICKING = {"__getitem__", "__setitem__", "gather", "index_select", "take_along_dim", "narrow"}


class MayBeIndex(Tensor):
    """Integer tensors that are computed from one keep the subclass."""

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
        with subclasses_ignored():
            result = function(*args, **kwargs or {})
        return tuple(map(followed, result)) if type(result) is tuple else followed(result)


def is_integer(x: Any) -> bool:
    return type(x) in PLAIN and x.dtype in INTEGERS


def followed(x: Any) -> Any:
    return x.as_subclass(MayBeIndex) if is_integer(x) else x


def unfollowed(x: Any) -> Any:
    return x.as_subclass(Tensor) if type(x) is MayBeIndex else x


def with_indices(function: Function, args: Arguments, kwargs: Keywords, values: Values) -> object:
    """The plan of a call that has both a batch and such a tensor."""
    for x in [x for x in values if type(x) is PaddedTensor]:
        is_moved = any(n.places is not None and not n.places.is_front for n in x._batch.sizes)
        if is_moved and (x.dtype in INTEGERS or name_of(function) in _PICKING):
            raise PaddingError(
                f"{name_of(function)} may use one of the model's integer arguments as positions, "
                "which differ between the padded row and the sample alone. Pad on the right."
            )
    args, kwargs = replaced(unfollowed, args, kwargs)
    return PaddedTensor.__torch_function__(function, (), args, kwargs)
