"""Whole models under exact, against the stock padded batch, a loop and batches sorted by length."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import transformers

import isonorm

from .harness import OURS, Case, peak_bytes
from .models import Conformer, ResNet

ROUNDS = 3  # a step of the larger models takes seconds
SORTED_BATCHES = 4


def bert():
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return transformers.BertModel(transformers.BertConfig(**sizes))


def llama():
    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "intermediate_size": 1376}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8000, **sizes, **heads))


def wav2vec2():
    config = transformers.Wav2Vec2Config(layerdrop=0.0)  # or each call would run other layers
    return transformers.Wav2Vec2ForCTC(config)


class Workload(NamedTuple):
    name: str
    make: Callable[[], torch.nn.Module]
    shape: tuple[int, ...]  # of the padded batch
    dims: tuple[int, ...]  # those of a sample that vary
    valid: float
    takes_tokens: bool = False


WORKLOADS = [
    Workload("BERT, MiniLM's size", bert, (32, 64), (0,), 0.35, takes_tokens=True),
    Workload("Llama, 4 layers", llama, (16, 128), (0,), 0.45, takes_tokens=True),
    Workload("wav2vec2-base", wav2vec2, (8, 48000), (0,), 0.55),
    Workload("Conformer, 4 layers", lambda: Conformer(256, 4, 4), (16, 200, 256), (0,), 0.55),
    Workload("ResNet-50", ResNet, (8, 3, 256, 256), (1, 2), 0.55),
]


def lengths_of(count: int, size: int, valid: float) -> list[int]:
    """From `size` down to a third of their mean or more, bent so that the mean is as wanted."""
    shortest = max(valid / 3, 2 * valid - 1)
    powers = torch.logspace(-1, 1, 400).unsqueeze(1)
    shares = shortest + (1 - shortest) * torch.linspace(0, 1, count) ** powers
    best = shares[(shares.mean(1) - valid).abs().argmin()]
    return (best[torch.randperm(count)] * size).round().long().tolist()


def samples_of(workload: Workload, valid: float) -> list[torch.Tensor]:
    count, *shape = workload.shape
    share = valid ** (1 / len(workload.dims))
    columns = [
        lengths_of(count, size, share) if d in workload.dims else [size] * count
        for d, size in enumerate(shape)
    ]
    draw = functools.partial(torch.randint, 1, 8000) if workload.takes_tokens else torch.randn
    return [draw(sizes) for sizes in zip(*columns, strict=True)]


def contestants(workload: Workload, samples: list[torch.Tensor], training: bool) -> dict:
    stock = workload.make().train(training)
    ours = isonorm.exact(copy.deepcopy(stock))

    def step(model, batches):
        model.zero_grad()
        for batch in batches:
            options = {"attention_mask": batch != 0} if workload.takes_tokens else {}
            output = model(batch, **options)
            if training:
                (output if torch.is_tensor(output) else output[0]).square().mean().backward()

    def padded(samples):
        return isonorm.pad(samples, workload.dims)

    ordered, size = sorted(samples, key=torch.numel), len(samples) // SORTED_BATCHES
    groups = [ordered[start : start + size] for start in range(0, len(samples), size)]
    return {
        OURS: functools.partial(step, ours, [padded(samples)]),
        "stock": functools.partial(step, stock, [padded(samples).filled()]),
        "loop": functools.partial(step, stock, [sample[None] for sample in samples]),
        "sorted": functools.partial(step, stock, [padded(group).filled() for group in groups]),
    }


def memory() -> Iterator[str]:
    """Lines of the peak memory of a training step at 35% valid, as a share of stock's."""
    for workload in WORKLOADS:
        steps = contestants(workload, samples_of(workload, 0.35), training=True)
        yield f"{workload.name}: {peak_bytes(steps[OURS]) / peak_bytes(steps['stock']):.0%}"


def cases(all_rivals: bool) -> Iterator[Case]:
    for is_full, workload, training in itertools.product((False, True), WORKLOADS, (False, True)):
        torch.manual_seed(0)
        samples = samples_of(workload, 0.95 if is_full else workload.valid)
        valid = sum(map(torch.numel, samples)) / torch.Size(workload.shape).numel()
        mode = "training" if training else "inference"
        label = f"{workload.name}, {'×'.join(map(str, workload.shape))}, {valid:.0%} valid, {mode}"
        group = "nearly full" if is_full else "ragged"
        yield Case((group,), label, contestants(workload, samples, training), training)


if __name__ == "__main__":
    print(*memory(), sep="\n")
