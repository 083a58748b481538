"""CPU kernels: Numba, explicit vectors, and torch's threads."""

from . import channel

__all__ = ["channel"]
