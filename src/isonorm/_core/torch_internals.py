"""Every private torch hook that isonorm relies on, so that an upgrade has one file to check."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C = torch._C
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def transform_active() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def func_transform_active() -> bool:
    return _C._are_functorch_transforms_active()


def dispatch_mode_active() -> bool:
    """Whether something watches every op: a FLOP counter, selective checkpointing, a tracer."""
    return _C._len_torch_dispatch_stack() > 0


def graph_being_recorded() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or `torch.export` is recording a graph."""
    return (
        _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (
            dispatch_mode_active()
            and _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
        )
    )


def is_ordinary_eager(*tensors: Tensor | None) -> bool:
    """None of the above, and plain tensors with their own memory: the usual case, in one call."""
    if (
        _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and not (type(tensor) in _PLAIN_TYPES and _C._has_storage(tensor)):
            return False
    return not _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def is_plain_type(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES


def has_own_memory(tensor: Tensor) -> bool:
    """False for the stand-ins that autograd passes as gradients: batched ones, and lazy zeros."""
    return _C._has_storage(tensor) and not tensor._is_zerotensor()


def unwrapped(tensor: Tensor) -> Tensor:
    """The values under the wrappers of `torch.func`. Under `vmap` they have extra dimensions."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def inside_backward() -> bool:
    return _C._current_graph_task_id() != -1


def ignore_in_ddp(model: torch.nn.Module, names: list[str]) -> None:
    names = [*names, *(f".{name}" for name in names if "." not in name)]  # the reducer's spelling
    ignored = sorted({*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names})
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, ignored)


def checkpoint_name(model: torch.nn.Module, name: str) -> str:
    """A submodule's name in torch.distributed.checkpoint, which leaves out wrappers like DDP."""
    from torch.distributed.checkpoint.state_dict import _get_fqns  # slow to import

    (weight,) = _get_fqns(model, f"{name}.weight".lstrip("."))
    return weight.removesuffix("weight").rstrip(".")


def autocast_devices(operator: str) -> tuple[str, ...]:
    """The devices on which this version of torch has an autocast rule for one of its operators."""
    has_rule = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, f"aten::{operator}")
    return tuple(device for device in ("cuda", "xpu") if has_rule(f"Autocast{device.upper()}"))


def assert_async(condition: Tensor, message: str) -> None:
    """Fail on the device, without waiting for it."""
    torch._assert_async(condition, message)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which only prepares for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def function_output(result: Tensor) -> Tensor:
    """What the forward of an `autograd.Function` returns, if the compiler may trace it.

    torch 2.11 silently gives a zero gradient to a result that is also an intermediate, as it is
    after a `.to()` that had nothing to do. Inductor drops the copy.
    """
    return result.clone() if torch.compiler.is_compiling() else result


def subclasses_ignored() -> Any:
    """A context in which torch's functions treat tensor subclasses as plain tensors."""
    return _C.DisableTorchFunctionSubclass()


def version(tensor: Tensor) -> int:
    """How often the tensor, or any view of its memory, has been written in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


# What torch's own layers, checkpointing and compiler ask of a tensor, none of which reads values.
TENSOR_QUESTIONS = (
    Tensor._version.__get__,  # type: ignore[attr-defined]
    Tensor._base.__get__,  # type: ignore[union-attr]
    Tensor._is_view,
    Tensor._is_zerotensor,
    torch._is_functional_tensor,
    torch._nested_tensor_from_mask_left_aligned,
)
ALL_TRUE = torch._is_all_true  # how `torch.distributions` validates its arguments
# What `torch.compile` makes of `F.pad` and `torch.split`.
NATIVE_PAD, NATIVE_SPLIT = _C._nn.pad, _C._VariableFunctions.split  # type: ignore[attr-defined]


def evaluated_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the cost of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@evaluated_while_compiling
def exporting() -> bool:
    """Called, and not traced: in torch 2.11 the compiler takes it for True in all compiled code."""
    return torch.compiler.is_exporting()


def never_compiled_alone(function: _Function) -> _Function:
    """The compiler may inline it. After a graph break it runs eagerly, with all that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@evaluated_while_compiling
def admit_to_compiled_graphs(subclass: type) -> bool:
    """Let a graph take this subclass as an input, as it must after a graph break.

    A graph's first run is watched by a lint for custom ops. It leaves any type that it does not
    list to that type's `__torch_dispatch__`, and fails if there is none.
    """
    from torch._functorch._aot_autograd import runtime_wrappers

    handled = getattr(runtime_wrappers, "HANDLED_TYPES", (subclass,))
    if subclass not in handled:
        runtime_wrappers.HANDLED_TYPES = (*handled, subclass)  # type: ignore[attr-defined,assignment]
    return True


def saving_through_hooks() -> bool:
    """Whether an `autograd.Function`'s forward is running, and hooks will pack what it saves."""
    return (
        not _C._is_fwd_grad_enabled()
        and not torch.is_inference_mode_enabled()
        and _C._autograd._top_saved_tensors_default_hooks(False) is not None
    )
