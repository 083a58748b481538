"""Private operators: those that we call, and those that torch calls on our tensors."""

import torch
from torch import Tensor

# What torch's own layers, checkpointing and compiler ask of a tensor, none of which reads values.
TENSOR_QUESTIONS = (
    Tensor._version.__get__,  # type: ignore[attr-defined]
    Tensor._base.__get__,  # type: ignore[union-attr]
    Tensor._is_view,
    Tensor._is_zerotensor,
    torch._is_functional_tensor,
)
IS_LEFT_ALIGNED = torch._nested_tensor_from_mask_left_aligned
PACK_PADDED, PAD_PACKED = torch._pack_padded_sequence, torch._pad_packed_sequence
PAD_SEQUENCE = torch._C._nn.pad_sequence
ALL_TRUE = torch._is_all_true, Tensor._is_all_true  # how torch asserts about a tensor


def arguments_of(function: object) -> list[tuple[str, bool]]:
    """For a registered op, each parameter's name and whether it is written."""
    arguments = function._schema.arguments if isinstance(function, torch._ops.OpOverload) else ()
    return [(a.name, bool(a.alias_info and a.alias_info.is_write)) for a in arguments]


def autocast_devices(operator: str) -> tuple[str, ...]:
    """The devices on which this version of torch has an autocast rule for one of its operators."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    devices = ("cuda", "xpu")
    return tuple(d for d in devices if has_kernel(f"aten::{operator}", f"Autocast{d.upper()}"))


def assert_async(condition: Tensor, message: str) -> None:
    """Fail on the device, without waiting for it."""
    torch._assert_async(condition, message)


def flash_attention(
    *packed: Tensor | int, dropout_p: float, is_causal: bool, scale: float | None
) -> Tensor:
    """Of a query, key and value, the offsets of queries and keys, and the longest of each.

    torch's public `varlen_attn` has no dropout, and wraps this in an op that is written in Python.
    """
    forward = torch.ops.aten._flash_attention_forward.default
    return forward(*packed, dropout_p, is_causal, False, scale=scale)[0]
