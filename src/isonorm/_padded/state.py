"""For `check`: undo what a forward may change even in eval mode, and turn off TF32."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isonorm._core.errors import ArgumentError
from isonorm._internals.modes import subclasses_ignored

from .containers import contents, holds, put, reachable
from .tensor import PaddedTensor


@contextlib.contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """On exit, put back the model's caches, observers and attributes, and all random state."""
    found, tensors, *_ = reachable([model], with_hooks=True)
    containers = [(container, contents(container)) for container in found]
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise ArgumentError("check would initialize the model's lazy layers. Run it once first.")
    tensors = [x for x in tensors if type(x) is not PaddedTensor]
    tensors = [x for x in tensors if x.layout == torch.strided and not (x.is_meta or x.is_nested)]
    with subclasses_ignored():
        values = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    kind = next(iter(devices)).type if devices else "cuda"
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for container, saved in containers:
            if not holds(container, saved):
                put(container, saved)
        with subclasses_ignored():
            for tensor, value in zip(tensors, values, strict=True):
                _put_back(tensor, value)


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without TF32, whose error would count as a leak. CUDA's convolutions use it by default."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        if device.type != "cpu":  # cuDNN's TF32 switch could not be put back to its default
            stack.callback(setattr, backends.cudnn, "enabled", backends.cudnn.enabled)
            backends.cudnn.enabled = False
        with contextlib.suppress(RuntimeError):  # raised if `fp32_precision` was used to choose
            if (level := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, level)
                torch.set_float32_matmul_precision("highest")
        for kind in backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv:
            if kind.fp32_precision not in ("none", "ieee"):
                stack.callback(_set_precision, kind, kind.fp32_precision)
                kind.fp32_precision = "ieee"
        yield


def _set_precision(kind: Any, precision: str) -> None:
    """Prefer "none", which follows the global switch, if that gives the same precision."""
    kind.fp32_precision = "none"
    if kind.fp32_precision != precision:
        kind.fp32_precision = precision


def _put_back(tensor: Tensor, value: Tensor) -> None:
    """Write only what has changed: a write invalidates any graph that has saved the tensor."""
    if tensor.shape != value.shape or tensor.dtype != value.dtype:  # as observers resize theirs
        tensor.data = value.to(tensor.device)
        return
    now = tensor.detach().cpu()
    if not torch.equal(now, value) and ((now != value) & ~(now.isnan() & value.isnan())).any():
        tensor.detach().copy_(value)
