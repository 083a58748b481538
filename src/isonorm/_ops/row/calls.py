"""Check the arguments of each row norm, and reduce the three to one operation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import checked_mask
from isonorm._core.statistics import L2_ADD, L2_CLAMP, LAYER, RMS, computed_dtype
from isonorm._core.torch_internals import autocast_devices
from isonorm._reference import row as reference

from ..checks import (
    autocast,
    check_input,
    check_operand,
    checked_dims,
    checked_eps,
    only_torch_takes,
)
from ..routing import overridable, route
from .function import row_norm

_RMS_AUTOCAST = autocast_devices("rms_norm")  # none in torch 2.11


@overridable
def layer_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float,
) -> Tensor:
    if only_torch_takes(x, mask):
        return F.layer_norm(x, normalized_shape, weight, bias, eps)
    check_input(x)
    if not x.is_cpu:
        x, weight, bias = autocast(x, ("cuda", "xpu", "mps"), weight, bias)
    dims, shape = _trailing_dims(x, normalized_shape)
    _check_parameter("weight", weight, x, shape)
    _check_parameter("bias", bias, x, shape)
    mask = None if mask is None else checked_mask(x, mask, dims)
    return row_norm(x, mask, weight, bias, dims, LAYER, checked_eps(eps))


@overridable
def rms_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float | None,
) -> Tensor:
    if only_torch_takes(x, mask):
        return F.rms_norm(x, list(normalized_shape), weight, eps)
    check_input(x)
    if not x.is_cpu:
        x, weight = autocast(x, _RMS_AUTOCAST, weight)
    dims, shape = _trailing_dims(x, normalized_shape)
    _check_parameter("weight", weight, x, shape, any_float=True)
    mask = None if mask is None else checked_mask(x, mask, dims)
    eps = torch.finfo(computed_dtype(x.dtype)).eps if eps is None else checked_eps(eps)
    return row_norm(x, mask, weight, None, dims, RMS, eps)


@overridable
def normalize(
    x: Tensor,
    mask: Tensor | None,
    p: float | str,
    dim: int | Sequence[int] | None,
    eps: float,
    eps_mode: str,
) -> Tensor:
    check_input(x, complex_too=True)
    (x,) = autocast(x, ("cuda", "xpu", "mps"))
    dims, rule, eps = checked_dims(x, dim), checked_eps_mode(eps_mode), checked_eps(eps)
    mask = None if mask is None else checked_mask(x, mask)
    if x.dim() == 0:
        return normalize(x[None], None if mask is None else mask[None], p, 0, eps, eps_mode)[0]
    if p in (2, "fro", None) and not x.is_complex():
        return row_norm(x, mask, None, None, dims, rule, eps)
    route(x, obstacle=f"they normalize real input with p=2, not {x.dtype} with p={p}")
    return reference.normalize(x, mask, None, None, dims, rule, eps, p)


def checked_eps_mode(eps_mode: str) -> int:
    if eps_mode not in ("clamp", "add"):
        raise ArgumentError(
            f'eps_mode must be "clamp", for x / max(norm, eps), or "add", for x / (norm + eps): '
            f"got {eps_mode!r}."
        )
    return L2_CLAMP if eps_mode == "clamp" else L2_ADD


def _trailing_dims(
    x: Tensor, normalized_shape: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = normalized_shape
    if type(shape) is not tuple:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
    sizes = x.shape
    first = len(sizes) - len(shape)
    if not shape or first < 0 or sizes[first:] != shape:
        raise ArgumentError(
            f"normalized_shape must be one or more of the input's last sizes: got {shape} for an "
            f"input of shape {tuple(sizes)}. Permute the dimensions to normalize to the end."
        )
    return (first,) if len(shape) == 1 else tuple(range(first, len(sizes))), shape


def _check_parameter(
    name: str, parameter: Tensor | None, x: Tensor, shape: tuple[int, ...], any_float: bool = False
) -> None:
    if parameter is not None:
        check_operand(name, parameter, x, any_float)
        if parameter.shape != shape:
            raise ArgumentError(
                f"{name} must have the normalized shape {shape}: got {tuple(parameter.shape)}."
            )
