"""The same with lengths from 50% to 100%. The rivals have no mask."""

from collections.abc import Iterator

from .harness import Case
from .layers import cases_of
from .problems import can_be_padded, of_models


def cases(all_rivals: bool) -> Iterator[Case]:
    return cases_of(of_models(can_be_padded), False, masked=True)
