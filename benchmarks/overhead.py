"""The cost of a call: layers on a (16, 768) input, against torch's layer norm."""

from collections.abc import Iterator

import torch
from torch import nn

import isonorm

from .harness import OURS, Case, training_step

CALLS_PER_TURN = 100  # so the table's milliseconds are tens of microseconds per call


def build(ours: nn.Module, training: bool) -> Case:
    x, grad = torch.randn(16, 768, requires_grad=training), torch.randn(16, 768)

    def repeated(layer):
        step = training_step(lambda: layer(x), (x, *layer.parameters()), grad)

        @torch.set_grad_enabled(training)
        def run():
            for _ in range(CALLS_PER_TURN):
                step() if training else layer(x)

        return run

    group = "forward + backward" if training else "no gradients"
    contestants = {OURS: repeated(ours), "nn.LayerNorm": repeated(nn.LayerNorm(768))}
    return Case(group, f"{type(ours).__name__}, {CALLS_PER_TURN} calls", contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    for training in True, False:
        for layer in (
            isonorm.LayerNorm(768),
            isonorm.RMSNorm(768),
            isonorm.L2Norm(),
            isonorm.Softmax(1),
        ):
            yield build(layer, training)
