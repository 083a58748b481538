"""CPU kernels: Numba, explicit vectors, and torch's threads."""

from . import channel, row, softmax

__all__ = ["channel", "row", "softmax"]
