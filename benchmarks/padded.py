"""Whole models in training, forward + backward: a PaddedTensor against the plain padded batch."""

from collections.abc import Iterator

import torch
import transformers

import isonorm

from .harness import OURS, Case
from .models import Conformer, ResNet


def wav2vec2():
    config = transformers.Wav2Vec2Config(layerdrop=0.0)  # or the two would run different layers
    return transformers.Wav2Vec2ForCTC(config)


# (name, model, samples, the largest sample, its variable dimensions)
MODELS = [
    ("wav2vec2-base", wav2vec2, 4, (32000,), (0,)),
    ("Conformer, 4 layers", lambda: Conformer(256, heads=4, layers=4), 8, (400, 256), (0,)),
    ("ResNet-50", ResNet, 8, (3, 224, 224), (1, 2)),
]


def build(name, make, count, shape, dims) -> Case:
    model = make()
    tensor = torch.randn(count, *shape)
    # Every padded dimension has lengths from 50% to 100% of its size.
    lengths = torch.stack([torch.randint(shape[d] // 2, shape[d] + 1, (count,)) for d in dims], 1)
    lengths[0] = torch.tensor([shape[d] for d in dims])

    def step(batch):
        model.zero_grad()
        output = model(batch)
        getattr(output, "logits", output).square().mean().backward()

    contestants = {
        OURS: lambda: step(isonorm.as_padded(tensor, lengths, dim=[d + 1 for d in dims])),
        "stock, padding unmasked": lambda: step(tensor),
    }
    return Case((), f"{name}, {'×'.join(map(str, tensor.shape))}", contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    for model in MODELS:
        yield build(*model)
