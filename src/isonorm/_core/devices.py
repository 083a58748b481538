"""What devices can and cannot do, and how values from the host reach them."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from isonorm._internals.modes import graph_being_recorded, transform_active
from isonorm._internals.tensors import suits_kernels

_MPS = "mps"


def wide_dtype(device: torch.device) -> torch.dtype:
    """Float64, except on a device that lacks it."""
    return torch.float32 if device.type == _MPS else torch.float64


def has_assertions(device: torch.device) -> bool:
    """Whether a check can fail on the device. MPS has no kernel for that in torch 2.11."""
    return device.type != _MPS


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether this is an ordinary CPU tensor in eager mode."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and suits_kernels(tensor)
        and not transform_active()
        and not graph_being_recorded()
    )


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def stream_key(device: torch.device) -> Hashable:
    """The current stream, as a cache key: another could not use the tensor without a sync."""
    if device.type == "cpu" or not _is_accelerator(device):
        return device
    _refuse_capture(device)
    return torch.accelerator.current_stream(device)


def sent(values: Tensor, device: torch.device) -> Tensor:
    """Copy `values` to `device` without a sync. The caller must not write to them afterwards.

    CUDA may wait unless the memory is pinned. MPS reads the memory later, when it may have been
    freed, unless the copy blocks (pytorch/pytorch#139550).
    """
    if not values.is_cpu or device.type in ("cpu", _MPS):
        return values.to(device)
    if is_eager_cpu(values) and _is_accelerator(device):
        _refuse_capture(device)
        values = values.contiguous().pin_memory()
    return values.to(device, non_blocking=True)


def fetched(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors to the host, with one sync for all of them."""
    if len(tensors) < 2 or tensors[0].is_cpu or len({x.device for x in tensors}) > 1:
        return [x.detach().cpu() for x in tensors]
    flat = [x.detach().clone(memory_format=torch.contiguous_format).view(-1) for x in tensors]
    parts = torch.cat([x.view(torch.uint8) for x in flat]).cpu().split([x.nbytes for x in flat])
    return [
        part.clone().view(x.dtype).view(x.shape) for part, x in zip(parts, tensors, strict=True)
    ]


def _is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "a CUDA graph cannot hold lengths that are on the host, as a list's and a "
            "PaddedTensor's are. Capture isonorm's layers with lengths or a mask on the GPU, and "
            "overwrite those before each replay."
        )
