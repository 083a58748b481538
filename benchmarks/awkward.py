"""The least favourable shapes: tiny inputs, few channels, and very short or long rows."""

from collections.abc import Iterator

from .harness import Case
from .layers import cases_of
from .problems import Problem

PROBLEMS = [
    Problem("", "LayerNorm", (768,), (1, 768)),
    Problem("", "LayerNorm", (64,), (8192, 64)),
    Problem("", "LayerNorm", (4,), (100_000, 4)),
    Problem("", "LayerNorm", (1_000_000,), (3, 1_000_000)),
    Problem("", "LayerNorm", (96,), (8, 3136, 96), "transposed"),
    Problem("", "BatchNorm1d", (256,), (32, 256)),
    Problem("", "BatchNorm2d", (3,), (8, 3, 224, 224)),
    Problem("", "BatchNorm2d", (3,), (8, 3, 224, 224), "channels last"),
    Problem("", "BatchNorm2d", (512,), (128, 512, 2, 2)),
    Problem("", "InstanceNorm2d", (3,), (1, 3, 256, 256), "channels last"),
    Problem("", "InstanceNorm2d", (256,), (1, 256, 64, 64)),
    Problem("", "GroupNorm", (32, 320), (1, 320, 8, 8)),
    Problem("", "GroupNorm", (32, 320), (1, 320, 8, 8), "channels last"),
    Problem("", "GroupNorm", (1, 128), (1, 128, 4000)),
    Problem("", "GroupNorm", (8, 256), (256, 256)),
    Problem("", "Softmax", (-1,), (1, 1000)),
    Problem("", "Softmax", (-1,), (12, 64, 64)),
    Problem("", "Softmax", (-1,), (16_384, 8)),
    Problem("", "Softmax", (1,), (2, 21, 256, 256)),
]


def cases(all_rivals: bool) -> Iterator[Case]:
    return cases_of(PROBLEMS, False)
