"""The backend for devices without our kernels: plain torch, in float32.

It has the kernels' numerics and saves what they save. Each step is a pass over memory, so it works
in place, in the output wherever that is float32.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

from isonorm._core.spec import RUNNING, SOFTMAX, Operands, Results
from isonorm._kernels.problem import Launch, Problem

from . import norms, softmax

TABLE_DTYPE = torch.float32
_ABSENT = dict.fromkeys(Operands._fields + Results._fields)


def reads_lengths(geometry: object) -> bool:
    return False


def prepare(problem: Problem) -> Launch:
    spec, names = problem.spec, list(problem.forms)
    family = softmax if spec.family == SOFTMAX else norms
    compute = family.backward if spec.backward else family.forward
    compute = norms.track_table if spec.family == RUNNING else compute

    @torch.no_grad()
    def launch(tensors: tuple[Tensor, ...]) -> None:
        compute(spec, SimpleNamespace(**_ABSENT | dict(zip(names, tensors, strict=True))))

    return launch
