"""The small language that the CPU kernels are written in: vectors, spans and typed pointers.

Kernels use `vectors`, `functions`, `spans` and `pointers`. `primitives` says how those are defined.
"""
