"""Exact models under torch.compile with Inductor: narrow ones with new lengths, and whole ones."""

import copy
import functools
import itertools
import random
from collections.abc import Iterator

import torch

import isonorm

from . import host, padded
from .harness import OURS, Case

ROUNDS = 5
_WARM = 24  # batches, so that no compilation is timed


def narrow(name: str, training: bool) -> dict:
    """The rival is the stock batch in eager mode."""
    torch.compiler.reset()
    steps = host.contestants(name, training, torch.compile)
    for _ in range(_WARM):
        steps[OURS]()
    eager = host.contestants(name, training)[OURS]
    return {OURS: steps[OURS], "stock": steps["stock"], "exact, eager": eager}


def whole(workload: padded.Workload, training: bool) -> dict:
    """The rival is the stock batch, compiled for its shape."""
    torch.compiler.reset()
    torch.manual_seed(0)
    batch = isonorm.pad(padded.samples_of(workload, workload.valid), workload.dims)
    stock = workload.make().train(training)
    ours = isonorm.exact(copy.deepcopy(stock))

    def step(model, x):
        model.zero_grad()
        options = {"attention_mask": batch.mask} if workload.takes_tokens else {}
        output = model(x, **options)
        if training:
            (output if torch.is_tensor(output) else output[0]).square().mean().backward()

    x = batch.filled() if workload.takes_tokens else batch
    return {
        OURS: functools.partial(step, torch.compile(ours), x),
        "stock": functools.partial(step, torch.compile(stock), batch.filled()),
        "exact, eager": functools.partial(step, ours, x),
    }


def cases(all_rivals: bool) -> Iterator[Case]:
    random.seed(0)
    modes = {"inference": False, "training": True} if all_rivals else {}
    for name, (mode, training) in itertools.product(host.MODELS, modes.items()):
        label = f"narrow {name}, {mode}"
        yield Case(("narrow",), label, functools.partial(narrow, name, training), training)
    for workload, (mode, training) in itertools.product(padded.WORKLOADS, modes.items()):
        label = f"{workload.name}, {workload.valid:.0%} valid, {mode}"
        yield Case(("whole",), label, functools.partial(whole, workload, training), training)
