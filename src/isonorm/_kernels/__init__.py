"""Plans and their cache, and the CPU and Triton kernels.

A backend is a module with `prepare`, `reads_lengths` and `TABLE_DTYPE`. Start at `plan.py`.
"""
