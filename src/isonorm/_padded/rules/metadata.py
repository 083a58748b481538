"""Questions about a tensor, casts, copies, and new tensors that are modelled on one."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals

from .. import callers
from ..errors import PaddingError, Refusal
from ..registry import Function, rule
from ..tensor import PaddedTensor, has_zero_padding, like, padding_of, plain, wrap

_PROPERTIES = """
    shape ndim dtype device layout itemsize nbytes requires_grad is_leaf grad_fn retains_grad
    grad_dtype is_cpu is_cuda is_mps is_xpu is_xla is_meta is_nested is_sparse
    is_sparse_csr is_mkldnn
"""
_QUESTIONS = """
    size dim ndimension numel nelement __len__ stride storage_offset element_size dim_order data_ptr
    untyped_storage get_device is_contiguous is_floating_point is_complex is_signed is_conj is_neg
    is_inference is_pinned is_shared is_same_size result_type __dir__
"""
_SETTINGS = "requires_grad share_memory record_stream"
_FACTORIES = "new new_empty new_zeros new_ones new_full"


def getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


@rule(_QUESTIONS, _SETTINGS, *getters(_PROPERTIES), Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
@rule(*torch_internals.TENSOR_QUESTIONS)
def untouched(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@rule(*getters("is_quantized"))
def is_quantized(function: Function, input: Tensor) -> bool:
    """Each exporter asks this of its example, and would then trace it as a plain tensor."""
    if (
        not torch.compiler.is_dynamo_compiling()
        and callers.is_exporter()
        and not torch_internals.is_fake(input)
    ):
        raise PaddingError(
            "a graph cannot take a PaddedTensor, and would compute with its padding. Export "
            "isonorm.exportable(model, dim=...) on the example (batch.filled(), batch.lengths)."
        )
    return function(input)


@rule(_FACTORIES, Tensor.new_tensor)
def factory(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = function(input, *args, **kwargs)
    return like(args[0], result) if args and isinstance(args[0], PaddedTensor) else result


@rule("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def same_positions(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return like(input, function(input, *args, **kwargs))


@rule("to type type_as cpu cuda xpu pin_memory contiguous clone resolve_conj resolve_neg")
@rule("float double half bfloat16 cfloat cdouble long int short char byte bool")
def cast(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = function(input, *args, **kwargs)
    if isinstance(input, PaddedTensor) and isinstance(result, Tensor):
        return like(input, result, keeps_zero=True)
    return result


@rule("detach")
def detach(function: Function, input: Tensor) -> Tensor:
    return like(input, function(input), keeps_zero=True)


@rule(*getters("data"))
def data(function: Function, input: Tensor) -> Tensor:
    # Unlike torch's `.data`, this alias counts its writes, which `has_zero_padding` must notice.
    return wrap(input.detach(), padding_of(input), has_zero_padding(input))


@rule(Tensor.as_subclass)
def as_subclass(function: Function, input: Tensor, cls: type) -> Tensor:
    return function(plain(input), cls)


@rule(Tensor.tolist, Tensor.numpy, Tensor.item, Tensor.__array__, Tensor.__dlpack__)
@rule(Tensor.__bool__, Tensor.__int__, Tensor.__float__, torch.is_nonzero)
def leaving(function: Function, *args: Any, **kwargs: Any) -> None:
    raise Refusal("it would drop the lengths", "Call .unpad() or .filled() first.")
