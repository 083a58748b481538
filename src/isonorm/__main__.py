"""Describe this installation and test it, for a bug report. Or fill the kernel cache."""

import argparse
import importlib.metadata
import itertools
import platform
import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import isonorm
from isonorm._core.spec import CHANNEL, ROW, SOFTMAX
from isonorm._kernels.backends import obstacle_for
from isonorm._kernels.cpu import disk
from isonorm._kernels.cpu.simd import host
from isonorm._ops.selfcheck import difference

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_EXTENSIONS = ("sse4.2", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512bf16", "neon", "sve")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m isonorm", description=__doc__)
    parser.add_argument(
        "--warm",
        nargs="?",
        const="float32",
        action="append",
        choices=_DTYPES,
        metavar="DTYPE",
        help=f"compile the CPU kernels of the layers for one of {', '.join(_DTYPES)}. "
        "The default is float32, and the option may be repeated.",
    )
    dtypes = parser.parse_args().warm
    return _warm(dtypes) if dtypes else _report()


def _report() -> int:
    _show("isonorm", isonorm.__version__)
    _show("python", f"{platform.python_version()} on {platform.platform()}")
    _show("torch", torch.__version__)  # which names the build, as the metadata may not
    for package in "numba", "llvmlite", "triton":
        _show(package, _version_of(package))
    extensions = " ".join(filter(host.has, _EXTENSIONS)) or "no known vector extensions"
    _show("processor", f"{host.NAME} ({extensions}), {torch.get_num_threads()} threads")
    _show("cache", disk.writable_folder() or "none is writable, so each process compiles again")

    failed = False
    for device, name in _devices():
        own = "cpu" if device.type == "cpu" else "triton"
        obstacle = obstacle_for(own, device, torch.float32)
        if obstacle is None:
            backend, reason = own, f"its kernels can be compiled for {name}"
        elif own == "triton":
            backend, reason = "fallback", f"plain torch serves {name}, because {obstacle}"
        else:
            _show(device, f"backend reference: {obstacle}")
            continue
        _show(device, f"backend {backend}: {reason}")
        dtypes = [torch.float32, *[torch.bfloat16, torch.float16] * (backend == "triton")]
        for family in CHANNEL, ROW, SOFTMAX:
            faults = (difference(family, device, dtype, backend) for dtype in dtypes)
            fault = next(filter(None, faults), None)
            _show("", f"self-test, {family}: {f'FAILED, {fault}' if fault else 'passed'}")
            failed |= fault is not None
    return int(failed)


def _show(label: object, value: object) -> None:
    print(f"{label!s:11}{value}", flush=True)


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> Iterator[tuple[torch.device, str]]:
    yield torch.device("cpu"), host.TRIPLE
    if kind := torch.accelerator.current_accelerator(check_available=True):
        for index in range(torch.accelerator.device_count()):
            name = torch.cuda.get_device_name(index) if kind.type == "cuda" else kind.type
            yield torch.device(kind.type, index), name


def _warm(dtypes: list[str]) -> int:
    folder = disk.writable_folder()
    if folder is None:
        sys.exit("The kernel cache cannot be written. Set NUMBA_CACHE_DIR to a folder that can.")
    if obstacle := obstacle_for("cpu", torch.device("cpu"), torch.float32):
        sys.exit(f"The CPU kernels cannot be compiled: {obstacle}.")
    for dtype in dtypes:
        start = time.perf_counter()
        with isonorm.use_backend("cpu"):
            for layer, x, mask in _usual_calls(getattr(torch, dtype)):
                layer.train()(x.requires_grad_(), mask).sum().backward()
                with torch.no_grad():
                    layer.eval()(x, mask)
        _show(dtype, f"ready after {time.perf_counter() - start:.0f} s")
    _show("cache", folder)
    return 0


def _usual_calls(dtype: torch.dtype) -> Iterator[tuple[nn.Module, Tensor, Tensor | None]]:
    """Each kind of layer in both layouts, with padding and without. Sizes compile nothing."""
    size = 32
    valid = isonorm.lengths_to_mask([size, size // 2], size)
    first = torch.randn(2, size, size, dtype=dtype)
    # Under autocast, float32 parameters meet a 16-bit input.
    own = {dtype, torch.promote_types(dtype, torch.float32)}
    for x, is_padded, parameters in itertools.product((first, first.mT), (False, True), own):
        for layer, mask in (
            (isonorm.BatchNorm1d(size), valid),
            (isonorm.InstanceNorm1d(size), valid),
            (isonorm.GroupNorm(4, size), valid),
            (isonorm.LayerNorm(size), valid),
            (isonorm.RMSNorm(size), valid),
            (isonorm.L2Norm(dim=-1), valid[:, :, None]),
            (isonorm.Softmax(-1), valid[:, None]),
        ):
            yield layer.to(parameters), x.detach(), mask if is_padded else None


if __name__ == "__main__":
    sys.exit(main())
