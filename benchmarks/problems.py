"""The norms of real architectures, with the shapes that they have there."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import isonorm


class Problem(NamedTuple):
    model: str
    layer: str  # the class, which has this name in both libraries
    arguments: tuple[int, ...]
    shape: tuple[int, ...]
    layout: str = ""  # "channels last", or "transposed" for a view of (N, C, T) as (N, T, C)
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    @property
    def family(self) -> str:
        return self.layer.rstrip("123d")

    @property
    def label(self) -> str:
        return ", ".join(filter(None, ["×".join(map(str, self.shape)), self.layout, self.model]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def build(self, library: object = isonorm) -> nn.Module:
        """Batch norm stays in float32, as it does under autocast."""
        dtype = torch.float32 if self.family == "BatchNorm" else self.dtype
        return getattr(library, self.layer)(*self.arguments).to(self.device, dtype)

    def noise(self) -> Tensor:
        x = torch.randn(self.shape, device=self.device).to(self.dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.layout else x

    def padding(self) -> dict[str, Tensor]:
        """Lengths from 50% to 100% of each padded dimension, as the layer's keyword argument."""
        samples, is_channel = self.shape[0], self.family in ("BatchNorm", "GroupNorm")
        is_softmax = self.family.endswith("Softmax")
        sizes = self.shape[2:] if is_channel else self.shape[-1:] if is_softmax else self.shape[1:2]
        shares = torch.linspace(1, 0.5, samples) if samples > 1 else torch.tensor([0.75])
        columns = [(shares[torch.randperm(samples)] * size).ceil().long() for size in sizes]
        lengths = torch.stack(columns, 1).squeeze(1).to(self.device)
        if is_channel:
            return {"lengths": lengths}
        mask = isonorm.lengths_to_mask(lengths, sizes)
        return {"mask": mask[:, None, None] if is_softmax else mask}


def _batch_norm(channels: int, *sizes: int) -> tuple:
    return f"BatchNorm{len(sizes) or 1}d", (channels,), (channels, *sizes)


def _group_norm(groups: int, channels: int, *sizes: int) -> tuple:
    return "GroupNorm", (groups, channels), (channels, *sizes)


def _rows(layer: str, *sample: int) -> tuple:
    return layer, (-1 if layer.endswith("Softmax") else sample[-1],), sample


_LAST = "channels last"

# model: (its training batch, the layer, its arguments, a sample's shape and any layout)
MODELS = {
    "ResNet-50": (
        16,
        _batch_norm(64, 112, 112),
        _batch_norm(512, 28, 28),
        _batch_norm(512, 7, 7),
        (*_batch_norm(256, 56, 56), _LAST),
        (*_batch_norm(1024, 14, 14), _LAST),
    ),
    "MobileNetV2": (
        32,
        _batch_norm(144, 56, 56),
        _batch_norm(64, 14, 14),
        (*_batch_norm(24, 56, 56), _LAST),
        (*_batch_norm(960, 7, 7), _LAST),
    ),
    "BERT-base": (32, _rows("LayerNorm", 128, 768), _rows("Softmax", 12, 128, 128)),
    "Llama-7B prefill": (8, _rows("RMSNorm", 512, 4096), _rows("Softmax", 32, 256, 256)),
    "Llama-7B decode": (
        16,
        _rows("RMSNorm", 1, 4096),
        _rows("Softmax", 32, 1, 512),
        _rows("LogSoftmax", 32_000),
    ),
    "Stable Diffusion U-Net": (
        4,
        _group_norm(32, 320, 64, 64),
        _group_norm(32, 1280, 8, 8),
        (*_group_norm(32, 640, 32, 32), _LAST),
        _rows("LayerNorm", 1024, 640),
    ),
    "wav2vec2-base": (
        4,
        _group_norm(512, 512, 15_999),
        (*_rows("LayerNorm", 249, 512), "transposed"),
        _rows("Softmax", 12, 249, 249),
    ),
    "Conformer": (
        16,
        _rows("LayerNorm", 250, 256),
        _batch_norm(256, 250),
        _rows("Softmax", 4, 250, 250),
    ),
}


def of_models(keep: Callable[[Problem], bool] = lambda problem: True) -> Iterator[Problem]:
    """Each at batch 1 and at its training batch."""
    for model, (batch, *layers) in MODELS.items():
        for layer, arguments, sample, *layout in layers:
            problems = (Problem(model, layer, arguments, (n, *sample), *layout) for n in (1, batch))
            yield from filter(keep, problems)


def can_be_padded(problem: Problem) -> bool:
    """All but a single token, and the scores of a vocabulary."""
    return len(problem.shape) > 2 and (problem.family == "Softmax" or problem.shape[1] > 1)
