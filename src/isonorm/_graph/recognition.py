"""Whether a foreign layer is a norm, and the program for each of its calls.

A forward may branch on its attributes, its mode, dtypes and sizes, so a trace is used only for
calls that agree with it in all of those.
"""

import functools
import inspect
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isonorm._core.collectives import world_size
from isonorm._internals.compiler import never_compiled_alone
from isonorm._internals.tensors import is_dtensor, suits_kernels

from .operations import NORMS
from .probing import ANY_SIZE, CallKey, Finding, Program, TensorArgument, examine
from .stand_in import Summary, feature_shapes, on_cpu, summary, tensor_shapes, to_key

# The most values that a weight may have. More are a matrix, unless the layer is an `nn.LayerNorm`.
_WIDEST, _WIDEST_KNOWN = 1 << 15, 1 << 22
_MOST_VARIANTS = 8  # traces of one call under different settings, before the original takes over
_CPU = torch.device("cpu")
# How many dimensions come before the features, and how many after.
_LAYOUTS = ((2, 0), (1, 2), (1, 1), (3, 0), (1, 0), (1, 3), (4, 0))


class Verdict(NamedTuple):
    norm: str | None  # what the layer computes in training, in words
    reason: str = ""  # or why it is left alone
    uses_batch: bool = False
    resembles_norm: bool = True


@never_compiled_alone
def program_for(
    layer: nn.Module, cls: type[nn.Module], args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[Program | None, list[Tensor]]:
    """The program that replaces `cls.forward` in this call, if any, and its tensors."""
    arguments = []
    tensors: list[Tensor] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if not isinstance(value, Tensor):
            arguments.append(to_key(value))
            continue
        if not _is_ordinary(value) or (tensors and not _is_like(value, tensors[0])):
            return None, []
        order = None if value.is_contiguous() else _dim_order(value)
        arguments.append(TensorArgument(value.dtype, value.requires_grad, order))
        tensors.append(value)
    if not tensors:
        return None, []
    sizes, device = tensors[0].shape, tensors[0].device
    kind = "cpu" if tensors[0].is_cpu else device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    modes = autocast, torch.is_grad_enabled(), world_size(None)
    call = summary(layer, cls, tensors), tuple(arguments), tuple(kwargs), device, *modes
    return _findings(call).at(sizes).program, tensors


def _is_ordinary(x: Tensor) -> bool:
    is_dense = (suits_kernels(x) or is_dtensor(x)) and x.layout is torch.strided and not x.is_nested
    return is_dense and x.is_floating_point() and not x.is_meta and x.numel() > 0


def _is_like(x: Tensor, other: Tensor) -> bool:
    return (
        x.shape == other.shape and x.device == other.device and is_dtensor(x) == is_dtensor(other)
    )


def _dim_order(x: Tensor) -> tuple[int, ...]:
    """Outermost first, as in an output: an expanded dimension need not be innermost there."""
    strides = x.stride()
    if 0 in strides:
        strides = torch.empty_like(x, device="meta").stride()
    return tuple(sorted(range(x.dim()), key=strides.__getitem__, reverse=True))


class _Findings:
    """The findings for one call, by the sizes that matter: the layer's own, and any it reads."""

    def __init__(self, call: CallKey) -> None:
        self._own = {1, *(size for shape in feature_shapes(call.layer) for size in shape)}
        self._call = call
        self._variants = functools.lru_cache(maxsize=64)(lambda shape: list[Finding]())

    def at(self, sizes: tuple[int, ...]) -> Finding:
        own = self._own
        shape = tuple([size if size in own else ANY_SIZE for size in sizes])
        while (finding := self._examined(shape)).needs:
            shape = tuple(sizes[d] if d in finding.needs else size for d, size in enumerate(shape))
        return finding

    def _examined(self, shape: tuple[int, ...]) -> Finding:
        """A thread-local setting may never match its guard, as the trace has its own thread."""
        variants = self._variants(shape)
        for finding in variants:
            if finding.guards is None or finding.guards.hold():
                return finding
        if len(variants) >= _MOST_VARIANTS:
            return Finding(reason="it reads a setting that keeps changing")
        # A new thread has none of the caller's modes, transforms, or hooks on saved tensors.
        with ThreadPoolExecutor(1) as thread:
            variants.append(thread.submit(examine, self._call, shape).result())
        return self._examined(shape)


@functools.lru_cache(maxsize=1024)
def _findings(call: tuple[Any, ...]) -> _Findings:
    return _Findings(CallKey(*call))


def forget_findings() -> None:
    """Drop all traces, so that a layer that was refused under other settings is tried again."""
    _findings.cache_clear()


def verdict_on(layer: nn.Module, cls: type[nn.Module]) -> Verdict:
    """Whether `cls.forward` is one norm and no more, in training and in eval."""
    layer_summary = summary(layer, cls, [])
    widest = _WIDEST_KNOWN if issubclass(cls, nn.LayerNorm | nn.RMSNorm) else _WIDEST
    if any(shape.numel() > widest for shape in tensor_shapes(layer_summary)):
        return Verdict(None, "its tensors are too large to try it", resembles_norm=False)
    # Each real call is traced again, with its own device and dtypes.
    modes = [on_cpu(layer_summary, training) for training in (True, False)]
    failures = []
    for count, sizes in _trials(cls, layer_summary, widest):
        arguments = (TensorArgument(torch.float32, True),) * count
        programs: list[Program] = []
        for mode in modes:
            call = CallKey(mode, arguments, (), _CPU, None, True, world_size(None))
            finding = _findings(call).at(sizes)
            if finding.program is None or finding.program.extra:
                failures.append((len(programs), finding))
                break
            programs.append(finding.program)
        else:
            return Verdict(programs[0].description, uses_batch=any(p.uses_batch for p in programs))
    if not failures:
        return Verdict(None, "it takes other arguments than a norm does", resembles_norm=False)
    _, best = max(failures, key=_progress)
    has_mean = not best.kinds.isdisjoint(["mean", "sum", "var"])
    resembles = not best.kinds.isdisjoint(NORMS) or (has_mean and "root" in best.kinds)
    reason = (best.program and best.program.extra) or best.reason
    return Verdict(None, reason, resembles_norm=resembles)


def _progress(failure: tuple[int, Finding]) -> tuple[int, ...]:
    """The trial that got furthest had the shape that the layer is meant for."""
    modes_passed, finding = failure
    return modes_passed, finding.program is not None, not finding.has_raised, len(finding.kinds)


def _trials(
    cls: type[nn.Module], layer_summary: Summary, widest: int
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """How many tensors to pass, and of what shape: nothing says what a layer expects."""
    features = [shape for shape in feature_shapes(layer_summary) if math.prod(shape) <= widest]
    signature = inspect.signature(cls.forward)
    for count in 1, 2:
        try:
            signature.bind(*[None] * (1 + count))
        except TypeError:
            continue
        for shape in list(dict.fromkeys(features))[:3] or [(8,)]:
            for before, after in _LAYOUTS if math.prod(shape) <= _WIDEST else [(1, 0)]:
                yield count, (*range(2, 2 + before), *shape, *range(3, 3 + after))
