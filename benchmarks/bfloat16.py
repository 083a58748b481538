"""The norms of real models in bfloat16."""

from collections.abc import Iterator

import torch

from .harness import Case
from .layers import cases_of
from .problems import of_models


def cases(all_rivals: bool) -> Iterator[Case]:
    return cases_of((problem._replace(dtype=torch.bfloat16) for problem in of_models()), False)
