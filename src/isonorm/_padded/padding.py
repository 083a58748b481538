"""Pickles of format 1 name this class. `tensor.unpickled` reads it."""

from typing import NamedTuple

from torch import Tensor


class Factor(NamedTuple):
    size: int
    lengths: Tensor | None = None
    batch: bool = False
