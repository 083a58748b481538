"""Check the arguments of layer, RMS and L2 norm, and describe each call."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import checked_mask
from isonorm._core.spec import ROW, Operands, Spec
from isonorm._core.statistics import CENTRED, L2_ADD, L2_CLAMP, RMS, computed_dtype
from isonorm._core.torch_internals import autocast_devices
from isonorm._reference import row as reference

from .call import Call, prepared
from .checks import (
    autocast,
    check_input,
    check_operand,
    checked_dims,
    checked_eps,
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
    eps: float,
) -> Call | Tensor:
    if only_torch_takes(x, mask):
        return F.layer_norm(x, normalized_shape, weight, bias, eps)
    check_input(x)
    x, weight, bias = autocast(x, ("cuda", "xpu", "mps"), weight, bias)
    dims, shape = _trailing_dims(x, normalized_shape)
    _check_parameter("weight", weight, x, shape)
    _check_parameter("bias", bias, x, shape)
    spec = Spec(ROW, dims, rule=CENTRED, eps=checked_eps(eps))
    return spec, Operands(x, mask, weight=weight, bias=bias)


@prepared
def rms_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float | None,
) -> Call | Tensor:
    if only_torch_takes(x, mask):
        return F.rms_norm(x, list(normalized_shape), weight, eps)
    check_input(x)
    x, weight = autocast(x, _RMS_AUTOCAST, weight)
    dims, shape = _trailing_dims(x, normalized_shape)
    _check_parameter("weight", weight, x, shape, any_float=True)
    eps = torch.finfo(computed_dtype(x.dtype)).eps if eps is None else checked_eps(eps)
    return Spec(ROW, dims, rule=RMS, eps=eps), Operands(x, mask, weight=weight)


@prepared
def normalize(
    x: Tensor,
    mask: Tensor | None,
    p: float | str,
    dim: int | Sequence[int] | None,
    eps: float,
    eps_mode: str,
) -> Call | Tensor:
    check_input(x, complex_too=True)
    (x,) = autocast(x, ("cuda", "xpu", "mps"))
    dims, rule, eps = checked_dims(x, dim), checked_eps_mode(eps_mode), checked_eps(eps)
    if x.dim() > 0 and p in (2, "fro", None) and not x.is_complex():
        return Spec(ROW, dims, rule=rule, eps=eps), Operands(x, mask)
    mask = None if mask is None else checked_mask(x, mask)
    if x.dim() == 0:
        return normalize(x[None], None if mask is None else mask[None], p, 0, eps, eps_mode)[0]
    route(ROW, x, obstacle=f"they normalize real input with p=2, not {x.dtype} with p={p}")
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
