"""Shapes that suit vectors or threads badly, without a mask, forward + backward."""

from collections.abc import Iterator

from .harness import Case
from .problems import CHANNEL_FAMILIES, FAMILIES, ROW_FAMILIES, crossed
from .unmasked import build

KINDS = [
    ("C = 3", FAMILIES, [(16, 3, 224, 224)]),
    ("batch 1", CHANNEL_FAMILIES, [(1, 64, 160, 161), (1, 512, 3001)]),
    ("(N, C)", ("batch", "group"), [(65_536, 64), (1024, 2048), (400_000, 3)]),
    ("7×7 maps", FAMILIES, [(64, 512, 7, 7)]),
    ("very short rows", ROW_FAMILIES, [(500_000, 4), (100_000, 17), (50_000, 64)]),
    ("very long rows", ROW_FAMILIES, [(1, 4_000_000), (3, 1_000_003), (32, 131_072)]),
]


def cases(all_rivals: bool) -> Iterator[Case]:
    for kind, families, shapes in KINDS:
        for problem in crossed(families, shapes):
            yield Case(kind, f"{problem.family} {problem.label}", build(problem).contestants)
