"""Heads with 128 features at batch 256, in one process, forward + backward from `.grad` None."""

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

CLASSES, FEATURES, BATCH = 1_000_000, 128, 256
HEADS = {
    "linear": lambda classes: ShardedLinearHead(FEATURES, classes, bias=False),
    "margin": lambda classes: ShardedMarginHead(FEATURES, classes),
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
    logits, dx, dw = torch.zeros(BATCH, 2000), torch.zeros_like(x), torch.zeros(2000, FEATURES)
    for tile in weight.split(2000):
        torch.mm(x, tile.T, out=logits)
        dx.addmm_(logits, tile)
        torch.mm(logits.T, x, out=dw)


def contestants(kind, classes):
    head, x, target = (
        HEADS[kind](classes),
        torch.randn(BATCH, FEATURES, requires_grad=True),
        torch.randint(classes, (BATCH,)),
    )

    def step(loss):
        def run():
            head.weight.grad = x.grad = None
            loss(x, head.weight, target).backward()

        return run

    plain = {"margin": plain_arcface, "linear": lambda x, w, t: F.cross_entropy(F.linear(x, w), t)}
    found = {
        OURS: step(lambda x, _, target: head(x, target)),
        "plain formula": step(plain[kind]),
        "three bare matmuls": lambda: bare_matmuls(x.detach(), head.weight.detach()),
    }
    if kind == "linear" and hasattr(F, "linear_cross_entropy"):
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
    contestants(kind, 4000)[name]()  # loads the kernels
    before, run = peak_megabytes(), contestants(kind, classes)[name]
    start = time.perf_counter()
    run()
    return (
        time.perf_counter() - start,
        peak_megabytes() - before - 2 * classes * FEATURES * 4 / 1.024e6,
    )


def scaling() -> Iterator[str]:
    yield "| Head | Classes | Seconds | Extra memory, MB |\n| --- | ---: | ---: | ---: |"
    sizes = [(OURS, CLASSES), (OURS, 3 * CLASSES), (OURS, 10 * CLASSES), ("plain formula", CLASSES)]
    for kind in HEADS:
        for name, classes in sizes:
            # A process each, because the peak of a process never falls.
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                seconds, extra = pool.apply(measure, (kind, classes, name, torch.get_num_threads()))
            yield f"| {kind}, {name} | {classes:,} | {seconds:.1f} | {extra:.0f} |"


def run() -> None:
    for line in scaling():
        print(line, flush=True)
    print()
    for kind in HEADS:
        case = Case((kind,), f"{kind} {CLASSES:,} classes", contestants(kind, CLASSES))
        print(*report([case], seconds=1.0, rounds=3), sep="\n", flush=True)
