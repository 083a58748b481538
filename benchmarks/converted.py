"""Whole float32 training steps, with the optimizer's: a converted model against the stock one."""

import copy
from collections.abc import Iterator

import torch

import isonorm

from .harness import OURS, Case
from .models import ResNet, Transformer, UNet

MODELS = [
    ("GroupNorm U-Net", UNet, (4, 3, 64, 64)),
    ("ResNet-50", ResNet, (8, 3, 224, 224)),
    ("RMSNorm transformer", Transformer, (8, 256, 512)),
]


def build(name, make, shape, channels_last) -> Case:
    stock, x = make(), torch.randn(shape)
    if channels_last:
        stock, x = (t.to(memory_format=torch.channels_last) for t in (stock, x))

    def trainer(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step

    contestants = {OURS: trainer(isonorm.convert(copy.deepcopy(stock))), "stock": trainer(stock)}
    label = f"{'×'.join(map(str, shape))}{', channels last' * channels_last}"
    return Case((name,), f"{name} {label}", contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    for name, make, shape in MODELS:
        for channels_last in (False, True) if len(shape) == 4 else (False,):
            yield build(name, make, shape, channels_last)
