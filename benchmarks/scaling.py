"""Ten times the size, from beyond the cache: time and scratch memory, forward + backward."""

import tracemalloc
from collections.abc import Callable

import torch
from torch.profiler import profile

from .harness import OURS, header, medians, row
from .problems import CHANNEL_FAMILIES, ROW_FAMILIES, Problem, crossed

# (families, a shape of 10M elements or more, the dimension that grows)
GROWTH = [
    (CHANNEL_FAMILIES, (10, 64, 128, 130), 0),
    (CHANNEL_FAMILIES, (10, 64, 128, 130), 2),
    (ROW_FAMILIES, (10_000, 1030), 0),
    (("layer", "softmax"), (100, 103_000), 1),
]


def scratch_bytes(step: Callable[[], object], output_bytes: int) -> int:
    """All that torch allocates beyond the results, and the peak of what Python does."""
    with profile(profile_memory=True) as profiler:
        results = step()
    tensors = sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())
    tracemalloc.start()
    step()
    arrays = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return tensors - output_bytes - sum(result.nbytes for result in results) + arrays


def measure(problem: Problem, dim: int) -> str:
    shape = [size * 10 if d == dim else size for d, size in enumerate(problem.shape)]
    problems = problem, problem._replace(shape=tuple(shape))
    small, large = (p.ours().step(*p.inputs()) for p in problems)
    times = medians({OURS: small, "large": large}, seconds=0.1)
    sizes = (
        scratch_bytes(step, p.size * p.dtype.itemsize)
        for step, p in zip((small, large), problems, strict=True)
    )
    label, ratio = f"{problem.family} {problem.label}", times["large"] / times[OURS]
    return row(label, str(dim), f"{ratio:.1f}×", *(f"{size / 1000:.0f}" for size in sizes))


def run() -> None:
    print(*header("Case", "Dimension", "Time", "Scratch, kB", "At ten times, kB"), sep="\n")
    for families, shape, dim in GROWTH:
        for problem in crossed(families, [shape], [torch.float32]):
            print(measure(problem, dim), flush=True)
