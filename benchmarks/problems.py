"""The families, shapes and inputs that the suites draw on. Dimension 1 is always the channels."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import isonorm

from .harness import training_step

# From 1M to 30M elements.
SPEECH = [(17, 78, 801), (33, 250, 999), (6, 510, 9601)]
IMAGES = [(30, 200, 14, 15), (18, 72, 57, 75), (7, 60, 225, 301)]
ROWS = [(1401, 761), (40_001, 131), (2003, 4099), (32_768, 512), (7001, 4001)]
FEATURE_MAPS = [(6, 70, 57, 75), (9, 390, 57, 75)]  # normalized over their channels

CHANNEL_FAMILIES = ("batch", "instance", "group")

# name: (the number of parameters, the call over the last dimension or over `dim`)
_ROW_CALLS = {
    "layer": (2, lambda f, x, dim, w, b, **mask: f.layer_norm(x, w.shape, w, b, **mask)),
    "rms": (1, lambda f, x, dim, w, **mask: f.rms_norm(x, w.shape, w, **mask)),
    "l2": (0, lambda f, x, dim, **mask: f.normalize(x, dim=dim, **mask)),
    "softmax": (0, lambda f, x, dim, **mask: f.softmax(x, dim, **mask)),
    "log_softmax": (0, lambda f, x, dim, **mask: f.log_softmax(x, dim, **mask)),
}
ROW_FAMILIES = tuple(_ROW_CALLS)
FAMILIES = CHANNEL_FAMILIES + ROW_FAMILIES


class Norm(NamedTuple):
    call: Callable[..., Tensor]
    parameters: list[Tensor]

    def step(self, x: Tensor, grad: Tensor, **padding: Tensor) -> Callable[[], object]:
        return training_step(lambda: self.call(x, **padding), (x, *self.parameters), grad)


class Problem(NamedTuple):
    family: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str  # where the channels lie in memory: "first" or "last"

    @property
    def label(self) -> str:
        layout = f" {self.layout}" if len(self.shape) > 2 else ""
        return f"{'×'.join(map(str, self.shape))} {str(self.dtype).removeprefix('torch.')}{layout}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def groups(self) -> int:
        """For group norm: the usual 32, or else the most under 12 that divide the channels."""
        return next(n for n in (32, *range(11, 0, -1)) if self.shape[1] % n == 0)

    def noise(self) -> Tensor:
        x = torch.randn(self.shape).to(self.dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.layout == "last" else x

    def inputs(self) -> tuple[Tensor, Tensor]:
        """An input and an upstream gradient."""
        return self.noise().requires_grad_(), self.noise()

    def padding(self) -> dict[str, Tensor]:
        """Lengths from 50% to 100% of each padded dimension, as the family's keyword argument."""
        sizes = self.shape[2:] or self.shape[1:]
        lengths = torch.stack(
            [torch.randint((s + 1) // 2, s + 1, self.shape[:1]) for s in sizes], 1
        )
        lengths[0] = torch.tensor(sizes)
        if self.family in CHANNEL_FAMILIES:
            return {"lengths": lengths}
        mask = isonorm.lengths_to_mask(lengths, sizes)
        return {"mask": mask.unsqueeze(1) if len(self.shape) > 2 else mask}

    def ours(self) -> Norm:
        return self._norm(isonorm, isonorm.functional)

    def theirs(self) -> Norm:
        return self._norm(nn, F)

    def _norm(self, layers, functions) -> Norm:
        channels = self.shape[1]
        if self.family in ROW_FAMILIES:
            count, call = _ROW_CALLS[self.family]
            parameters = [
                torch.randn(channels).to(self.dtype).requires_grad_() for _ in range(count)
            ]

            def over_channels(x, **mask):
                if not count or x.dim() == 2:
                    return call(functions, x, 1, *parameters, **mask)
                mask = {name: flags.movedim(1, -1) for name, flags in mask.items()}
                return call(functions, x.movedim(1, -1), -1, *parameters, **mask).movedim(-1, 1)

            return Norm(over_channels, parameters)
        if self.family == "group":
            layer = layers.GroupNorm(self.groups, channels)
        else:
            name = f"{self.family.title()}Norm{max(len(self.shape) - 2, 1)}d"
            layer = getattr(layers, name)(channels, affine=True)
        return Norm(layer, list(layer.parameters()))


def crossed(
    families: Iterable[str],
    shapes: Iterable[tuple[int, ...]],
    dtypes: Iterable[torch.dtype] = (torch.float32, torch.bfloat16),
) -> Iterator[Problem]:
    """Every family on every shape and dtype, in both layouts where they differ."""
    for family, shape, dtype in itertools.product(families, shapes, dtypes):
        for layout in ("first", "last") if len(shape) > 2 else ("first",):
            yield Problem(family, shape, dtype, layout)


def usual(**options) -> Iterator[Problem]:
    yield from crossed(CHANNEL_FAMILIES, SPEECH + IMAGES, **options)
    yield from crossed(ROW_FAMILIES, ROWS + FEATURE_MAPS, **options)
