"""Softmax and its logarithm."""

from .primitives import gradient, normalize

__all__ = ["gradient", "normalize"]
