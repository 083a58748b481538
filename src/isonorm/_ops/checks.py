"""Checks that all families share, and autocast."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.layouts import axis
from isonorm._internals.compiler import exporting
from isonorm._internals.tensors import ragged_dim

_NARROW = (torch.bfloat16, torch.float16)
_FLOATING = (torch.float32, *_NARROW, torch.float64)


def only_torch_takes(x: Tensor, mask: object) -> bool:
    """Nested and MKL-DNN tensors go to torch's own function. A converted model may make them."""
    return isinstance(x, Tensor) and (x.is_nested or x.is_mkldnn) and mask is None


def exports_to_torch_ops(mask: object, lengths: object = None) -> bool:
    """Whether this is an export without padding. Runtimes and quantizers know only torch's ops."""
    is_exported = exporting() or (torch.jit.is_tracing() and torch.onnx.is_in_onnx_export())  # type: ignore[attr-defined]
    return is_exported and mask is None and lengths is None


def check_tensor(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor: got {type(x).__name__}.")


def check_input(x: Tensor, complex_too: bool = False) -> None:
    check_tensor(x)
    if x.dtype not in _FLOATING and not (complex_too and x.is_complex()):
        raise ArgumentError(
            f"the input must be float32, float64, bfloat16 or float16: got {x.dtype}. "
            "Call .float()."
        )
    if x.layout is not torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise ArgumentError(f"this call needs a dense tensor: got a {kind} one. Pad or densify it.")


def check_jagged_channels(x: Tensor) -> None:
    if x.dim() != 3 or ragged_dim(x) != 2:
        raise ArgumentError(
            f"a channel norm takes a jagged tensor as (N, C, j): got {tuple(x.shape)}. "
            "Pass (N, j, C) as x.transpose(1, 2)."
        )


def check_operand(name: str, operand: Tensor, x: Tensor, any_float: bool = False) -> None:
    """A parameter or a buffer has the input's device, and its dtype or for 16 bits float32."""
    if not isinstance(operand, Tensor):
        raise TypeError(f"{name} must be a tensor or None: got {type(operand).__name__}.")
    if operand.layout is not torch.strided or not (
        (operand.is_cpu and x.is_cpu) or operand.device == x.device
    ):
        raise ArgumentError(
            f"{name} must be a dense tensor on the input's device {x.device}: got a "
            f"{operand.layout} tensor on {operand.device}. Move the layer or the input with .to()."
        )
    dtype = operand.dtype
    if dtype is x.dtype or (dtype == torch.float32 and x.dtype in _NARROW):
        return
    if not (any_float and dtype in _FLOATING):
        allowed = f"{x.dtype} or torch.float32" if x.dtype in _NARROW else x.dtype
        raise ArgumentError(
            f"{name} must be {allowed} for a {x.dtype} input: got {dtype}. "
            "Convert the layer or the input with .to()."
        )


def checked_eps(eps: float) -> float:
    if type(eps) is not float:
        if eps is None or (isinstance(eps, Tensor) and eps.requires_grad):
            raise TypeError(f"eps must be a number, and gets no gradient: got {eps!r}.")
        eps = float(eps)
    if not -math.inf < eps < math.inf:
        raise ArgumentError(f"eps must be a finite number: got {eps}.")
    return eps


def checked_dim(x: Tensor, dim: int) -> int:
    """A dimension counted from the front. As in torch, a scalar has one."""
    return axis(dim, max(x.dim(), 1))


def checked_dims(x: Tensor, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """Distinct dimensions in ascending order. As in torch, none stands for all."""
    if dim is not None and not isinstance(dim, tuple | list):
        return (checked_dim(x, dim),)  # type: ignore[arg-type]
    dims = sorted(checked_dim(x, d) for d in dim or range(x.dim()))
    if len(set(dims)) != len(dims):
        raise ArgumentError(
            f"dim must name each dimension once: got {dim} for {x.dim()} dimensions."
        )
    return tuple(dims)


def autocast(x: Tensor, devices: tuple[str, ...], *others: Tensor | None) -> tuple[Any, ...]:
    """Cast 16-bit tensors to float32 under autocast, as torch's layer does on these `devices`."""
    tensors = (x, *others)
    if x.is_cpu or x.device.type not in devices or not torch.is_autocast_enabled(x.device.type):
        return tensors
    return tuple(t.float() if isinstance(t, Tensor) and t.dtype in _NARROW else t for t in tensors)
