"""A model as a graph that takes lengths.

A graph has one path and no loop over the samples, so it holds the rules alone: sizes from
`x.shape` are the padded ones. Before it is traced, the model is tried on samples of many lengths,
and refused if that makes a difference.
"""

import contextlib
import copy
import dataclasses
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isonorm._core import torch_internals

from .audit import check
from .batching import as_padded
from .containers import reachable
from .context import switched
from .errors import PaddingError
from .exact import exact
from .registry import Function
from .tensor import PaddedTensor

_FIX = "Write it without sizes from x.shape, or export the model for one sample at a time."


def exportable(model: nn.Module, *, dim: int | Sequence[int]) -> nn.Module:
    """Wrap a model so that `torch.export` and `torch.onnx.export` give graphs that ignore padding.

    The wrapper takes `(tensor, lengths)`, as `as_padded` does, and returns the model's outputs with
    each padded one as a pair `(filled tensor, lengths)`. The batch size and the padded sizes may
    be dynamic. Its first call tries the model on random samples of many lengths up to the
    example's, and raises `PaddingError` with the name of any module that needs each sample's size.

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
        self.trial = _Trial(model, dims)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self.trial = _Trial(self.model, self.dims)
        return self

    def forward(self, tensor: Tensor, lengths: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            batch = as_padded(tensor, lengths, dim=self.dims)
            _require_exportable(self, tensor)
            return _as_pairs(self.model(batch))
        with switched(for_graph=True), _RulesFirst():
            batch = as_padded(tensor, lengths, dim=self.dims)
            _require_exportable(self, tensor)
            is_exporting = torch.compiler.is_exporting()
            with (
                torch_internals.recurrence_of_any_length()
                if is_exporting
                else contextlib.nullcontext()
            ):
                return _as_pairs(self.model(batch))


class _RulesFirst(TorchFunctionMode):
    """The exporter's own modes would rewrite a call before its rule has seen it."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, PaddedTensor) for kind in types):
            return PaddedTensor.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


def _as_pairs(value: Any) -> Any:
    if isinstance(value, PaddedTensor):
        return value.filled(), value.lengths
    if isinstance(value, Mapping):
        items = {key: _as_pairs(item) for key, item in value.items()}
        return type(value)(**items) if dataclasses.is_dataclass(value) else items
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))([_as_pairs(item) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{n: _as_pairs(getattr(value, n)) for n in names})
    return value


@torch_internals.evaluated_while_compiling
def _require_exportable(module: Exportable, tensor: Tensor) -> bool:
    shape = tuple(map(torch_internals.example_size, tensor.shape))
    dtype, device, trial = tensor.dtype, tensor.device, module.trial
    if not trial.has_passed:
        torch_internals.outside_of_tracing(lambda: trial.run(shape, dtype, device))
    return True


class _Trial:
    """Tries the model on samples of many lengths, before it is traced.

    It has a copy of the modules, since the exporter gives the model itself fake tensors.
    """

    def __init__(self, model: nn.Module, dims: tuple[int, ...]) -> None:
        shared = {id(tensor): tensor for tensor in reachable([model])[1]}
        self.model, self.dims = exact(copy.deepcopy(model, shared)).eval(), dims
        self.has_passed = False

    def run(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        dims = [d % len(shape) - 1 for d in self.dims]
        samples = self._samples(shape[1:], dims, dtype, device)
        if len(samples) < 2:
            raise PaddingError(
                f"exportable found no shorter sample that the model takes: the example has shape "
                f"{shape}. Give a longer example."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "check could not find")
            for name, reason in check(self.model, samples, dims).per_sample.items():
                raise _refusal(name, f"it must run sample by sample, because {reason}")
            try:
                with switched(for_graph=True):
                    report = check(self.model, samples, dims)
            except PaddingError as error:
                where = error.__notes__[-1].removeprefix("It was raised in ").removesuffix(".")
                raise _refusal(where, str(error).partition(". ")[0]) from None
        if report.first_leak is not None:
            raise _refusal(
                report.first_leak, "it needs each sample's own size, or mixes the samples"
            )
        self.has_passed = True

    def _samples(
        self, shape: tuple[int, ...], dims: list[int], dtype: torch.dtype, device: torch.device
    ) -> list[Tensor]:
        """From the example's size down to the least that the model takes, odd and even."""
        generator = torch.Generator().manual_seed(0)
        samples: dict[tuple[int, ...], Tensor] = {}
        for divisor, less in (1, 0), (1, 1), (1.5, 0), (2, 0), (2, 1), (4, 0), (16, 1), (64, 0):
            sizes = [
                max(int(n / divisor) - less, 2) if d in dims else n for d, n in enumerate(shape)
            ]
            values = torch.randn(sizes, generator=generator, device="cpu")
            sample = values if dtype.is_floating_point or dtype.is_complex else values > 0
            sample = sample.to(device, dtype)
            try:
                with torch.no_grad():
                    self.model(sample[None].clone())
            except Exception:
                if not samples:
                    raise
            else:
                samples[tuple(sizes)] = sample
        return list(samples.values())


def _refusal(name: str, reason: str) -> PaddingError:
    where = "the model itself" if name in ("", "the model itself") else f"module {name!r}"
    return PaddingError(f"cannot export {where}: {reason}. {_FIX}")
