"""Packed graphs against PyTorch Geometric, forward + backward in float32."""

import importlib.util
from collections.abc import Iterator

import torch

import isonorm

from .harness import OURS, Case, training_step

_FEATURES, _HEADS = 128, 8


def _batches() -> dict[str, torch.Tensor]:
    return {
        "256 graphs of 10 to 2,000 nodes": torch.randint(10, 2001, (256,)),
        "20,000 graphs of about 25 nodes": torch.randint(15, 36, (20_000,)),
        "one graph of 200,000 nodes among 2,000 of 5": torch.tensor(
            [5] * 1000 + [200_000] + [5] * 1000
        ),
    }


def _cases_for(label: str, sizes: torch.Tensor) -> Iterator[Case]:
    from torch_geometric.nn import InstanceNorm
    from torch_geometric.utils import softmax

    ptr = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    batch = torch.arange(len(sizes)).repeat_interleave(sizes)
    x, grad = (
        torch.randn(len(batch), _FEATURES, requires_grad=True),
        torch.randn(len(batch), _FEATURES),
    )
    ours, theirs = (
        isonorm.InstanceNorm1d(_FEATURES, affine=True),
        InstanceNorm(_FEATURES, affine=True),
    )
    rival = training_step(lambda: theirs(x, batch, len(sizes)), [x, *theirs.parameters()], grad)
    own = training_step(lambda: ours(x, offsets=ptr), [x, *ours.parameters()], grad)
    yield Case(("instance norm",), f"instance norm, {label}", {OURS: own, "PyG": rival})

    scores, grad = (
        torch.randn(len(batch), _HEADS, requires_grad=True),
        torch.randn(len(batch), _HEADS),
    )
    calls = {
        "ptr": lambda: softmax(scores, ptr=ptr),
        "index": lambda: softmax(scores, batch, num_nodes=len(sizes)),
    }
    own = training_step(lambda: isonorm.functional.softmax(scores, 0, offsets=ptr), [scores], grad)
    for way, call in calls.items():
        contestants = {OURS: own, "PyG": training_step(call, [scores], grad)}
        yield Case((f"softmax by {way}",), f"softmax by {way}, {label}", contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    if importlib.util.find_spec("torch_geometric") is None:
        print("This suite needs its rival: pip install torch_geometric")
        return
    for label, sizes in _batches().items():
        yield from _cases_for(label, sizes)
