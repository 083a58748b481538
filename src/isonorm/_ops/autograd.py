"""What the families' backward passes share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals
from isonorm._core.statistics import computed_dtype

from .routing import Route


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def kernel_can_run_backward(grad: Tensor, as_op: bool) -> bool:
    """A kernel's result is a constant to autograd, so it must not be differentiated again."""
    if torch.is_grad_enabled() or torch_internals.transform_active():
        return False
    if as_op or torch.compiler.is_dynamo_compiling():
        return True
    return torch_internals.is_plain_type(grad) and torch_internals.has_own_memory(grad)


def backward_route(forward: Route | None, grad: Tensor) -> Route | None:
    """For a backward in stages: where its forward ran, if a kernel can take this gradient."""
    return forward if forward is not None and kernel_can_run_backward(grad, forward.as_op) else None


def backward_as_op(as_op: bool) -> bool:
    """Compiled autograd, or a dispatch mode, may watch a backward whose forward ran unwatched."""
    return as_op or torch.compiler.is_dynamo_compiling() or torch_internals.dispatch_mode_active()


def differentiable(
    name: str,
    forward: Callable[..., Tensor],
    save: Callable[..., None],
    gradients: Callable[..., Any],
) -> tuple[Callable[..., Tensor], Any]:
    """A kernel call with an output like its first input, as an eager function and as an op.

    Both use `save(ctx, inputs, output)` and `gradients(ctx, grad, as_op)`.
    """

    def run(ctx: Any, *inputs: Any) -> Tensor:
        output = forward(*inputs)
        save(ctx, inputs, output)
        return output

    def backward(ctx: Any, grad: Tensor) -> Any:
        return gradients(ctx, grad, False)

    methods = {"forward": staticmethod(run), "backward": staticmethod(backward)}
    function = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    op = torch.library.custom_op(f"isonorm::{name}", forward, mutates_args=())
    op.register_fake(lambda x, *_: torch.empty_like(x))
    op.register_autograd(lambda ctx, grad: gradients(ctx, grad, True), setup_context=save)
    return torch_internals.direct_apply(function), op


def differentiate(
    reference: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grad: Tensor,
) -> list[Tensor | None]:
    """The gradients of `reference(*inputs)`, themselves differentiable if grad mode is on."""
    if torch_internals.func_transform_active():
        return _differentiate_under_transform(reference, inputs, needed, grad)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases: if one input was computed from another, that path is not ours to follow.
        aliases = [
            tensor.view_as(tensor).requires_grad_() if need and tensor is not None else tensor
            for tensor, need in zip(inputs, needed, strict=True)
        ]
        wanted = [a for a, need in zip(aliases, needed, strict=True) if need and a is not None]
        output = reference(*aliases)
    grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph))
    return [next(grads) if need else None for need in needed]


def _differentiate_under_transform(
    reference: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grad: Tensor,
) -> list[Tensor | None]:
    """For `vmap` or `jvp` over `autograd.grad`. This way fails under checkpointing's hooks."""

    def of_wanted(wanted: dict[int, Tensor]) -> Tensor:
        return reference(*(wanted.get(i, tensor) for i, tensor in enumerate(inputs)))

    wanted = {i: tensor for i, tensor in enumerate(inputs) if needed[i]}
    (grads,) = torch.func.vjp(of_wanted, wanted)[1](grad)
    return [grads.get(i) for i in range(len(inputs))]


def new_parameter_gradients(x: Tensor, size: int) -> list[Tensor]:
    """Zeros for the gradients of weight and bias, as kernels return them."""
    return [x.new_zeros(size, dtype=computed_dtype(x.dtype)) for _ in range(2)]


def shaped(flat: Tensor, shape: torch.Size) -> Tensor:
    return flat if len(shape) == 1 else flat.view(shape)
