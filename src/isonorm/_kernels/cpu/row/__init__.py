"""Layer, RMS and L2 norm."""

from .primitives import gradients, normalize

__all__ = ["gradients", "normalize"]
