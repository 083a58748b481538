"""Layers and exact models on a GPU. Prints each rival's time over isonorm's, for a bug report."""

import argparse
import contextlib
import copy
import importlib.metadata
import itertools
import math
import re
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import transformers

import isonorm
from isonorm._padded.executors import costs

from . import padded
from .harness import OURS, Case, medians, report
from .layers import build
from .models import ResNet
from .problems import Problem, can_be_padded, of_models

# What `make gpu-smoke` times: the largest and a small input of each family, and some with lengths.
FEW = {
    ("BatchNorm 16×64×112×112, ResNet-50", "float32", False),
    ("BatchNorm 16×256×56×56, channels last, ResNet-50", "bfloat16", False),
    ("GroupNorm 4×320×64×64, Stable Diffusion U-Net", "bfloat16", False),
    ("GroupNorm 4×512×15999, wav2vec2-base", "float32", True),
    ("LayerNorm 32×128×768, BERT-base", "bfloat16", False),
    ("RMSNorm 8×512×4096, Llama-7B prefill", "bfloat16", False),
    ("RMSNorm 16×1×4096, Llama-7B decode", "bfloat16", False),
    ("Softmax 8×32×256×256, Llama-7B prefill", "bfloat16", True),
}


def bert_base(**sizes: int) -> torch.nn.Module:
    return transformers.BertModel(transformers.BertConfig(**sizes))


WORKLOADS = [
    padded.Workload("BERT-base", bert_base, (64, 512), (0,), 0.35, takes_tokens=True),
    padded.Workload("BERT-base", bert_base, (64, 512), (0,), 0.95, takes_tokens=True),
    padded.Workload("BERT-base", bert_base, (32, 128), (0,), 0.35, takes_tokens=True),
    padded.Workload("ResNet-50", ResNet, (16, 3, 512, 512), (1, 2), 0.35),
    padded.Workload("ResNet-50", ResNet, (16, 3, 512, 512), (1, 2), 0.95),
]
# Under these, convolutions and attention with dropout pad the whole batch, or nothing.
EXTREMES = {"one block": costs.Costs(math.inf, 0), "no padding": costs.Costs(-math.inf, 0)}


def turn(run: Callable[[], object], options: argparse.Namespace, steps: int) -> Callable[[], None]:
    """Several steps, queued as training queues them, and one wait for the GPU."""

    def queued() -> None:
        for _ in range(steps):
            run()
        if options.device != "cpu":
            torch.accelerator.synchronize()

    return queued


def replaying(run: Callable[[], object]) -> Callable[[], None]:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run()
    with torch.cuda.graph(graph, stream=side):
        run()
    return graph.replay


def chosen_layers(options: argparse.Namespace) -> Iterator[tuple[Problem, bool]]:
    """Each problem, and whether it gets lengths."""
    for dtype, masked, problem in itertools.product(options.dtypes, (False, True), of_models()):
        name = f"{problem.family} {problem.label}"
        if options.few and (name, dtype, masked) not in FEW:
            continue
        if re.search(options.match, name) and (can_be_padded(problem) or not masked):
            problem = problem._replace(dtype=getattr(torch, dtype), device=options.device)
            yield shrunk(problem) if options.tiny else problem, masked


def shrunk(problem: Problem) -> Problem:
    kept = 1 if problem.family in ("BatchNorm", "GroupNorm") else len(problem.shape) - 1
    return problem._replace(
        shape=tuple(n if d == kept else min(n, 3) for d, n in enumerate(problem.shape))
    )


def layer_cases(problem: Problem, masked: bool, options: argparse.Namespace) -> Iterator[Case]:
    for training in True, False:
        case = build(problem, training, not options.quick, masked)
        with torch.set_grad_enabled(training):
            turns = {
                name: turn(replaying(run) if options.graphs else run, options, options.steps)
                for name, run in case.contestants.items()
            }
        label = f"{case.label}, {str(problem.dtype).removeprefix('torch.')}{', lengths' * masked}"
        yield Case(case.groups[-1:], label, turns, training)


def model_cases(workload: padded.Workload, options: argparse.Namespace) -> Iterator[Case]:
    """Float32 weights, under autocast. Three batches take turns, so cuDNN knows their shapes."""
    sizes = {}
    if options.tiny:
        sizes = dict(num_hidden_layers=1, hidden_size=96, intermediate_size=8, vocab_size=8000)
        sizes = sizes if workload.takes_tokens else {"depths": (1,), "width": 2}
        workload = workload._replace(shape=tuple(min(n, 6) for n in workload.shape))
    # A batch that stayed alive would keep its tables of indices from one step to the next.
    draws = (padded.samples_of(workload, workload.valid) for _ in range(3))
    batches = (isonorm.pad(samples, workload.dims) for samples in draws)
    inputs = [(batch.filled().to(options.device), batch.lengths) for batch in batches]
    stock = workload.make(**sizes).to(options.device)
    ours = isonorm.exact(copy.deepcopy(stock))

    def contestant(model: torch.nn.Module, prices: costs.Costs) -> Callable[[], None]:
        turns = itertools.cycle(inputs)

        def step() -> None:
            x, lengths = next(turns)
            model.zero_grad()
            with (
                mock.patch.object(costs, "ACCELERATOR", prices),
                torch.autocast(x.device.type, torch.bfloat16),
            ):
                if workload.takes_tokens:
                    y = model(x, attention_mask=x != 0).pooler_output
                else:
                    y = model(x if model is stock else isonorm.as_padded(x, lengths, dim=(2, 3)))
            if model.training:
                y.float().square().mean().backward()

        return turn(step, options, 1 if options.tiny else len(inputs))

    usual = costs.ACCELERATOR
    contestants = {OURS: contestant(ours, usual), "stock": contestant(stock, usual)}
    contestants |= {name: contestant(ours, prices) for name, prices in EXTREMES.items()}
    for training in True, False:
        stock.train(training), ours.train(training)
        mode, shape = "training" if training else "inference", "×".join(map(str, workload.shape))
        label = f"{workload.name}, {shape}, {workload.valid:.0%} valid, {mode}"
        yield Case((mode,), label, contestants, training)


def measured_costs(options: argparse.Namespace) -> costs.Costs:
    """What `costs.ACCELERATOR` should be on this device, in multiply-adds of bfloat16.

    One more block takes about five launches: to cut it out, to run it, and to put it back.
    """
    size = 64 if options.tiny else 8192
    x = torch.randn(size, size, device=options.device).bfloat16()
    rows, few = torch.randperm(size).to(options.device), x[:8, :8].contiguous()
    runs = {
        "product": lambda: x @ x,
        "call": lambda: few @ few,
        "move": lambda: x.index_select(0, rows).index_select(0, rows),
    }
    times = medians(
        {k: turn(run, options, options.steps) for k, run in runs.items()}, options.seconds
    )
    unit = times["product"] / size**3
    return costs.Costs(call=5 * times["call"] / unit, move=times["move"] / size**2 / unit)


def versions(device: str) -> str:
    found = [
        torch.cuda.get_device_name() if device == "cuda" else device,
        f"torch {torch.__version__}",
    ]
    for package in "triton", "transformers":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join([*found, f"isonorm {isonorm.__version__}"])


def tables(options: argparse.Namespace) -> Iterator[str]:
    """Lines of Markdown, each as soon as it is measured."""
    torch.manual_seed(0)
    rounds = 1 if options.tiny else 5
    yield f"\n### Layers: {options.steps} steps. Only isonorm gets the lengths.\n"
    layers = (layer_cases(*chosen, options) for chosen in chosen_layers(options))
    yield from report(itertools.chain.from_iterable(layers), options.seconds, rounds)
    workloads = [workload for workload in WORKLOADS if re.search(options.match, workload.name)]
    if workloads:
        yield "### `exact`: 3 steps. The last two rivals are `exact` under other costs.\n"
        models = (model_cases(workload, options) for workload in workloads)
        yield from report(itertools.chain.from_iterable(models), options.seconds, min(rounds, 3))
        call, move = measured_costs(options)
        yield f"Measured: `Costs(call={call:.2g}, move={move:.0f})`. In use: `{costs.ACCELERATOR}`."


def parsed(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--match", default="", help="only the cases whose names match this regex")
    parser.add_argument("--few", action="store_true", help="only the layers of make gpu-smoke")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=10, help="in each timed turn of a layer")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time for a case")
    parser.add_argument("--graphs", action="store_true", help="replay the layers, to omit Python")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    parser.add_argument("--tiny", action="store_true", help="shrink all, to try this program")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA build of torch, and a GPU")
    return options


if __name__ == "__main__":
    options = parsed()
    print(versions(options.device))
    for line in tables(options):
        print(line, flush=True)
