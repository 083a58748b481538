"""Whole float32 models, unmodified: `backend="isonorm"` against eager torch."""

import copy
import sys
from collections.abc import Callable

import torch
import transformers
from torch import nn

from .harness import OURS, header, medians, peak_bytes, row
from .models import DiffusionUNet, MobileNetV2, ResNet

LAYOUTS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}
ROUNDS = 7


def bert():
    config = transformers.BertConfig(num_hidden_layers=4)
    return transformers.BertModel(config, add_pooling_layer=False)


def llama():
    sizes = dict(hidden_size=512, intermediate_size=1376, num_attention_heads=8, vocab_size=8000)
    config = transformers.LlamaConfig(num_hidden_layers=4, use_cache=False, **sizes)
    return transformers.LlamaModel(config)


MODELS = {
    "MobileNetV2": (MobileNetV2, lambda: [torch.randn(16, 3, 224, 224)]),
    "ResNet-50": (ResNet, lambda: [torch.randn(8, 3, 224, 224)]),
    "Diffusion U-Net": (DiffusionUNet, lambda: [torch.randn(4, 3, 64, 64), torch.randn(4, 128)]),
    "BERT": (bert, lambda: [torch.randint(8000, (8, 256))]),
    "Llama": (llama, lambda: [torch.randint(8000, (8, 256))]),
}


def runner(model: nn.Module, inputs: list[torch.Tensor]) -> Callable[[], object]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step():
        output = model(*inputs)
        (output if torch.is_tensor(output) else output[0]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step if model.training else torch.no_grad()(lambda: model(*inputs))


def measure(name: str, training: bool) -> str:
    """All contestants take turns, and each side counts in its better layout."""
    make, draw = MODELS[name]
    stock, inputs, steps = make().train(training), draw(), {}
    torch.compiler.reset()
    for layout in LAYOUTS if inputs[0].dim() == 4 else ["contiguous"]:
        given = [x.contiguous(memory_format=LAYOUTS[layout]) if x.dim() == 4 else x for x in inputs]
        theirs = copy.deepcopy(stock).to(memory_format=LAYOUTS[layout])
        ours = torch.compile(copy.deepcopy(theirs), backend=OURS, dynamic=False)
        steps |= {(OURS, layout): runner(ours, given), ("torch", layout): runner(theirs, given)}
    times = medians(steps, seconds=1.0, rounds=ROUNDS)
    mode = "training" if training else "inference"
    best = [
        min((key for key in times if key[0] == side), key=times.get) for side in (OURS, "torch")
    ]
    return row(
        f"{name} {'×'.join(map(str, inputs[0].shape))}, {mode}",
        *(f"{times[key] * 1e3:.0f} ({key[1]})" for key in best),
        f"{times[best[1]] / times[best[0]]:.2f}×",
        *(f"{peak_bytes(steps[key]) / 1e6:.0f}" for key in best),
    )


def run(names=MODELS) -> None:
    titles = f"{OURS}, ms", "torch, ms", "Speed", f"{OURS}, peak MB", "torch, peak MB"
    print(*header("Model", *titles), sep="\n")
    for name in names:
        for training in True, False:
            print(measure(name, training), flush=True)


if __name__ == "__main__":
    run(sys.argv[1:] or MODELS)
