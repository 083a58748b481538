"""The host's share of a GPU step, against a stub driver. The rival is torch's CPU layer."""

import torch
from torch import nn

import isonorm

from .harness import OURS, header, medians, row, training_step
from .stub_driver import stub_gpu

# Inputs so small that torch's time, like ours, is nearly all spent on the way to a kernel.
LAYERS = [
    ("LayerNorm", (64,), (2, 64)),
    ("RMSNorm", (64,), (2, 64)),
    ("BatchNorm1d", (8,), (2, 8, 16)),
    ("GroupNorm", (2, 8), (2, 8, 16)),
    ("Softmax", (-1,), (2, 64)),
]


def run() -> None:
    titles = "Forward + backward", "Launches", f"{OURS}, µs", "torch, µs", f"{OURS} over torch"
    print(*header(*titles), sep="\n")
    with stub_gpu() as launches:
        for name, arguments, shape in LAYERS:
            x, grad, steps = torch.randn(shape, requires_grad=True), torch.randn(shape), {}
            for library in isonorm, nn:
                layer = getattr(library, name)(*arguments)
                leaves = [x, *layer.parameters()]
                steps[library.__name__] = training_step(lambda f=layer, x=x: f(x), leaves, grad)
            ours, theirs = medians(steps, seconds=2.0).values()
            launches.value = 0
            steps[OURS]()
            cells = f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{ours / theirs:.2f}×"
            print(row(name, str(launches.value), *cells), flush=True)
