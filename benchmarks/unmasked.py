"""Every family without a mask, forward + backward."""

from collections.abc import Iterator

from .harness import OURS, Case, compiled
from .problems import Norm, Problem, usual


def build(problem: Problem, with_compiled: bool = False) -> Case:
    inputs, theirs = problem.inputs(), problem.theirs()
    contestants = {OURS: problem.ours().step(*inputs), "torch": theirs.step(*inputs)}
    if with_compiled:
        contestants["torch, compiled"] = Norm(compiled(theirs.call), theirs.parameters).step(
            *inputs
        )
    return Case(problem.family, problem.label, contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    for problem in usual():
        yield build(problem, all_rivals)
