"""Heads in one process, forward + backward from `.grad` None.

A face recognizer's has 128 features at batch 256, and a language model's 512 at 2,048 tokens.
"""

import functools
import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from isonorm.distributed import ShardedLinearHead, ShardedMarginHead

from .harness import OURS, Case, report

LINEAR = functools.partial(ShardedLinearHead, bias=False)
# Each one's class, rows, features and numbers of classes.
HEADS = {
    "linear": (LINEAR, 256, 128, [1_000_000, 3_000_000, 10_000_000]),
    "margin": (ShardedMarginHead, 256, 128, [1_000_000, 3_000_000, 10_000_000]),
    "language model": (LINEAR, 2048, 512, [128_000]),
}


def plain_arcface(x, weight, target, scale=64.0, margin=0.5):
    """As lean as plain torch allows: the margin touches only the targets' entries."""
    cosines = F.linear(F.normalize(x), F.normalize(weight))
    rows = torch.arange(len(x))
    own = cosines[rows, target]
    turned = (own.clamp(-1, 1).acos() + margin).cos()
    cosines[rows, target] = torch.where(
        own > -math.cos(margin), turned, own - margin * math.sin(margin)
    )
    return F.cross_entropy(cosines * scale, target)


def bare_matmuls(x, weight):
    """The three products of the plain formula, in tiles and into memory that is already there."""
    logits, dx, dw = torch.zeros(len(x), 2000), torch.zeros_like(x), torch.zeros(2000, x.shape[1])
    for tile in weight.split(2000):
        torch.mm(x, tile.T, out=logits)
        dx.addmm_(logits, tile)
        torch.mm(logits.T, x, out=dw)


def contestants(kind, classes, rows):
    make, _, features, _ = HEADS[kind]
    head, x = make(features, classes), torch.randn(rows, features, requires_grad=True)
    target = torch.randint(classes, (rows,))

    def step(loss):
        def run():
            head.weight.grad = x.grad = None
            loss(x, head.weight, target).backward()

        return run

    plain = (
        (lambda x, w, t: F.cross_entropy(F.linear(x, w), t)) if make is LINEAR else plain_arcface
    )
    found = {
        OURS: step(lambda x, _, target: head(x, target)),
        "plain formula": step(plain),
        "three bare matmuls": lambda: bare_matmuls(x.detach(), head.weight.detach()),
    }
    if make is LINEAR and hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        found["linear_cross_entropy"] = step(
            lambda *inputs: F.linear_cross_entropy(*inputs, options=options)
        )
    return found


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def measure(kind, classes, name, threads):
    """A step's seconds, and its peak memory beyond the weight and its gradient."""
    torch.set_num_threads(threads)
    _, rows, features, _ = HEADS[kind]
    contestants(kind, 4000, 8)[name]()  # loads the kernels, and is too small to raise the peak
    before, run = peak_megabytes(), contestants(kind, classes, rows)[name]
    start = time.perf_counter()
    run()
    return (
        time.perf_counter() - start,
        peak_megabytes() - before - 2 * classes * features * 4 / 1.024e6,
    )


def scaling() -> Iterator[str]:
    yield "| Head | Classes | Seconds | Extra memory, MB |\n| --- | ---: | ---: | ---: |"
    for kind, (*_, sizes) in HEADS.items():
        for name, classes in *((OURS, size) for size in sizes), ("plain formula", sizes[0]):
            # A process each, because the peak of a process never falls.
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                seconds, extra = pool.apply(measure, (kind, classes, name, torch.get_num_threads()))
            yield f"| {kind}, {name} | {classes:,} | {seconds:.1f} | {extra:.0f} |"


def run() -> None:
    for line in scaling():
        print(line, flush=True)
    print()
    for kind, (_, rows, _, (classes, *_)) in HEADS.items():
        case = Case((kind,), f"{kind} {classes:,} classes", contestants(kind, classes, rows))
        print(*report([case], seconds=1.0, rounds=3), sep="\n", flush=True)
