"""The share of the memory limit, one `clone` and one `add`, at 10M elements and more."""

from collections.abc import Iterator

from .harness import OURS, Case
from .problems import Problem, usual


def build(problem: Problem, masked: bool) -> Case:
    x, grad = problem.inputs()
    data = x.detach()
    contestants = {
        OURS: problem.ours().step(x, grad, **problem.padding() if masked else {}),
        "clone + add": lambda: (data.clone(), data + grad),
    }
    return Case(f"{problem.family}{', masked' * masked}", problem.label, contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    for problem in usual():
        if problem.size >= 10_000_000:
            yield from (build(problem, masked) for masked in (False, True))
