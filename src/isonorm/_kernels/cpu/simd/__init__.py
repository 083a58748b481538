"""The small language that the CPU kernels are written in: vectors, spans and typed pointers."""
