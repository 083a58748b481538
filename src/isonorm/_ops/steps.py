"""Check a norm's fused steps (residual, scale, shift, gate, activation), and run the unfused ones.

An entry point takes them after its own arguments, as the five fields of `Steps`. Inside a tuple,
a tensor subclass among them would be hidden from `__torch_function__`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import valid_mask
from isonorm._core.spec import ROW, Operands, Spec, replaced
from isonorm._reference import steps as reference
from isonorm._reference.common import finished, select

from .checks import check_operand

Activation: TypeAlias = str | Callable[[Tensor], Tensor] | None
# What a norm returns: y, or with `return_residual`, y and the stream.
Output: TypeAlias = Tensor | tuple[Tensor, Tensor]

_NEGATIVE_SLOPE = 0.01
_NAMES = {
    "relu": (nn.ReLU, F.relu, torch.relu),
    "relu6": (nn.ReLU6, F.relu6),
    "leaky_relu": (nn.LeakyReLU, F.leaky_relu),
    "gelu": (nn.GELU, F.gelu),
    "silu": (nn.SiLU, F.silu),
    "hardswish": (nn.Hardswish, F.hardswish),
    "sigmoid": (nn.Sigmoid, F.sigmoid, torch.sigmoid),
    "tanh": (nn.Tanh, F.tanh, torch.tanh),
    None: (nn.Identity,),
}


class Options(NamedTuple):
    return_residual: bool = False
    activation: str | None = None  # the name of one that kernels fuse
    negative_slope: float = 0
    unfused: Callable[[Tensor], Tensor] | None = None  # any other activation


class Steps(NamedTuple):
    residual: Any
    scale: Any
    shift: Any
    gate: Any
    options: Options


def steps_of(
    residual: Tensor | None,
    return_residual: bool,
    scale: Tensor | None,
    shift: Tensor | None,
    gate: Tensor | None,
    activation: Activation,
) -> tuple[Any, ...]:
    """The arguments to add to a norm's own: none at all, if it has no steps."""
    if residual is scale is shift is gate is None and activation is None and not return_residual:
        return ()
    return residual, scale, shift, gate, _options_of(bool(return_residual), activation)


def _options_of(return_residual: bool, activation: Activation) -> Options:
    """It never raises. `checked_steps` does, where a synced norm can tell the other ranks."""
    if activation is None or isinstance(activation, str):
        slope = _NEGATIVE_SLOPE if activation == "leaky_relu" else 0
        return Options(return_residual, activation, slope)
    if type(activation) is nn.LeakyReLU and -math.inf < activation.negative_slope < math.inf:
        return Options(return_residual, "leaky_relu", float(activation.negative_slope))
    if type(activation) is nn.GELU and activation.approximate == "tanh":
        return Options(return_residual, "gelu_tanh")
    for name, (module, *functions) in _NAMES.items():
        is_module = type(activation) is module and module is not nn.LeakyReLU
        if is_module or any(activation is function for function in functions):
            return _options_of(return_residual, name)
    return Options(return_residual, unfused=activation)


def split(args: Sequence[Any]) -> tuple[Sequence[Any], Steps | None]:
    """An entry point's own arguments, and its steps."""
    if isinstance(args[-1], Options):
        return args[:-5], Steps(*args[-5:])
    return args, None


def check_activation(activation: object) -> None:
    if isinstance(activation, str) and activation not in reference.ACTIVATIONS:
        raise ArgumentError(
            f"activation must be one of {', '.join(reference.ACTIVATIONS)}: got {activation!r}. "
            "For any other, pass the function or the module itself."
        )
    if isinstance(activation, type) or not (
        activation is None or isinstance(activation, str) or callable(activation)
    ):
        raise TypeError(
            f"activation must be a name, a module or a function: got {activation!r}. "
            "Pass a module as an instance, as in nn.SiLU()."
        )


def checked_steps(steps: Steps, x: Tensor) -> Steps:
    """`x` is the input as the caller gave it, before autocast."""
    check_activation(steps.options.activation)
    check_activation(steps.options.unfused)
    for name, operand in zip(Steps._fields[:4], steps[:4], strict=True):
        if operand is None or x.is_nested:
            continue
        check_operand(name, operand, x, any_float=_is_from_autocast(operand, x))
        may_broadcast = name in ("scale", "shift")
        if operand.dim() == x.dim() and all(
            size == full or (may_broadcast and size == 1)
            for size, full in zip(operand.shape, x.shape, strict=True)
        ):
            continue
        rule = ", where any size may be 1" if may_broadcast else ""
        is_short = may_broadcast and operand.dim() < x.dim()
        fix = f" Add the missing dimensions, as in {name}[:, :, None]." if is_short else ""
        raise ArgumentError(
            f"{name} must have the input's shape {tuple(x.shape)}{rule}: got "
            f"{tuple(operand.shape)}.{fix}"
        )
    if steps.residual is not None and _is_from_autocast(steps.residual, x):
        return Steps(steps.residual.float(), *steps[1:])  # or the sum would lose the input's bits
    return steps


def _is_from_autocast(operand: object, x: Tensor) -> bool:
    """Under autocast, a linear layer's result has 16 bits even if the norm's input is float32."""
    device = x.device.type
    return (
        isinstance(operand, Tensor)
        and x.dtype == torch.float32
        and operand.dtype in (torch.bfloat16, torch.float16)
        and device != "meta"
        and torch.is_autocast_enabled(device)
    )


def with_steps(spec: Spec, operands: Operands, steps: Steps) -> tuple[Spec, Operands]:
    """Add the steps to a call. The gate of an unfused activation is left for `finish`."""
    residual, scale, shift, gate, options = steps
    spec = replaced(
        spec,
        activation=options.activation,
        negative_slope=options.negative_slope,
        returns_stream=options.return_residual and residual is not None,
    )
    gate = gate if options.unfused is None else None
    return spec, replaced(operands, residual=residual, scale=scale, shift=shift, gate=gate)


def needs_finishing(steps: Steps) -> bool:
    options = steps.options
    return options.unfused is not None or (options.return_residual and steps.residual is None)


def finish(result: Tensor | tuple[Tensor, Tensor | None], operands: Operands, steps: Steps) -> Any:
    """The `Output`, after the steps that `with_steps` left out. `result` is y, or y and stream."""
    y, stream = result if isinstance(result, tuple) else (result, None)
    mask, options = valid_mask(Spec(ROW), operands), steps.options
    if options.unfused is not None:
        # The activation may work in place, so it gets a copy of the gate. `select` makes one too.
        gate = steps.gate if steps.gate is None or mask is not None else steps.gate.clone()
        z = options.unfused(y) if gate is None else y * options.unfused(select(mask, gate))
        y = z if y.is_nested else finished(z, y, mask)
    if not options.return_residual:
        return y
    return y, select(mask, operands.x) if stream is None else stream


def mixes_dtypes(steps: Steps, x: Tensor) -> bool:
    return not x.is_nested and any(isinstance(t, Tensor) and t.dtype != x.dtype for t in steps[:4])


def around_torch(norm: Callable[[Tensor], Tensor], x: Tensor, steps: Steps) -> Output:
    """The steps as plain operations, around one of torch's own functions."""
    steps = checked_steps(steps, x)
    spec, operands = with_steps(Spec(ROW), Operands(x), steps)
    stream = x if steps.residual is None else (x + steps.residual).to(steps.residual.dtype)
    y = reference.output(spec, operands, norm(stream.to(x.dtype)), None)
    return finish((y, stream), operands, steps)
