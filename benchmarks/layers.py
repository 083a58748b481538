"""The norms of real models in float32, through the modules."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from isonorm._core.pages import output_like

from .harness import OURS, Case, compiled, training_step
from .problems import Problem, of_models


def build(problem: Problem, training: bool, all_rivals: bool, masked: bool) -> Case:
    x, grad = problem.noise().requires_grad_(training), problem.noise()

    def step(layer: nn.Module, call: Callable, **padding: torch.Tensor) -> Callable[[], object]:
        layer.train(training)
        if training:
            return training_step(lambda: call(x, **padding), [x, *layer.parameters()], grad)
        return lambda: call(x, **padding)

    def copy() -> object:
        """The least traffic: a copy forward and a sum backward, into memory as good as ours."""
        y = output_like(grad).copy_(data)
        return y, training and torch.add(data, grad, out=output_like(grad))

    ours, theirs, data = problem.build(), problem.build(nn), x.detach()
    contestants = {
        OURS: step(ours, ours, **(problem.padding() if masked else {})),
        "torch": step(theirs, theirs),
        "copy": copy,
    }
    if all_rivals:
        contestants["torch.compile"] = step(theirs, compiled(theirs))
    mode = "training" if training else "inference"
    size = "10M elements and more" if problem.size >= 10**7 else None
    size = size or ("under 100,000" if problem.size < 10**5 else "100,000 to 10M")
    groups = f"{problem.family}, {mode}", size, mode
    return Case(groups, f"{problem.family} {problem.label}, {mode}", contestants, training)


def cases_of(problems: Iterable[Problem], all_rivals: bool, masked: bool = False) -> Iterator[Case]:
    for problem in problems:
        for training in True, False:
            yield build(problem, training, all_rivals, masked)


def cases(all_rivals: bool) -> Iterator[Case]:
    return cases_of(of_models(), all_rivals)
