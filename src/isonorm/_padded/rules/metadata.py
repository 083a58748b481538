"""Questions about a tensor, and the ways in which its values leave for Python."""

import math

import torch
from torch import Tensor

from isonorm._internals.operators import ALL_TRUE, IS_LEFT_ALIGNED, TENSOR_QUESTIONS

from ..calls import Function, effects_of, name_of, replaced, values_in
from ..context import current
from ..errors import NO_EXAMPLE, UNPAD, USE_EXACT, refuse
from ..executors.lining_up import like
from ..executors.loop import number_or_size, per_sample
from ..executors.stock import as_stock, is_stock
from ..expression import least, most
from ..layout import BATCH, padded_factors
from ..registry import composite, getters, setters
from ..size import Size, computed, total_of
from ..tensor import PaddedTensor, dims_of, unbatched
from ..views import before_write, stored

_PROPERTIES = """
    dtype device layout itemsize is_cpu is_cuda is_mps is_xpu is_xla is_meta is_nested is_sparse
    is_sparse_csr is_mkldnn
"""
_QUESTIONS = """
    element_size get_device is_floating_point is_complex is_signed is_conj is_neg is_inference
    is_pinned is_shared result_type record_stream __dir__
"""


@composite(_QUESTIONS, *getters(_PROPERTIES), *TENSOR_QUESTIONS)
def of_the_data(function: Function, *args: object, **kwargs: object) -> object:
    own_args, kwargs = replaced(lambda x: x._data if type(x) is PaddedTensor else x, args, kwargs)
    return function(*own_args, **kwargs)


@composite(*getters("is_quantized"), IS_LEFT_ALIGNED)
def never(function: Function, *args: object) -> bool:
    """With a mask that is left-aligned, `nn.TransformerEncoder` would hide from any subclass."""
    return False


@composite("share_memory")
def share_memory(function: Function, x: PaddedTensor) -> Tensor:
    function(x._data)
    return x


@composite("is_contiguous")
def is_contiguous(function: Function, x: PaddedTensor, **kwargs: object) -> bool:
    order = [axis.index for axis in padded_factors(x._layout.dims)]
    return order == sorted(order) and function(x._data, **kwargs)


@composite("numel nelement")
def numel(function: Function, input: PaddedTensor) -> int | Size:
    return math.prod(input.shape)


@composite("__len__")
def length(function: Function, x: PaddedTensor) -> int:
    if not x.dim():
        raise TypeError("len() of a 0-d tensor")
    return int(x.shape[0])


@composite("is_same_size")
def is_same_size(function: Function, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape


@composite("stride storage_offset data_ptr untyped_storage dim_order as_strided set resize")
@composite("resize_as", *getters("nbytes"), *setters("data"))
def of_the_storage(function: Function, x: PaddedTensor, *args: object, **kwargs: object) -> object:
    name, values = name_of(function), values_in(x, args)
    if name == "untyped_storage" and not is_stock(values):  # as an exporter asks
        refuse("a batch has no storage in the order of its shape", f"{UNPAD} And {NO_EXAMPLE}")
    if not is_stock(values) or any(type(y) is PaddedTensor and y._layout.axes for y in values):
        refuse(f"{name} depends on how each sample lies in memory", USE_EXACT)
    if effects_of(function).in_place:
        if type(x) is PaddedTensor:
            refuse(f"{name} would give a batch other memory", "Use its result instead.")
        before_write(x)
    return as_stock(function, (x, *args), kwargs)


@composite("item tolist numpy __array__ __dlpack__ __bool__ __int__ __float__ __index__ is_nonzero")
def to_python(function: Function, x: PaddedTensor, *args: object, **kwargs: object) -> object:
    name = name_of(function)
    if x._total is not None and x._batch.count > 1:
        if current.run is not None:
            if x._total.is_shared:
                refuse(f"{name} reads one number for all samples, from arithmetic on .numel()")
        elif name in ("item", "tolist"):
            return total_of(function(x._total.value))
        elif name != "__bool__":
            refuse(
                "a reduction to a single value has a value for each sample",
                "Use .item() for that of the whole batch, or .unpad() for each sample's.",
            )
    if is_stock([x]):
        return as_stock(function, (x, *args), kwargs)
    if name == "tolist" and x._layout.dims[:1] == ((BATCH,),) and not x._batch.is_traced:
        return [sample.tolist() for sample in unbatched(x)]
    if x._layout.axes or x._layout.width > 1 or name in ("numpy", "__array__", "__dlpack__"):
        if x._layout.axes or not bool((x._data == x._data[:1]).all()):
            refuse(f"{name} would drop the lengths", USE_EXACT)
        return function(x._data[0], *args, **kwargs)
    if x._batch.is_traced:
        refuse("it reads a tensor's values in Python")
    each = x._data.flatten().tolist()
    number = number_or_size(each)
    if name == "item" and type(number) in (int, float) and len(each) > 1:
        number = Size(tuple(each))  # equal by chance, and still each sample's own
    if name in ("item", "tolist"):
        for _ in range(x.dim() if name == "tolist" else 0):
            number = [number]
        return number
    if name in ("__bool__", "is_nonzero"):
        return bool(number)
    return float(number) if name == "__float__" else int(number)


@composite("__format__")
def formatted(function: Function, x: PaddedTensor, spec: str) -> str:
    return object.__format__(x, spec) if x._total is None else format(x._total.value, spec)


@composite(*ALL_TRUE)
def all_true(function: Function, x: PaddedTensor) -> Tensor:
    """torch asserts with this. What holds for the whole batch passes too."""
    passed = function(stored(x))
    return passed if x._total is None else passed | function(x._total.value)


@composite("equal allclose")
def equal(
    function: Function, input: Tensor, other: Tensor, *args: object, **kwargs: object
) -> bool:
    if is_stock([input, other]) and current.run is None:
        return as_stock(function, (input, other, *args), kwargs)
    batch = next(x for x in (input, other) if type(x) is PaddedTensor)
    pair: list[Tensor | None] = [input, other]
    for i, x in enumerate((input, other)):
        if type(x) is not PaddedTensor and x.dim() == batch.dim():
            pair[i] = like(x, dims_of(batch), batch._batch)
        if pair[i] is None or (type(x) is PaddedTensor and x._batch.count != batch._batch.count):
            return False
    each = per_sample(function, (*pair, *args), kwargs, None)
    return all(each.each) if type(each) is Size and current.run is None else bool(each)


_ON_SIZES: dict[Function, Function] = {
    torch.sym_sum: lambda *sizes: sum(sizes[0] if len(sizes) == 1 else sizes),
    torch.sym_max: lambda a, b: computed(most, a, b),
    torch.sym_min: lambda a, b: computed(least, a, b),
    torch.ops.aten.sym_size.int: lambda x, dim: x.shape[dim],
}


@composite(*_ON_SIZES)
def on_sizes(function: Function, *args: object) -> int | Size:
    """How a captured graph spells arithmetic on sizes."""
    return _ON_SIZES[function](*args)
