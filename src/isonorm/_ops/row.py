"""Check the arguments of layer, RMS and L2 norm, and describe each call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.layouts import axis
from isonorm._core.masks import checked_mask
from isonorm._core.spec import ROW, Operands, Spec
from isonorm._core.statistics import CENTRED, L2_ADD, L2_CLAMP, RMS, computed_dtype
from isonorm._internals.operators import autocast_devices
from isonorm._internals.tensors import is_dtensor
from isonorm._reference import row as reference

from .call import CheckedCall, TorchFallback, prepared
from .checks import (
    autocast,
    check_input,
    check_operand,
    checked_dims,
    checked_eps,
    exports_to_torch_ops,
    only_torch_takes,
)
from .routing import route

_RMS_AUTOCAST = autocast_devices("rms_norm")  # none in torch 2.11


@prepared
def layer_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    dim: int | None,
    eps: float,
    weight_offset: float,
) -> CheckedCall | TorchFallback:
    operands = Operands(x, mask, weight=weight, bias=bias)
    return _row_norm(CENTRED, operands, normalized_shape, dim, eps, weight_offset)


@prepared
def rms_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    dim: int | None,
    eps: float | None,
    weight_offset: float,
) -> CheckedCall | TorchFallback:
    operands = Operands(x, mask, weight=weight)
    return _row_norm(RMS, operands, normalized_shape, dim, eps, weight_offset)


def _row_norm(
    rule: int, operands: Operands, shape: Sequence[int], dim: int | None, eps: Any, offset: float
) -> CheckedCall | TorchFallback:
    if not only_torch_takes(operands.x, operands.mask):
        spec, operands = checked_row_norm(rule, operands, shape, dim, eps, offset)
        if not exports_to_torch_ops(operands.mask):
            return spec, operands
        eps, offset = spec.eps, spec.weight_offset

    def by_torch(x: Tensor) -> Tensor:
        """torch's norms have neither `dim` nor `weight_offset`."""
        weight, bias, dtype = operands.weight, operands.bias, x.dtype
        sizes = [shape] if isinstance(shape, int) else list(shape)
        if weight is not None and offset != 0:
            weight = weight.to(computed_dtype(weight.dtype)) + offset
            x, bias = x.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
        is_last = dim is None or axis(dim, x.dim()) == x.dim() - len(sizes)
        if not is_last:
            dims, last = _normalized_dims(x, sizes, dim)[0], tuple(range(-len(sizes), 0))
            x = x.movedim(dims, last)
        if rule == CENTRED:
            y = F.layer_norm(x, sizes, weight, bias, eps)
        else:
            y = F.rms_norm(x, sizes, weight, eps)
        y = y if is_last else y.movedim(last, dims)
        return y if weight is None or offset == 0 else y.to(dtype)

    return by_torch


def checked_row_norm(
    rule: int, operands: Operands, shape: Sequence[int], dim: int | None, eps: Any, offset: float
) -> CheckedCall:
    """A layer norm if the rule is CENTRED, and otherwise an RMS norm, whose eps may be None."""
    check_input(operands.x)
    devices = ("cuda", "xpu", "mps") if rule == CENTRED else _RMS_AUTOCAST
    x, weight, bias = autocast(operands.x, devices, operands.weight, operands.bias)
    dims, shape = _normalized_dims(x, shape, dim)
    _check_parameter("weight", weight, x, shape, any_float=rule == RMS)
    _check_parameter("bias", bias, x, shape)
    if rule == RMS and eps is None:
        eps = torch.finfo(computed_dtype(x.dtype)).eps
    eps, offset = checked_eps(eps), checked_weight_offset(offset, weight is not None)
    spec = Spec(ROW, dims, rule=rule, eps=eps, weight_offset=offset)
    return spec, Operands(x, operands.mask, weight=weight, bias=bias)


@prepared
def normalize(
    x: Tensor,
    mask: Tensor | None,
    p: float | str,
    dim: int | Sequence[int] | None,
    eps: float,
    eps_mode: str,
) -> CheckedCall | TorchFallback:
    check_input(x, complex_too=True)
    (x,) = autocast(x, ("cuda", "xpu", "mps"))
    dims, rule, eps = checked_dims(x, dim), checked_eps_mode(eps_mode), checked_eps(eps)
    if rule == L2_CLAMP and eps > 0 and exports_to_torch_ops(mask):
        return lambda _: F.normalize(x, p, dim, eps)  # type: ignore[arg-type]
    if x.dim() > 0 and p in (2, "fro", None) and not x.is_complex():
        return Spec(ROW, dims, rule=rule, eps=eps), Operands(x, mask)
    mask = None if mask is None else checked_mask(x, mask)
    if is_dtensor(x) and mask is not None and not is_dtensor(mask):  # the same on every rank
        mask = type(x).from_local(mask, x.device_mesh)
    if x.dim() == 0:
        mask = None if mask is None else mask[None]
        return lambda _: normalize(x[None], mask, p, 0, eps, eps_mode)[0]
    # This raises inside `use_backend`, if that names kernels.
    route(ROW, x, obstacle=f"they normalize real input with p=2, not {x.dtype} with p={p}")
    return lambda _: reference.normalize(x, mask, dims, rule, eps, p)


def checked_eps_mode(eps_mode: str) -> int:
    if eps_mode not in ("clamp", "add"):
        raise ArgumentError(
            f'eps_mode must be "clamp", for x / max(norm, eps), or "add", for x / (norm + eps): '
            f"got {eps_mode!r}."
        )
    return L2_CLAMP if eps_mode == "clamp" else L2_ADD


def checked_weight_offset(offset: float, has_weight: bool) -> float:
    if isinstance(offset, Tensor | str) or offset is None:
        raise TypeError(f"weight_offset must be a number: got {offset!r}.")
    if not -math.inf < offset < math.inf:
        raise ArgumentError(f"weight_offset must be a finite number: got {offset}.")
    if offset != 0 and not has_weight:
        raise ArgumentError(
            f"weight_offset is added to the weight: got {offset} without one. Leave it at 0."
        )
    return float(offset) if offset != 0 else 0


def check_first_dim(dim: int | None) -> None:
    if isinstance(dim, tuple | list | float | str):
        raise TypeError(f"dim must be the first normalized dimension, or None: got {dim!r}.")


def _normalized_dims(
    x: Tensor, normalized_shape: Sequence[int], dim: int | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The dimensions, and their sizes."""
    shape = normalized_shape
    if type(shape) is not tuple:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
    sizes = x.shape
    check_first_dim(dim)
    first = len(sizes) - len(shape) if dim is None else axis(dim, len(sizes))
    if not shape or first < 0 or sizes[first : first + len(shape)] != shape:
        which = "last sizes" if dim is None else f"sizes from dim={dim} on"
        raise ArgumentError(
            f"normalized_shape must be one or more of the input's {which}: got {shape} for an "
            f"input of shape {tuple(sizes)}. Give the first dimension to normalize as dim."
        )
    return (first,) if len(shape) == 1 else tuple(range(first, first + len(shape))), shape


def _check_parameter(
    name: str, parameter: Tensor | None, x: Tensor, shape: tuple[int, ...], any_float: bool = False
) -> None:
    if parameter is not None:
        check_operand(name, parameter, x, any_float)
        if parameter.shape != shape:
            raise ArgumentError(
                f"{name} must have the normalized shape {shape}: got {tuple(parameter.shape)}."
            )
