"""A model under `torch.export`, whose graph checks the assumptions that it was traced with."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from isonorm._core.errors import ArgumentError
from isonorm._core.values import zero_or_error
from isonorm._internals.compiler import exporting
from isonorm._internals.modes import graph_being_recorded
from isonorm._internals.operators import assert_async

from .batching import as_padded
from .context import Run, running_in
from .errors import PaddingError
from .tensor import PaddedTensor
from .traced import Trace

_FIX = "Rewrite that code with tensors, or export the model for one sample at a time."
_OTHER_LENGTHS = (
    "this graph was not traced for these lengths or this mask. A sample is too short or too long "
    "for a layer, takes another branch than the example, or must be padded on the right."
)


def refuse_strict_export() -> None:
    if torch.compiler.is_dynamo_compiling() and exporting():
        raise ArgumentError("an exact model needs torch.export's default mode: got strict=True.")


def exportable(model: nn.Module, *, dim: int | Sequence[int]) -> nn.Module:
    """Wrap a model so that `torch.export` and `torch.onnx.export` give graphs that ignore padding.

    The wrapper takes `(tensor, lengths)`, as `as_padded` does, and returns the model's outputs with
    each padded one as a pair `(filled tensor, lengths)`. The batch size and the padded sizes may
    be dynamic. Exporting raises `PaddingError`, with the name of the module, for code that must run
    sample by sample.

    Args:
        model: Any module that takes one batch, whether or not `exact` has wrapped it.
        dim: The padded dimension of the batch, or a tuple of them.

    >>> module = exportable(nn.Conv1d(2, 4, 3), dim=2)
    >>> batch, length = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    >>> example = torch.randn(2, 2, 9), torch.tensor([9, 5])
    >>> shapes = {0: batch, 2: length}, {0: batch}
    >>> graph = torch.export.export(module, example, dynamic_shapes=shapes).module()
    >>> output, lengths = graph(torch.randn(3, 2, 20), torch.tensor([20, 4, 11]))
    >>> output.shape, lengths
    (torch.Size([3, 4, 18]), tensor([18,  2,  9]))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module: got {type(model).__name__}. Wrap it in one.")
    dims = tuple(map(operator.index, dim if isinstance(dim, Sequence) else [dim]))
    return Exportable(model, dims)


class Exportable(nn.Module):
    def __init__(self, model: nn.Module, dims: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.dims, self.training = model, dims, model.training

    def forward(self, tensor: Tensor, lengths: Tensor) -> object:
        refuse_strict_export()
        if torch.compiler.is_dynamo_compiling() or not graph_being_recorded():
            return _mapped(_as_pair, self.model(as_padded(tensor, lengths, dim=self.dims)))

        def call() -> object:
            batch = as_padded(tensor, lengths, dim=self.dims)
            with running_in(Run()):
                output = self.model(batch)
            return _mapped(_as_pair, output)

        return exported(self.model, call)


def _as_pair(x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    if type(x) is not PaddedTensor:
        return x
    if x._total is not None and x._total.is_shared:
        return x._total.value
    return (x.filled(), x.lengths) if x._layout.axes else x.filled()


def exported(model: nn.Module, call: Callable[[], object]) -> object:
    """Trace `call`. In the graph, each result raises for lengths that break an assumption."""
    trace = Trace()
    with _naming_the_module(model, trace), trace.active():
        output = call()
    if not trace.variables:
        return output
    is_right = torch.stack([x.all() for x in _conditions(trace)]).all()
    assert_async(is_right, _OTHER_LENGTHS)
    # ONNX drops the assertion, so each result also depends on a zero that fails to compute.
    zero = zero_or_error(is_right)
    return _mapped(lambda x: x | zero.to(x) if x.dtype == torch.bool else x + zero.to(x), output)


def _conditions(trace: Trace) -> Iterator[Tensor]:
    """What must be true of the lengths and masks. See Note [Right by construction]."""
    yield from trace.conditions
    for each, truth in trace.assumptions.values():
        yield trace.tensor(each).bool() == truth
    for size in trace.dims.values():
        yield (size.tensor() >= 0) & (size.tensor() <= size.padded)
    for places in trace.places:
        if places.assumes_front and places.valid is not None:
            steps = torch.arange(places.width, device=trace.device)
            yield places.valid == (steps < trace.tensor(places.lengths)[:, None])


@contextlib.contextmanager
def _naming_the_module(model: nn.Module, trace: Trace) -> Iterator[None]:
    stack = [""]
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if module is not model and not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook(lambda *_, name=name: stack.append(name))
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(lambda *_: stack.__delitem__(-1)))
        try:
            yield
        except PaddingError:
            if trace.refusal is None:
                raise
            where = f"module {stack[-1]!r}" if stack[-1] else "the model itself"
            raise PaddingError(f"cannot export {where}: {trace.refusal}. {_FIX}") from None


def _mapped(convert: Callable[[Tensor], object], value: object) -> object:
    """A copy of an output, with `convert` of each tensor in it."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, Mapping):
        items = {key: _mapped(convert, item) for key, item in value.items()}
        return type(value)(**items) if dataclasses.is_dataclass(value) else items
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))([_mapped(convert, x) for x in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{n: _mapped(convert, getattr(value, n)) for n in names})
    return value
