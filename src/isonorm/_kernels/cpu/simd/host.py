"""The processor that kernels are compiled for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` apply."""

import numba
from llvmlite import binding as llvm


def _own_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask every system
        return ""


TRIPLE = llvm.get_process_triple()
NAME = llvm.get_host_cpu_name() if numba.config.CPU_NAME is None else numba.config.CPU_NAME
FEATURES = _own_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
_ENABLED = set(FEATURES.split(","))


def has(*features: str) -> bool:
    """Whether it has all of these features, by LLVM's names."""
    return all(f"+{feature}" in _ENABLED for feature in features)
