"""Operations on each position by itself, with broadcasting, in place or not."""

import math
from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals

from ..context import under_exact
from ..errors import Refusal
from ..padding import Padding, identical, is_tracked
from ..registry import Function, key_of, name_of, named, new_key, parameters_of, rule
from ..tensor import (
    PaddedTensor,
    filled,
    has_zero_padding,
    mark,
    mask_of,
    plain,
    records_grad,
    wrap,
    wrap_view,
    zero_padding,
)
from .common import broadcast, covers, zero_padding_to

# A zero gradient stays zero on its way back through these, whatever the operands hold.
_SUMS = "add sub subtract rsub"
_SELECTIONS = """
    neg negative pos positive conj relu relu6 leaky_relu hardtanh threshold where masked_fill copy
    fill zero dropout dropout1d dropout2d dropout3d feature_dropout alpha_dropout
    feature_alpha_dropout clamp clip clamp_min clamp_max maximum minimum fmax fmin nan_to_num
    floor ceil round trunc fix sign eq ne lt le gt ge not_equal less less_equal greater
    greater_equal isclose isnan isinf isfinite isposinf isneginf signbit and or xor invert lshift
    rshift logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_not bitwise_left_shift bitwise_right_shift normal uniform exponential complex
"""
_PRODUCTS = "mul multiply"
_QUOTIENTS = "div divide true_divide truediv __rdiv__ floor_divide floordiv remainder fmod mod"
_ZERO_AT_ZERO = """
    abs absolute square sqrt sin sinh asin asinh arcsin arcsinh tan tanh atan atanh arctan arctanh
    expm1 log1p erf erfinv gelu silu mish elu selu celu rrelu hardswish hardshrink softshrink
    tanhshrink softsign frac sgn deg2rad rad2deg
"""
_OTHERS = """
    exp exp2 log log2 log10 logit logaddexp logaddexp2 xlogy xlog1py pow float_power rsqrt
    reciprocal cos cosh acos acosh arccos arccosh atan2 arctan2 hypot sinc erfc lgamma gammaln
    digamma i0 ndtr entr sigmoid expit logsigmoid hardsigmoid softplus lerp addcmul addcdiv copysign
    heaviside angle polar
"""

NAMES = " ".join([_SUMS, _SELECTIONS, _PRODUCTS, _QUOTIENTS, _ZERO_AT_ZERO, _OTHERS])


def _keys(names: str) -> frozenset[int]:
    return frozenset(new_key(function) for function in named(names))


_LINEAR = _keys(f"{_SUMS} {_SELECTIONS}")
_ADDS, _MULTIPLIES, _DIVIDES = _keys(_SUMS), _keys(_PRODUCTS), _keys(_QUOTIENTS)
_KEEPS_ZERO = _keys(f"{_ZERO_AT_ZERO} neg relu relu6 leaky_relu dropout dropout1d dropout2d")


@rule(NAMES)
def elementwise(function: Function, *args: Any, **kwargs: Any) -> Any:
    if not args and "input" in kwargs and function is not torch.where:
        args = (kwargs.pop("input"),)
    values = [*args, *kwargs.values()]
    operands = [value for value in values if isinstance(value, Tensor)]
    if function is torch.where and len(values) == 1:
        raise Refusal("it returns positions, which depend on the padded size")
    padding = shared_padding(operands)
    writes = is_in_place(function, args, kwargs)
    if padding is None:
        return function(*args, **kwargs)
    if writes:
        _prepare_target(args[0], padding)
    target = args[0] if writes else None

    given = values
    if key_of(function) in _DIVIDES:  # an integer division by the padding's zeros would raise
        values = [_nonzero_integers(value) if value is not target else value for value in values]
    if records_grad(*operands) and not _is_linear(function, values):
        values = [_safe_for_grad(function, v, values, padding) for v in values]
    stays_zeroed = _keeps_zero(function, values, padding)
    if target is not None and values[0] is given[0] and _may_overlap(target):
        values = [target.clone(), *values[1:]]

    if torch.compiler.is_compiling():  # it would dispatch Python's operators a second time
        values = [plain(value) for value in values]

    result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    if result is NotImplemented:
        return result
    if target is None:
        return wrap(result, padding, stays_zeroed)
    if result is not target:
        if _may_overlap(target):
            result, stays_zeroed = torch.where(padding.mask(target.device), result, target), False
        plain(target).copy_(result)  # the compiler forgets the class of a tensor that is written
    if not isinstance(target, PaddedTensor):
        target.__class__ = PaddedTensor
    return mark(target, padding, stays_zeroed)


def shared_padding(operands: list[Tensor]) -> Padding | None:
    first = operands[0]
    if isinstance(first, PaddedTensor) and all(
        x.dim() == 0 or (isinstance(x, PaddedTensor) and x._padding is first._padding)
        for x in operands
    ):
        return first._padding
    dims = broadcast(operands)
    for x in operands:  # sharing a Padding shares its mask
        if (
            isinstance(x, PaddedTensor)
            and x.dim() == len(dims)
            and all(identical(a, b) for a, b in zip(x._padding.dims, dims, strict=True))
        ):
            return x._padding
    return Padding(dims) if is_tracked(dims) else None


def is_in_place(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = name_of(function)
    if name.endswith("__"):
        return name.startswith("__i") and name != "__invert__"
    if len(args) > 1 and not isinstance(args[-1], Tensor):
        kwargs = dict(zip(parameters_of(function), args, strict=False)) | kwargs
    return name.endswith("_") or bool(kwargs.get("inplace"))


def _prepare_target(target: Tensor, padding: Padding) -> None:
    """A plain accumulator, as in `total = torch.zeros(x.shape); total += x`, becomes padded."""
    if isinstance(target, PaddedTensor):
        if not covers(target, padding) and _may_overlap(target):
            raise Refusal(
                "it writes into part of a tensor that is not padded wherever the values are",
                "Create the target with torch.zeros_like(x), or use the out-of-place form.",
            )
        return
    if (
        under_exact()
        or type(target) is not Tensor
        or _may_overlap(target)
        or torch_internals.is_view(target)
    ):
        raise Refusal(
            "it writes padded values into a plain tensor, which cannot carry their lengths",
            "Create the target with torch.zeros_like(x), or use the out-of-place form.",
        )


def _may_overlap(x: Tensor) -> bool:
    """Whether the padding of `x` may be valid in another tensor, as that of `y[:, :-1]` is in y."""
    if torch.compiler.is_compiling() or not torch_internals.has_own_memory(x):
        return True
    return x.nbytes != x.untyped_storage().nbytes()


def _nonzero_integers(value: Any) -> Any:
    if isinstance(value, PaddedTensor) and not (value.is_floating_point() or value.is_complex()):
        return wrap(filled(value, 1), value._padding)
    return value


def _is_scaling(function: Function, values: list[Any]) -> bool:
    """Whether it multiplies or divides a tensor by a harmless number."""
    if (
        len(values) != 2
        or name_of(function).startswith("__r")
        or not isinstance(values[1], int | float)
    ):
        return False
    scales = key_of(function) in _MULTIPLIES or key_of(function) in _DIVIDES
    return scales and not torch.compiler.is_compiling() and 0 < abs(values[1]) < math.inf


def _is_linear(function: Function, values: list[Any]) -> bool:
    return key_of(function) in _LINEAR or _is_scaling(function, values)


def _safe_for_grad(function: Function, x: Any, values: list[Any], padding: Padding) -> Any:
    """An operand whose gradient takes nothing from the padding, however the function behaves."""
    if not isinstance(x, Tensor) or not padding.padded:
        return x
    if covers(x, padding) or not x.requires_grad:
        return zero_padding(x)
    # The gradient of a broadcast operand is summed over the padding too. In a product with
    # zeroed tensors those terms are 0 · 0; anywhere else they may be NaN.
    others = [v for v in values if isinstance(v, Tensor) and v is not x]
    if key_of(function) in _MULTIPLIES and all(covers(other, padding) for other in others):
        return zero_padding(x)
    if x.dim() == 0:  # once broadcast, it would have a say in the result's dtype
        x = x.to(others[0].device, torch.result_type(x, others[0]))
    return zero_padding_to(x, padding)


def _keeps_zero(function: Function, values: list[Any], padding: Padding) -> bool:
    if not values or not has_zero_padding(values[0]) or not covers(values[0], padding):
        return False
    if key_of(function) in _KEEPS_ZERO or _is_scaling(function, values):
        return not any(isinstance(value, Tensor) for value in values[1:])
    return (
        (key_of(function) in _ADDS or key_of(function) in _MULTIPLIES)
        and len(values) == 2
        and has_zero_padding(values[1])
        and covers(values[1], padding)
    )


@rule("bernoulli")
def bernoulli(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if function is Tensor.bernoulli_:
        return elementwise(Tensor.copy_, input, function(torch.empty_like(input), *args, **kwargs))
    # torch checks that the probabilities lie between 0 and 1, in the padding too.
    return elementwise(function, zero_padding(input), *args, **kwargs)


@rule(torch.broadcast_tensors)
def broadcast_tensors(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    dims = broadcast(tensors)
    return tuple(wrap_view(result, dims) for result in function(*tensors))


@rule("allclose equal")
def all_equal(function: Function, input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    exact = name_of(function) == "equal"
    if exact and input.shape != other.shape:
        return False
    close = elementwise(torch.eq if exact else torch.isclose, input, other, *args, **kwargs)
    return bool((close | ~mask_of(close)).all() if isinstance(close, PaddedTensor) else close.all())
