"""Check the arguments of layer, RMS and L2 norm, and describe each call."""

import math
from collections.abc import Callable, Sequence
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

from .call import Call, Torchs, prepared
from .checks import (
    autocast,
    check_input,
    check_operand,
    checked_dims,
    checked_eps,
    exports_as_torchs,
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
) -> Call | Torchs:
    def torchs(x: Tensor, shape: list[int], weight: Tensor | None) -> Tensor:
        is_widened = bias is not None and weight_offset != 0 and weight is not None
        return F.layer_norm(x, shape, weight, bias.to(x.dtype) if is_widened else bias, eps)  # type: ignore[union-attr]

    if only_torch_takes(x, mask):
        return _left_to(torchs, weight, normalized_shape, dim, weight_offset)
    operands = Operands(x, mask, weight=weight, bias=bias)
    spec, operands = checked_row_norm(CENTRED, operands, normalized_shape, dim, eps, weight_offset)
    if exports_as_torchs(mask):
        bias, eps = operands.bias, spec.eps  # `torchs` reads the checked ones
        return _left_to(torchs, operands.weight, normalized_shape, dim, spec.weight_offset)
    return spec, operands


@prepared
def rms_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    dim: int | None,
    eps: float | None,
    weight_offset: float,
) -> Call | Torchs:
    def torchs(x: Tensor, shape: list[int], weight: Tensor | None) -> Tensor:
        return F.rms_norm(x, shape, weight, eps)

    if only_torch_takes(x, mask):
        return _left_to(torchs, weight, normalized_shape, dim, weight_offset)
    operands = Operands(x, mask, weight=weight)
    spec, operands = checked_row_norm(RMS, operands, normalized_shape, dim, eps, weight_offset)
    if exports_as_torchs(mask):
        eps = spec.eps  # `torchs` reads the checked one
        return _left_to(torchs, operands.weight, normalized_shape, dim, spec.weight_offset)
    return spec, operands


def checked_row_norm(
    rule: int, operands: Operands, shape: Sequence[int], dim: int | None, eps: Any, offset: float
) -> Call:
    """A layer norm if the rule is CENTRED, and otherwise an RMS norm."""
    check_input(operands.x)
    devices = ("cuda", "xpu", "mps") if rule == CENTRED else _RMS_AUTOCAST
    x, weight, bias = autocast(operands.x, devices, operands.weight, operands.bias)
    dims, shape = normalized_dims(x, shape, dim)
    _check_parameter("weight", weight, x, shape, any_float=rule == RMS)
    _check_parameter("bias", bias, x, shape)
    if rule == RMS and eps is None:
        eps = torch.finfo(computed_dtype(x.dtype)).eps
    eps, offset = checked_eps(eps), checked_weight_offset(offset, weight is not None)
    spec = Spec(ROW, dims, rule=rule, eps=eps, weight_offset=offset)
    return spec, Operands(x, operands.mask, weight=weight, bias=bias)


def _left_to(
    norm: Callable[..., Tensor], weight: Tensor | None, shape: Any, dim: int | None, offset: float
) -> Torchs:
    """torch's `norm(x, shape, weight)`, which knows neither `dim` nor an offset."""

    def torchs(x: Tensor) -> Tensor:
        sizes = [shape] if isinstance(shape, int) else list(shape)
        if weight is not None and offset != 0:
            wide = weight.to(computed_dtype(weight.dtype)) + offset
            return _left_to(norm, wide, sizes, dim, 0)(x.to(wide.dtype)).to(x.dtype)
        if dim is None or axis(dim, x.dim()) == x.dim() - len(sizes):
            return norm(x, sizes, weight)
        dims, last = normalized_dims(x, sizes, dim)[0], tuple(range(-len(sizes), 0))
        return norm(x.movedim(dims, last), sizes, weight).movedim(last, dims)

    return torchs


@prepared
def normalize(
    x: Tensor,
    mask: Tensor | None,
    p: float | str,
    dim: int | Sequence[int] | None,
    eps: float,
    eps_mode: str,
) -> Call | Torchs:
    check_input(x, complex_too=True)
    (x,) = autocast(x, ("cuda", "xpu", "mps"))
    dims, rule, eps = checked_dims(x, dim), checked_eps_mode(eps_mode), checked_eps(eps)
    if rule == L2_CLAMP and eps > 0 and exports_as_torchs(mask):
        return lambda _: F.normalize(x, p, dim, eps)  # type: ignore[arg-type]
    if x.dim() > 0 and p in (2, "fro", None) and not x.is_complex():
        return Spec(ROW, dims, rule=rule, eps=eps), Operands(x, mask)
    mask = None if mask is None else checked_mask(x, mask)
    if is_dtensor(x) and mask is not None and not is_dtensor(mask):  # the same on every rank
        mask = type(x).from_local(mask, x.device_mesh)
    if x.dim() == 0:
        mask = None if mask is None else mask[None]
        return lambda _: normalize(x[None], mask, p, 0, eps, eps_mode)[0]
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


def normalized_dims(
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
