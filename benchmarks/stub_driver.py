"""A CUDA driver that accepts all and runs nothing, under Triton's real compiler and launcher.

Inside `stub_gpu()`, CPU tensors go the whole way to `cuLaunchKernelEx`. Their results are junk.
"""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

import isonorm
from isonorm._kernels import backends
from isonorm._ops import routing

_IDLE = """cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet
cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRetain_v2 cuDriverGetVersion cuFuncSetAttribute
cuFuncSetCacheConfig cuGetErrorString cuModuleGetFunction cuModuleLoadData cuModuleUnload
cuPointerGetAttribute"""
_SOURCE = """
long launches;
int cuLaunchKernelEx() { launches++; return 0; }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 1 << 17; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
""" + "".join(f"int {name}() {{ return 0; }}\n" for name in _IDLE.split())


@contextlib.contextmanager
def stub_gpu() -> Iterator[ctypes.c_long]:
    """An sm_90 device. It yields the driver's count of launches."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    with tempfile.TemporaryDirectory() as folder:  # Triton 3.6 links to it for each kernel
        library = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        launches = ctypes.c_long.in_dll(ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL), "launches")
        with mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder):
            driver = CudaDriver()
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        with (
            mock.patch.object(backends, "triton_obstacle", return_value=None),
            mock.patch.object(routing, "fault_of", return_value=None),
            mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
            isonorm.use_backend("triton"),
        ):
            yield launches
