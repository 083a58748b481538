"""GPU kernels: Triton. Importing this package imports Triton."""

from . import channel, row, softmax

__all__ = ["channel", "row", "softmax"]
