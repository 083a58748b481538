"""Whole float32 models, converted against stock: inference, and a training step with SGD."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator

import torch

import isonorm

from .harness import OURS, Case, Contestants
from .models import MobileNetV2, ResNet, Transformer, UNet

ROUNDS = 7
MODELS = [
    ("GroupNorm U-Net", UNet, (4, 3, 64, 64)),
    ("MobileNetV2", MobileNetV2, (1, 3, 224, 224)),
    ("MobileNetV2", MobileNetV2, (16, 3, 224, 224)),
    ("ResNet-50", ResNet, (8, 3, 224, 224)),
    ("RMSNorm transformer", Transformer, (8, 256, 512)),
]


def contestants(make, shape, channels_last, training) -> Contestants:
    stock, x = make().train(training), torch.randn(shape)
    if channels_last:
        stock, x = (t.to(memory_format=torch.channels_last) for t in (stock, x))

    def runner(model) -> Callable[[], object]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step if training else lambda: model(x)

    return {OURS: runner(isonorm.convert(copy.deepcopy(stock))), "stock": runner(stock)}


def cases(all_rivals: bool) -> Iterator[Case]:
    for (name, make, shape), training in itertools.product(MODELS, (True, False)):
        for channels_last in (False, True) if len(shape) == 4 else (False,):
            mode, layout = (
                "training" if training else "inference",
                ", channels last" * channels_last,
            )
            label = f"{name} {'×'.join(map(str, shape))}{layout}, {mode}"
            build = functools.partial(contestants, make, shape, channels_last, training)
            yield Case((mode,), label, build, training)
