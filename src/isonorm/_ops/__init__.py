"""Argument checks, routing and autograd: what stands between a public call and its kernel."""

from . import jagged  # noqa: F401  registers its overrides
