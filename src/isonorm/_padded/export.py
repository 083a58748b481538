"""A model as a graph that takes lengths.

The rules and executors are those of eager mode, on a `TracedBatch`. A graph has one path and no
loop over the samples, so what needs either is refused. A condition on the lengths takes the branch
of the example, and the graph checks that it holds.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isonorm._core import torch_internals
from isonorm._core.errors import ArgumentError
from isonorm._core.masks import checked_lengths

from .batch import TracedBatch
from .batching import as_padded
from .context import Run, current
from .errors import PaddingError, Split
from .layout import BATCH, Dim
from .model.attempts import running
from .size import Size
from .tensor import PaddedTensor, from_padded

_MADE_UP = 10
_FIX = "Rewrite that code with tensors, or export the model for one sample at a time."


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

    def forward(self, tensor: Tensor, lengths: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling() and torch_internals.exporting():
            raise ArgumentError("exportable needs torch.export's default mode: got strict=True.")
        if torch.compiler.is_dynamo_compiling() or not torch_internals.graph_being_recorded():
            return _as_pairs(self.model(as_padded(tensor, lengths, dim=self.dims)))
        run = Run(may_split=False)
        assumptions: list[Tensor] = []
        with _tracing(self.model, run, assumptions), torch_internals.recurrence_of_any_length():
            batch = _traced(tensor, lengths, self.dims)
            with running(run):
                output = self.model(batch)
            if run.refusal is not None:
                raise Split
            # An index out of range is the one assertion that every runtime keeps.
            fails = ~torch.stack(assumptions).all()
            zero = torch.zeros(1, dtype=torch.int64, device=fails.device)
            return _as_pairs(output, zero.index_select(0, fails.long()[None])[0])


@contextlib.contextmanager
def _tracing(model: nn.Module, run: Run, assumptions: list[Tensor]) -> Iterator[None]:
    names, stack = {module: name for name, module in model.named_modules()}, [""]
    with contextlib.ExitStack() as hooks:
        for module, name in names.items():
            enter = module.register_forward_pre_hook(lambda *_, name=name: stack.append(name))
            hooks.enter_context(enter)
            hooks.enter_context(module.register_forward_hook(lambda *_: stack.__delitem__(-1)))
        try:
            current.assumptions = assumptions
            yield
        except Split:
            assert run.refusal is not None
            where = f"module {stack[-1]!r}" if stack[-1] else "the model itself"
            raise PaddingError(f"cannot export {where}: {run.refusal.reason}. {_FIX}") from None
        finally:
            current.assumptions = None


def _traced(tensor: Tensor, lengths: Tensor, padded: Sequence[int]) -> PaddedTensor:
    """Made-up lengths, of which the first is the example's, tell which sizes are always equal."""
    is_fixed = [d > 0 and d not in [p % tensor.dim() for p in padded] for d in range(tensor.dim())]
    dims: list[Dim] = [
        (int(n) if fixed else n,) for n, fixed in zip(tensor.shape, is_fixed, strict=True)
    ]
    columns = checked_lengths(lengths, [tensor.shape[d] for d in padded]).unbind(1)
    torch._check(lengths.shape[0] == tensor.shape[0])
    for k, (d, column) in enumerate(zip(padded, columns, strict=True)):
        n = torch_internals.example_size(tensor.shape[d])
        each = (n, *[n + (k + 1) * 3**i + 2**i for i in range(_MADE_UP)])
        dims[d] = (Size(each, tensor.shape[d], traced=column),)
    dims[0] = (BATCH,)
    ones = Size((1,) * (_MADE_UP + 1), 1, True, traced=torch.ones_like(columns[0]))
    samples = TracedBatch(ones, torch_internals.example_size(tensor.shape[0]), ())
    x = from_padded(tensor, dims, samples)
    return from_padded(x.filled(), dims, samples)  # the padding may hold anything


def _as_pairs(value: Any, zero: Tensor | None = None) -> Any:
    """Each output depends on `zero`, which fails for lengths that the graph is not right for."""
    if isinstance(value, PaddedTensor):
        filled = value.filled()
        if value._layout.axes:
            return filled, value.lengths if zero is None else value.lengths + zero
        return filled if zero is None else filled + zero.to(filled.dtype)
    if isinstance(value, Mapping):
        items = {key: _as_pairs(item, zero) for key, item in value.items()}
        return type(value)(**items) if dataclasses.is_dataclass(value) else items
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))([_as_pairs(item, zero) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{n: _as_pairs(getattr(value, n), zero) for n in names})
    return value
