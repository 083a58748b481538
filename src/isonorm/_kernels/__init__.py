"""Fused kernels. Each backend offers the same primitives under the same names."""
