"""The fallback, on CPU tensors, in training: the norms of real models in float32."""

from collections.abc import Iterator

import isonorm

from .harness import Case
from .layers import build
from .problems import of_models


def cases(all_rivals: bool) -> Iterator[Case]:
    with isonorm.use_backend("fallback"):  # each case is timed while this generator waits
        for problem in of_models():
            yield build(problem, training=True, all_rivals=False, masked=False)
