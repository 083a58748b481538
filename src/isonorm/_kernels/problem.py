"""What a backend is told when a call is prepared, and what it answers."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor

from isonorm._core.spec import Spec

from .geometry import Geometry, MaskLayout
from .memory import TensorMeta


class Problem(NamedTuple):
    spec: Spec
    geometry: Geometry
    mask: MaskLayout
    metas: dict[str, TensorMeta]  # of the operands that are present and then the results, by name

    @property
    def is_padded(self) -> bool:
        return bool(self.mask.shape)


# A backend's `prepare(problem)` returns this. It takes the tensors of `metas`, in their order.
Launch: TypeAlias = Callable[[tuple[Tensor, ...]], None]
