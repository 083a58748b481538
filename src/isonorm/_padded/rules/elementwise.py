"""Operations on each position by itself, with broadcasting, in place or not."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.devices import sent

from ..calls import Function, effects_of, replaced, values_in, with_values
from ..plans import Composite, Description, Operand, RuleContext, Var
from ..registry import composite, getters, rule
from ..size import Size
from ..tensor import PaddedTensor
from .labels import along, broadcasting, labels_of, unary

# These take a tensor wherever they take a number.
_BINARY = """
    add sub subtract rsub mul multiply div divide true_divide truediv __rdiv__ floor_divide
    floordiv remainder fmod mod pow eq ne lt le gt ge not_equal less less_equal greater
    greater_equal maximum minimum
"""
# These cast their tensors to a common dtype.
_PROMOTING = """
    where clamp clip clamp_min clamp_max fmax fmin and or xor lshift rshift logical_and logical_or
    logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift logaddexp
    logaddexp2 xlogy xlog1py atan2 arctan2 hypot lerp addcmul addcdiv copysign
"""
_OTHERS = """
    neg negative pos positive conj relu relu6 leaky_relu hardtanh threshold masked_fill copy fill
    zero dropout alpha_dropout nan_to_num floor ceil round trunc fix sign isclose isnan isinf
    isfinite isposinf isneginf signbit invert logical_not bitwise_not uniform exponential bernoulli
    complex abs absolute square sqrt sin sinh asin asinh arcsin arcsinh tan tanh atan atanh arctan
    arctanh expm1 log1p erf erfinv gelu silu mish elu selu celu rrelu hardswish hardshrink
    softshrink tanhshrink softsign frac sgn deg2rad rad2deg exp exp2 log log2 log10 logit
    float_power rsqrt reciprocal cos cosh acos acosh arccos arccosh sinc erfc lgamma gammaln digamma
    i0 ndtr entr sigmoid expit logsigmoid hardsigmoid softplus heaviside angle polar
"""
_COPIES = """
    float double half bfloat16 cfloat cdouble long int short char byte bool cpu cuda xpu pin_memory
    clone detach resolve_conj resolve_neg empty_like zeros_like ones_like full_like rand_like
    randn_like randint_like
"""
_ACTIVATIONS = {"relu", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "tanh", "sigmoid"}
NAMES = f"{_BINARY} {_PROMOTING} {_OTHERS}"


@rule(_OTHERS, _COPIES, Tensor.normal_, torch.real, torch.imag, *getters("real imag data"))
def elementwise(call: RuleContext, *args: object, **kwargs: object) -> Description:
    if "memory_format" in kwargs and call.operands[0].is_stacked:  # whose data has another rank
        return None
    takes_one_value = call.name in ("masked_fill", "masked_fill_", "fill", "fill_")
    if takes_one_value and _scalar_kind(kwargs.get("value", call.operands[-1])):
        return None
    is_activation = call.name in _ACTIVATIONS and not kwargs.get("inplace")
    return broadcasting(call.operands, is_activation=is_activation)


@rule(_PROMOTING)
def promoted(call: RuleContext, *args: object, **kwargs: object) -> Description:
    """A sample's 0-d tensor promotes as one, though the packed data has dimensions."""
    if call.name == "where" and len(args) + len(kwargs) == 1:  # which is `nonzero`
        return None
    operands = call.operands
    slots = {x.slot for x in operands if _scalar_kind(x)}
    if len(operands) == 1 or not slots:
        return broadcasting(operands)

    def promoting(function: Function, *args: object, **kwargs: object) -> Tensor:
        values = values_in(args, [*kwargs.values()])
        dtype = _result_type(values, [x.rank for x in operands])
        for slot in slots - {0} if effects_of(function).in_place else slots:
            if values[slot].dtype != torch.bool:  # which may be a mask
                values[slot] = values[slot].to(dtype)
        cast_args, cast_kwargs = with_values(args, kwargs, values)
        return function(*cast_args, **cast_kwargs)

    return broadcasting(operands, call=promoting)


def _result_type(tensors: Sequence[Tensor], ranks: Sequence[int]) -> torch.dtype:
    """`torch.result_type` of any number of tensors, if they had these ranks."""
    dtypes = {(): torch.bool, (0,): torch.bool}
    for x, rank in zip(tensors, ranks, strict=True):
        shape = (0,) if rank else ()
        dtypes[shape] = torch.promote_types(dtypes[shape], x.dtype)
    examples = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in dtypes.items()]
    return torch.result_type(*examples)


@rule(_BINARY, sizes=True)
def binary(call: RuleContext, *args: object, **kwargs: object) -> Description:
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Operand | Var)]
    if any(isinstance(x, Var) and x.includes_batch for x in operands):
        return Composite(_with_batch_totals)
    if not call.operands:
        return None
    kinds = [_scalar_kind(x) for x in args[:2]]
    if not any(map(_scalar_kind, operands)):
        return broadcasting(operands)
    if len(kinds) < 2 or any(map(_scalar_kind, [*args[2:], *kwargs.values()])):
        return None
    # torch rounds a scalar to the other operand's 16 bits, unless it is a factor or a divisor, or
    # on a GPU a term of a sum.
    is_sum = "add" in call.name or "sub" in call.name
    is_scaling = ("mul" in call.name or "div" in call.name) and call.name != "__rfloordiv__"

    def promoting(function: Function, a: Any, b: Any, *args: object, **kwargs: object) -> Tensor:
        """Promote types as for a number or a 0-d tensor, though the packed data has dimensions."""
        examples = [
            x if kind is None else x.new_empty(()) if kind is Tensor else x.new_zeros(()).tolist()
            for x, kind in zip((a, b), kinds, strict=True)
        ]
        dtype = torch.result_type(*examples)
        is_widened = dtype in (torch.float16, torch.bfloat16) and (
            is_scaling or (is_sum and not all(getattr(x, "is_cpu", True) for x in (a, b)))
        )
        wide = torch.float32 if is_widened else dtype
        is_written = effects_of(function).in_place
        if kinds[0] is not None and a.dtype != dtype and not is_written:
            a = a.to(wide if kinds[0] is Size else dtype)
        if kinds[1] is not None and (b.dtype != dtype or kinds[1] is Size):
            b = b.to(wide)
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_cpu != b.is_cpu:
            # Alone, a number or a 0-d tensor on the host meets a tensor on any device.
            if a.is_cpu and kinds[0] is not None and not is_written:
                a = sent(a, b.device)
            elif b.is_cpu and kinds[1] is not None:
                b = sent(b, a.device)
        result = function(a, b, *args, **kwargs)
        return result.to(dtype) if result.dtype == wide != dtype and not is_written else result

    return broadcasting(operands, call=promoting)


def _scalar_kind(x: object) -> type | None:
    """For one value per sample: `Tensor` if alone it is a 0-d tensor, and `Size` if a number."""
    if isinstance(x, Operand):
        return Tensor if x.layout is not None and x.rank == 0 else None
    return Size if isinstance(x, Var) else None


def _with_batch_totals(function: Function, *args: object, **kwargs: object) -> object:
    """N·T has the batch size in it, and so counts the positions of all samples."""
    own = replaced(lambda x: x.value() if type(x) is Size and x.includes_batch else x, args, kwargs)
    return function(*own[0], **own[1])


@rule("to type type_as")
def cast(call: RuleContext, *args: object, **kwargs: object) -> Description:
    if any(x.layout is not None for x in call.operands[1:]):
        return Composite(_cast_like_data)
    return elementwise(RuleContext(call.name, call.count, call.operands[:1]), *args, **kwargs)


def _cast_like_data(function: Function, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """In `x.to(batch)`, only the dtype and the device of the batch matter."""
    own, kwargs = replaced(lambda y: y._data if type(y) is PaddedTensor else y, args, kwargs)
    return function(x, *own, **kwargs)


@rule("contiguous")
def contiguous(input: Operand, **kwargs: object) -> Description:
    if input.has_swapped_axes:  # a sample alone is copied, though the data may be contiguous
        return broadcasting([input], call=lambda _, x, **options: x.contiguous(**options).clone())
    if "memory_format" in kwargs and input.is_stacked:
        return None
    return broadcasting([input], may_copy=True)


@composite("broadcast_tensors")
def broadcast_tensors(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    frame = functools.reduce(operator.or_, [torch.empty_like(x, dtype=torch.bool) for x in tensors])
    return tuple(x.expand_as(frame) for x in tensors)


@rule(F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout)
def channel_dropout(
    call: RuleContext, input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Description:
    if not training or p == 0:
        return broadcasting([input])
    is_batched = call.name[-2:] not in ("1d", "3d") or input.rank == int(call.name[-2]) + 2
    return along(input, labels_of(input)[1 + is_batched :], fill=0)


@rule("prelu")
def prelu(input: Operand, weight: Operand) -> Description:
    return along(input, labels_of(input)[1:2] if weight.width > 1 else [])


@rule("bucketize isin")
def look_up(input: Operand | float, *_: object, **__: object) -> Description:
    return broadcasting([input]) if isinstance(input, Operand) else None


@rule("view_as_real")
def view_as_real(input: Operand) -> Description:
    return unary(input, [*labels_of(input), None])


@rule("view_as_complex")
def view_as_complex(input: Operand) -> Description:
    return unary(input, labels_of(input)[:-1])
