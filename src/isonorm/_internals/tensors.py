"""A tensor's type, storage and version."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch._C import _functorch, _has_storage
from torch.compiler import is_dynamo_compiling

from .compiler import example_size
from .modes import lowering

PLAIN = (Tensor, torch._subclasses.FakeTensor)  # a tensor without a subclass, also in a trace
_WITH_PARAMETERS = (Tensor, torch.nn.Parameter)
is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


def is_plain(value: object) -> TypeGuard[Tensor]:
    return type(value) in PLAIN


def suits_kernels(tensor: Tensor) -> bool:
    """Whether it is a `Tensor` or a `Parameter` and no subclass, or a backend is tracing it."""
    return type(tensor) in _WITH_PARAMETERS or lowering.active


def is_plain_example(value: object) -> TypeGuard[Tensor]:
    """Whether a traced value is an ordinary dense tensor, or a `FakeTensor` for one."""
    return (
        isinstance(value, Tensor)
        and type(value) in (*PLAIN, torch.nn.Parameter)
        and value.layout is torch.strided
        and not value.is_nested
        and not _functorch.is_functorch_wrapped_tensor(value)
    )


def is_jagged(value: object) -> bool:
    return type(value).__name__ == "NestedTensor"


def is_dtensor(value: object) -> bool:
    """It compares the type's name, because DTensor's package is slow to import."""
    return type(value).__name__ == "DTensor"


def is_pending(value: object) -> bool:
    """Whether it stands for the result of an asynchronous collective."""
    return type(value).__name__ == "AsyncCollectiveTensor" and not is_dynamo_compiling()


def waited_for(value: Any) -> Any:
    """A pending collective's result as a plain tensor, for the kernels. Others stay as they are."""
    return _Arrived.apply(value) if is_pending(value) else value


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, pending: Any) -> Tensor:
        return pending.wait().detach()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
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


def guard_for(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether other tensors are like these, for a call that is not watched.

    It covers their types, shapes, strides, dtypes, devices and `requires_grad`, and autocast and
    tracers. The compiler's own guard takes a tenth of Python's time.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_storage(tensor: Tensor) -> bool:
    """False for the gradients without storage that autograd passes: batched ones and zeros."""
    return _has_storage(tensor) and not tensor._is_zerotensor()


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one storage."""
    return torch._C._storage_address(tensor) if _has_storage(tensor) else id(tensor)  # type: ignore[attr-defined]


def unwrapped(tensor: Tensor) -> Tensor:
    """The values under the wrappers of `torch.func`. Under `vmap` they have extra dimensions."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def version(tensor: Tensor) -> int:
    """How often the tensor, or any view of it, has been written in place."""
    return tensor._version


def version_holder(tensor: Any) -> Tensor:
    """A tensor that shares this one's version, and does not keep its storage alive."""
    holder = tensor.detach()
    if is_dtensor(holder):
        holder._local_tensor = holder._local_tensor.new_empty(0)
    else:
        holder.data = holder.new_empty(0)
    return holder


def without_storage(subclass: type, like: Tensor) -> Any:
    """A subclass's tensor with no storage. Every operator on it reaches `__torch_dispatch__`."""
    shape = [example_size(size) for size in like.shape]
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=like.dtype, device=like.device)
