"""The state of autograd and of activation checkpointing."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import _CheckpointFrame

forward_ad_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled


def in_backward() -> bool:
    """Whether backward is running on this thread, as when a checkpoint runs a forward again."""
    return not is_dynamo_compiling() and torch._C._current_graph_task_id() != -1


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which only prepares for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def function_output(result: Tensor) -> Tensor:
    """What the forward of an `autograd.Function` returns, if the compiler may trace it.

    torch 2.11 silently gives a zero gradient to a result that is also an intermediate, as it is
    after a `.to()` that had nothing to do. Inductor drops the copy.
    """
    return result.clone() if torch.compiler.is_compiling() else result


def inside_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running."""
    return not forward_ad_enabled() and not torch.is_inference_mode_enabled()


def saving_through_hooks() -> bool:
    """Whether an `autograd.Function`'s forward is running, and hooks will pack what it saves."""
    return inside_function_forward() and _top_saved_tensors_default_hooks(False) is not None


def open_checkpoint() -> _CheckpointFrame | None:
    """The record of the innermost non-reentrant checkpoint that is running its function, if any."""
    hooks = _top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return None
    held = [cell.cell_contents for cell in hooks[0].__closure__ or ()]
    return next((value for value in held if isinstance(value, _CheckpointFrame)), None)


def close_checkpoints(error: BaseException) -> None:
    """Close those that the error passed through. In torch 2.11 its traceback keeps them open."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            frame.clear()


def saved_count(checkpoint: _CheckpointFrame) -> int:
    return len(checkpoint.weak_holders)


def forget_saved(checkpoint: _CheckpointFrame, start: int) -> None:
    """As if the checkpoint's function had saved only its first `start` tensors."""
    del checkpoint.weak_holders[start:], checkpoint.x_metadatas[start:]
