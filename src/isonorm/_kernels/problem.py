"""What a backend is told when a call is prepared, and what it answers."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor

from isonorm._core.spec import Spec

from .geometry import Geometry, MaskLayout
from .memory import Form


class Problem(NamedTuple):
    spec: Spec
    geometry: Geometry
    mask: MaskLayout
    forms: dict[str, Form]  # of the operands and results that are present, by name

    @property
    def is_padded(self) -> bool:
        return bool(self.mask.shape)


# A backend's `prepare(problem)` returns this. It takes a tensor for each of the forms, in order.
Launch: TypeAlias = Callable[[tuple[Tensor, ...]], None]
