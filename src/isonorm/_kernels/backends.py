"""The backends by name, and what each can serve. Triton is imported only when it is asked for."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch.torch_version import TorchVersion

from . import cpu

_OLDEST_TRITON, _OLDEST_GPU = "3.6", (8, 0)


class _Backends(dict[str, ModuleType]):
    def __missing__(self, name: str) -> ModuleType:
        self[name] = importlib.import_module(f"{__package__}.{name}")
        return self[name]


KERNELS = _Backends(cpu=cpu)


def obstacle_for(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a backend's kernels cannot take such an input, if they cannot."""
    if backend == "cpu":
        return cpu.OBSTACLE if device.type == "cpu" else f"the input is on {device}"
    if device.type == "meta":
        return "the input is on meta"
    if dtype == torch.float64:
        return "they take float32, bfloat16 and float16, and the input is float64"
    return triton_obstacle(device) if backend == "triton" else None


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu"):
        return f"the input is on {device}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:
        import triton

        if TorchVersion(triton.__version__) < _OLDEST_TRITON:
            return f"they need Triton {_OLDEST_TRITON} or later, and this is {triton.__version__}"
        if KERNELS["triton"].launch.INTERPRETED:
            return None
        if device.type == "cpu":
            return "the input is on cpu, and Triton was imported without TRITON_INTERPRET=1"
        if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
            return f"they need compute capability {_OLDEST_GPU} or later"
        triton.runtime.driver.active.get_current_target()  # builds its driver, with a C compiler
    except Exception as error:
        return f"Triton failed to start: {error!r}"
    return None
