"""What the graphs of `torch.compile` hold, and the backends that take them."""

from collections.abc import Callable
from typing import Any

import torch

ASKS_FOR_TRANSFORMS = "_are_functorch_transforms_active"
# Calls that the compiler leaves in a graph, and that change neither a tensor nor a mode.
HARMLESS_CALLS = (
    *("_assert", "_assert_async", "_check", "_log_api_usage_once", "Size"),
    ASKS_FOR_TRANSFORMS,
)
SETS_GRAD_MODE = "_set_grad_enabled"
# The values of `__module__` that torch's own functions have.
TORCH_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._C"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"),
)


def hint(number: float | torch.SymInt | torch.SymFloat) -> Any:
    """What a number is in the example, without a guard. None if that depends on the data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def compiler_backend(name: Any) -> Callable[..., Callable[..., object]]:
    """The backend of `torch.compile` with this name. A function stands for itself."""
    return torch._dynamo.lookup_backend(name)


def operator_name(target: object) -> str | None:
    """A registered op's name, such as "isonorm::forward". None for anything else."""
    return target._schema.name if isinstance(target, torch._ops.OpOverload) else None


def operator_mutates(target: object) -> bool | None:
    """Whether a registered op writes to an argument. None for anything but such an op."""
    return target._schema.is_mutable if isinstance(target, torch._ops.OpOverload) else None
