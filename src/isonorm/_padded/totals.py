"""Reductions to a single value, such as `x.max()` or `error.square().mean()`.

When one meets the batch again, as in `x / x.max()`, it is each sample's own. But a hand-written
loss or metric is the same call. So it also keeps the value for the whole batch, through all that is
computed from such values alone, and that is what `backward()` and, after the model, `item()` get.
"""

from torch import Tensor

from isonorm._internals.operators import ALL_TRUE
from isonorm._internals.tensors import PLAIN

from .batch import Batch
from .calls import Arguments, Function, Keywords, Values, name_of, replaced, written_by
from .context import current
from .errors import refuse
from .plans import Step
from .size import Count, FloatTotal, IntTotal, Size, without_batch_size
from .tensor import PaddedTensor, Total, described, from_data

# These ask about the tensor itself, or their rules handle totals.
_NEED_NO_TOTAL = {
    *("backward", "grad", "item", "tolist", "numpy", "__array__", "__bool__", "__float__"),
    *("__int__", "__index__", "__format__", ALL_TRUE[0].__name__, "register_hook", "retain_grad"),
    *("requires_grad", "requires_grad_"),
}
# These take sizes. To any other function, `x.numel()` is the sample's own, like the value it meets.
_SHAPING = ("expand", "broadcast", "repeat", "tile", "view", "reshape", "flatten", "new")


def _whole(x: object) -> object:
    """The value for the whole batch. That of a size is its mean."""
    if type(x) is Size:
        if x.includes_batch or x.is_uniform:
            return x.value()
        return x.tensor().double().mean() if x.is_traced else sum(x.each) / len(x.each)
    return x._total.value if type(x) is PaddedTensor and x._total else x


def has_number_of_batch(args: Arguments, kwargs: Keywords) -> bool:
    return any(type(x) in (FloatTotal, IntTotal) for x in (*args, *kwargs.values()))


def shared(value: Tensor, samples: Batch) -> PaddedTensor:
    """A total of which the samples have no values of their own."""
    layout, batch = described([(n,) for n in value.shape], samples)
    result = from_data(value.expand(batch.total, *value.shape), layout, batch)
    result._total = Total(value, False, True)
    return result


def with_totals(step: Step) -> Step:
    """For a call whose tensors are plain, or have one value for each sample."""

    def run(function: Function, args: Arguments, kwargs: Keywords, values: Values) -> object:
        tensors = [x for x in values if type(x) is PaddedTensor]
        written = written_by(function, args, kwargs)
        totals = [x._total for x in tensors if x._total is not None]
        if len(totals) < len(tensors) or name_of(function) in _NEED_NO_TOTAL:
            for x in written:
                vars(x).pop("_total", None)
            return step(function, args, kwargs, values)
        whole_args, whole_kwargs = replaced(_whole, args, kwargs)
        if current.run is None and any(type(x) is not PaddedTensor for x in written):
            return function(*whole_args, **whole_kwargs)  # as a loop adds up its losses
        is_flat = all(x.was_flat for x in totals)
        if is_flat and "div" in name_of(function) and type(args[0]) in PLAIN and args[0].dim():
            # As a sum over all tokens is divided by their number, `mask.flatten().sum()`.
            return function(*whole_args, **whole_kwargs)
        if any(x.is_shared for x in totals) or has_number_of_batch(args, kwargs):
            found = function(*whole_args, **whole_kwargs)
            if type(found) not in PLAIN:
                return found
            for x in written:
                x._total = Total(found, False, True)
            return written[0] if written else shared(found, tensors[0]._batch)

        # Otherwise the call runs twice: on the samples' values, without totals, and on the totals.
        bare = {id(x): from_data(x._data, x._layout, x._batch) for x in tensors}
        takes_sizes = any(word in name_of(function) for word in _SHAPING)

        def per_sample(x: object) -> object:
            is_number = type(x) is Count or type(x) is Size
            return without_batch_size(x) if is_number and not takes_sizes else bare.get(id(x), x)

        result = PaddedTensor.__torch_function__(function, (), *replaced(per_sample, args, kwargs))
        if type(result) is not PaddedTensor or not result._layout.is_stacked:
            return result
        whole: Tensor = function(*whole_args, **whole_kwargs)
        result = next((x for x in tensors if bare[id(x)] is result), result)
        result._total = Total(whole, is_flat)
        return result

    return run


def refusing_shared(step: Step, has_number: bool) -> Step:
    """For a call in which a number of the whole batch's, or a `shared` total, may meet a batch."""

    def run(function: Function, args: Arguments, kwargs: Keywords, values: Values) -> object:
        totals = [x._total for x in values if type(x) is PaddedTensor]
        if None in totals and (has_number or any(x and x.is_shared for x in totals)):
            refuse(
                f"{name_of(function)} combines a batch with one number for all samples, from "
                ".item() or from arithmetic on .numel()",
                "For each sample's own value, leave out .item(), or count with "
                "x.shape[1:].numel(). For the batch's, name the batch "
                "dimension in the reduction, as in x.flatten().mean(0).",
            )
        return step(function, args, kwargs, values)

    return run
