"""Batch, instance and group norm."""

from .primitives import apply, grad_apply, grad_sums, gradients, moments, normalize
from .running import track

__all__ = ["apply", "grad_apply", "grad_sums", "gradients", "moments", "normalize", "track"]
