"""Softmax and its logarithm."""

from .primitives import distribute, gradient, normalize, reduce, subtract

__all__ = ["distribute", "gradient", "normalize", "reduce", "subtract"]
