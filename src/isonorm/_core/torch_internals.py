"""Every private torch hook that isonorm relies on, so that an upgrade has one file to check.

Where a hook on the way to a kernel is missing, its stand-in chooses the slower and safer way.
"""

import contextlib
import functools
import inspect
import operator
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_C = torch._C
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
PLAIN = (Tensor, torch._subclasses.FakeTensor)  # a tensor without a subclass, also in a trace


def _hook(path: str, stand_in: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return stand_in


def _hooks(*paths: str) -> list[Any]:
    return [hook for hook in map(_hook, paths) if hook is not None]


def _has_address(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() is not None
    except RuntimeError:
        return False


func_transform_active = _hook("_C._are_functorch_transforms_active", lambda: True)
_dispatch_modes = _hook("_C._len_torch_dispatch_stack", lambda: 1)
_dispatch_mode = _hook("_C._get_dispatch_mode", lambda key: None)
_key_included = _hook("_C._dispatch_tls_is_dispatch_key_included", lambda key: exporting())
_has_storage = _hook("_C._has_storage", _has_address)
_is_lazy_zero = _hook("Tensor._is_zerotensor", lambda tensor: not tensor.data_ptr())
_is_wrapped = _hook("_C._functorch.is_functorch_wrapped_tensor", lambda tensor: False)
_has_kernel = _hook("_C._dispatch_has_kernel_for_dispatch_key", lambda name, key: False)
_TensorGuards = _hook("_C._dynamo.guards.TensorGuards")
_PRE_DISPATCH, _PROXY = _C.DispatchKey.PreDispatch, _C._TorchDispatchModeKey.PROXY


def transform_active() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return func_transform_active() or getattr(forward_ad, "_current_level", 0) >= 0


def is_watched() -> bool:
    """Whether a compiler, a dispatch mode or a transform must see what a call does."""
    return (
        is_dynamo_compiling()
        or _dispatch_modes() > 0
        or func_transform_active()
        or getattr(forward_ad, "_current_level", 0) >= 0
    )


def dispatch_mode_active() -> bool:
    """Whether something watches every op: a FLOP counter, selective checkpointing, a tracer."""
    return _dispatch_modes() > 0


class _Lowering(threading.local):
    """Set while a compiler's backend traces one of our calls, on stand-ins for plain tensors."""

    active = False


lowering = _Lowering()


def dispatch_modes_disabled() -> Any:
    """A context in which no dispatch mode sees the ops."""
    return torch.utils._python_dispatch._disable_current_modes()


def graph_being_recorded() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or `torch.export` is recording a graph."""
    return not lowering.active and (
        torch.jit.is_tracing()  # type: ignore[attr-defined]
        or _key_included(_PRE_DISPATCH)
        or (dispatch_mode_active() and _dispatch_mode(_PROXY) is not None)
    )


def guard_for(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether other tensors are like these, for a call that is not watched.

    It covers their types, shapes, strides, dtypes, devices and `requires_grad`, and autocast and
    tracers. The compiler's own guard takes a tenth of Python's time.
    """
    with contextlib.suppress(TypeError, AttributeError):
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    facts = _facts_of(tensors)
    return lambda *others: _facts_of(others) == facts


def _facts_of(tensors: tuple[Tensor, ...]) -> list[Any]:
    facts: list[Any] = [graph_being_recorded()]
    for t in tensors:
        if t.layout is torch.strided and not t.is_nested and has_own_memory(t):
            facts += type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()
            facts.append(t.is_cpu or torch.is_autocast_enabled(t.device.type))
    return facts


def is_plain(value: object) -> TypeGuard[Tensor]:
    return type(value) in PLAIN


def is_plain_type(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES or lowering.active


def is_jagged(value: Any) -> bool:
    return type(value).__name__ == "NestedTensor"


def is_dtensor(value: Any) -> bool:
    """It compares the type's name, because DTensor's package is slow to import."""
    return type(value).__name__ == "DTensor"


def is_pending(value: Any) -> bool:
    """Whether it stands for the result of an asynchronous collective."""
    return type(value).__name__ == "AsyncCollectiveTensor" and not is_dynamo_compiling()


def arrived(value: Any) -> Any:
    """A pending collective's result as a plain tensor, for the kernels. Others stay as they are."""
    return _Arrived.apply(value) if is_pending(value) else value


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Any) -> Tensor:
        return pending.wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def jagged_like(jagged: Any, values: Tensor) -> Tensor:
    """`values` with the ragged size of `jagged`, and the cached lengths that attention needs."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        jagged.offsets(),
        jagged_dim=ragged_dim(jagged),
        min_seqlen=jagged._maybe_min_seqlen,
        max_seqlen=jagged._maybe_max_seqlen,
    )


_graph_task = _hook("_C._current_graph_task_id", lambda: -1)


def in_backward() -> bool:
    """Whether autograd is at work on this thread, as when a checkpoint runs a forward again."""
    return not is_dynamo_compiling() and _graph_task() != -1


def has_own_memory(tensor: Tensor) -> bool:
    """False for the stand-ins that autograd passes as gradients: batched ones, and lazy zeros."""
    return _has_storage(tensor) and not _is_lazy_zero(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    """The values under the wrappers of `torch.func`. Under `vmap` they have extra dimensions."""
    while _is_wrapped(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def ignore_in_ddp(model: torch.nn.Module, names: list[str]) -> None:
    names = [*names, *(f".{name}" for name in names if "." not in name)]  # the reducer's spelling
    ignored = sorted({*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names})
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, ignored)


def ranks_of_fsdp1(wrapper: Any, name: str) -> list[int] | None:
    """The ranks of a `FullyShardedDataParallel`, if `name` is that of the module that it wraps."""
    if name != "_fsdp_wrapped_module":
        return None
    groups = wrapper.process_group, vars(wrapper).get("_inter_node_pg")
    return [
        r for g in groups if g is not None for r in torch.distributed.get_process_group_ranks(g)
    ]


def is_flattened(module: Any) -> bool:
    """Whether `FullyShardedDataParallel` has taken a module's weight."""
    weight = module._parameters.get("weight")
    return weight is None or getattr(weight, "_fsdp_flattened", False)


def optimizer_across_ranks(stepping: Any) -> tuple[str, Any] | None:
    """The name and the group of an optimizer that is about to broadcast or average parameters.

    `PostLocalSGDOptimizer` runs no hooks, so it shows only as the caller of the one that it wraps.
    """
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(stepping).__mro__):
        return "ZeroRedundancyOptimizer", stepping.process_group
    frame = None if is_dynamo_compiling() else inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == "PostLocalSGDOptimizer.step":
            return "PostLocalSGDOptimizer", frame.f_locals["self"].averager.process_group
        frame = frame.f_back
    return None


def checkpoint_name(model: torch.nn.Module, name: str) -> str:
    """A submodule's name in torch.distributed.checkpoint, which leaves out wrappers like DDP."""
    from torch.distributed.checkpoint.state_dict import _get_fqns  # slow to import

    (weight,) = _get_fqns(model, f"{name}.weight".lstrip("."))
    return weight.removesuffix("weight").rstrip(".")


def autocast_devices(operator: str) -> tuple[str, ...]:
    """The devices on which this version of torch has an autocast rule for one of its operators."""
    has_rule = functools.partial(_has_kernel, f"aten::{operator}")
    return tuple(device for device in ("cuda", "xpu") if has_rule(f"Autocast{device.upper()}"))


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


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which only prepares for `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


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


def version_holder(tensor: Any) -> Tensor:
    """A tensor that shares this one's version, and keeps none of its memory alive."""
    holder = tensor.detach()
    if is_dtensor(holder):
        holder._local_tensor = holder._local_tensor.new_empty(0)
    else:
        holder.data = holder.new_empty(0)
    return holder


# What torch's own layers, checkpointing and compiler ask of a tensor, none of which reads values.
TENSOR_QUESTIONS = _hooks(
    "Tensor._version.__get__",
    "Tensor._base.__get__",
    "Tensor._is_view",
    "Tensor._is_zerotensor",
    "_is_functional_tensor",
)
IS_LEFT_ALIGNED = _hooks("_nested_tensor_from_mask_left_aligned")
PACK_PADDED, PAD_PACKED = _hooks("_pack_padded_sequence"), _hooks("_pad_packed_sequence")
PAD_SEQUENCE = _hook("_C._nn.pad_sequence")
ALL_TRUE = _hooks("_is_all_true", "Tensor._is_all_true")  # how torch asserts about a tensor
is_alias: Callable[[Tensor, Tensor], bool] = _hook("_C._is_alias_of")
is_tracing: Callable[[], bool] = _C._is_tracing  # for torch.jit.trace
_storage_address = _hook("_C._storage_address")
forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled


def storage_id(tensor: Tensor) -> int:
    """The same for all views of some memory."""
    return _storage_address(tensor) if _has_storage(tensor) else id(tensor)


# The stack of torch function modes.
function_mode_active: Callable[[], bool] = _C._is_torch_function_mode_enabled
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack


def arguments_of(function: Any) -> list[tuple[str, bool]]:
    """For a registered op, each parameter's name and whether it is written."""
    arguments = function._schema.arguments if isinstance(function, torch._ops.OpOverload) else ()
    return [(a.name, bool(a.alias_info and a.alias_info.is_write)) for a in arguments]


def evaluated_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the cost of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@evaluated_while_compiling
def exporting() -> bool:
    """Called, and not traced: in torch 2.11 the compiler takes it for True in all compiled code."""
    return torch.compiler.is_exporting()


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without the cost of importing the compiler."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_traced = is_dynamo_compiling()
        return (torch.compiler.disable(function) if is_traced else function)(*args, **kwargs)

    return never_compiled_alone(call)  # type: ignore[return-value]


def never_compiled_alone(function: _Function) -> _Function:
    """The compiler may inline it. After a graph break it runs eagerly, with all that it calls."""
    with contextlib.suppress(AttributeError):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def saving_through_hooks() -> bool:
    """Whether an `autograd.Function`'s forward is running, and hooks will pack what it saves."""
    return (
        inside_function_forward()
        and _C._autograd._top_saved_tensors_default_hooks(False) is not None
    )


def is_plain_example(value: Any) -> bool:
    """Whether a traced value is an ordinary dense tensor, or the compiler's stand-in for one."""
    is_plain = type(value) in (*_PLAIN_TYPES, torch._subclasses.FakeTensor)
    return (
        is_plain
        and value.layout is torch.strided
        and not value.is_nested
        and not _is_wrapped(value)
    )


def compiler_backend(name: Any) -> Callable[..., Any]:
    """The backend of `torch.compile` with this name. A function stands for itself."""
    return torch._dynamo.lookup_backend(name)


def operator_name(target: Any) -> str | None:
    """A registered op's name, such as "isonorm::forward". None for anything else."""
    return target._schema.name if isinstance(target, torch._ops.OpOverload) else None


def operator_mutates(target: Any) -> bool | None:
    """Whether a registered op writes to an argument. None for anything but such an op."""
    return target._schema.is_mutable if isinstance(target, torch._ops.OpOverload) else None


# Calls that the compiler leaves in a graph, and that change neither a tensor nor a mode.
HARMLESS_CALLS = (
    *("_assert", "_assert_async", "_check", "_log_api_usage_once", "Size"),
    "_are_functorch_transforms_active",
)


# What a module keeps about the hooks that run when it is called.
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CALL_HOOK_OPTIONS = (
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"),
    *("_forward_hooks_always_called", "_is_full_backward_hook"),
)
_call_hooks_of = operator.attrgetter(*_CALL_HOOKS)
_has_global_hooks = _hook("nn.modules.module._has_any_global_hook", lambda: True)


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module runs any hook, its own or a global one."""
    return any(_call_hooks_of(module)) or bool(_has_global_hooks())


def share_call_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """The hooks' handles go on working, since they refer to the same dictionaries."""
    vars(target).update({name: vars(source)[name] for name in (*_CALL_HOOKS, *_CALL_HOOK_OPTIONS)})


def overrides_ignored() -> Any:
    """A context in which neither tensor subclasses nor modes see torch's functions."""
    return _C.DisableTorchFunction()


def without_storage(subclass: type, like: Tensor) -> Any:
    """A subclass's tensor with no storage. Every operator on it reaches `__torch_dispatch__`."""
    shape = [example_size(size) for size in like.shape]
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=like.dtype, device=like.device)


def inside_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def open_checkpoint() -> Any:
    """The record of the innermost non-reentrant checkpoint that is running its function, if any."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return None
    held = [cell.cell_contents for cell in hooks[0].__closure__ or ()]
    return next((value for value in held if hasattr(value, "recompute_fn")), None)


def close_checkpoints(error: BaseException) -> None:
    """Those that the error has left. torch 2.11 keeps them open for as long as their frames."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            frame.clear()


def saved_count(checkpoint: Any) -> int:
    return len(checkpoint.weak_holders)


def forget_saved(checkpoint: Any, start: int) -> None:
    """As if the checkpoint's function had saved only its first `start` tensors."""
    del checkpoint.weak_holders[start:], checkpoint.x_metadatas[start:]


def example_size(size: Any) -> int:
    """What a symbolic size is in the example, without fixing it to that."""
    return (size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)


def is_fixed(size: Any) -> bool:
    """Whether a size is a plain number, or a symbol that a trace has fixed to one."""
    return not isinstance(size, torch.SymInt) or size.node.expr.is_number
