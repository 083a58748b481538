"""The call that stands for a norm and its steps in a rewritten graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from isonorm import functional


def fused_norm(
    kind: str,
    dims: tuple[int, ...],
    dtype: torch.dtype,
    *,
    input: Tensor,
    order: tuple[int, ...] | None = None,
    copied: tuple[str, ...] = (),
    function: Callable[..., Tensor] | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Call `functional.<kind>` on operands as the graph had them, which broadcast and promote.

    Args:
        kind: The function's name.
        dims: The dimensions that the weight lies along.
        dtype: The result's dtype.
        input: What to normalize.
        order: The result's dimensions from outermost to innermost, if they are not the input's.
        copied: The operands to clone, since the caller may overwrite them before backward.
        function: What to call instead, with the same arguments.
        options: The function's other arguments.
    """
    if input.dtype != dtype or "input" in copied:
        input = input.to(torch.promote_types(input.dtype, dtype), copy="input" in copied)
    shape = input.shape[dims[0] : dims[-1] + 1]
    for name, value in options.items():
        if isinstance(value, Tensor):
            options[name] = _as_argument(
                name, value.clone() if name in copied else value, input, shape
            )
    if isinstance(activation := options.get("activation"), tuple):
        make = nn.LeakyReLU if torch.compiler.is_dynamo_compiling() else _leaky_relu
        options["activation"] = make(activation[1])
    if kind in ("layer_norm", "rms_norm"):
        options["normalized_shape"] = shape
        if dims[-1] != input.dim() - 1:
            options["dim"] = dims[0]

    result = (function or getattr(functional, kind))(input, **options)
    if isinstance(result, tuple):
        return _as_result(result[0], dtype, order), _as_result(result[1], options["residual"].dtype)
    return _as_result(result, dtype, order)


def takes_dtype(input: torch.dtype, operand: torch.dtype) -> bool:
    """Whether our functions accept an operand of this dtype beside such an input."""
    return operand == input or (operand == torch.float32 and input.itemsize == 2)


def _as_argument(name: str, operand: Tensor, input: Tensor, shape: torch.Size) -> Tensor:
    if not takes_dtype(input.dtype, operand.dtype):
        operand = operand.to(torch.promote_types(input.dtype, torch.float32))
    if name in ("scale", "shift"):
        missing = input.dim() - operand.dim()
        return operand[(None,) * missing] if missing else operand
    if name in ("residual", "gate") or operand.shape == shape:
        return operand
    return operand.reshape(shape)


def _as_result(y: Tensor, dtype: torch.dtype, order: tuple[int, ...] | None = None) -> Tensor:
    """The graph may go on to `view` the result, which works only in the layout that it traced."""
    if order is not None and not y.permute(order).is_contiguous():
        moved = y.permute(order).to(dtype, memory_format=torch.contiguous_format, copy=True)
        return moved.permute([order.index(d) for d in range(y.dim())])
    return y if y.dtype == dtype else y.to(dtype)


_leaky_relu = functools.lru_cache(maxsize=64)(nn.LeakyReLU)
