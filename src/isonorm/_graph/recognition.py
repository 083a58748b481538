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
from .probing import ANY, Argument, Call, Finding, Program, examine
from .stand_in import LayerFacts, TensorFacts, feature_shapes, frozen, summary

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
    layer: nn.Module, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Program | None, list[Tensor]]:
    """What stands for `cls.forward` in this call, and the tensors that it takes."""
    arguments = []
    tensors: list[Tensor] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if not isinstance(value, Tensor):
            arguments.append(frozen(value))
            continue
        if not _is_ordinary(value) or (tensors and not _is_like(value, tensors[0])):
            return None, []
        order = None if value.is_contiguous() else _order(value)
        arguments.append(Argument(value.dtype, value.requires_grad, order))
        tensors.append(value)
    if not tensors:
        return None, []
    sizes, device = tensors[0].shape, tensors[0].device
    kind = "cpu" if tensors[0].is_cpu else device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    facts = (cls, *summary(layer, tensors)[1:])
    modes = autocast, torch.is_grad_enabled(), world_size(None)
    call = facts, tuple(arguments), tuple(kwargs), device, *modes
    return _findings(call).at(sizes).program, tensors


def _is_ordinary(x: Tensor) -> bool:
    is_dense = (suits_kernels(x) or is_dtensor(x)) and x.layout is torch.strided and not x.is_nested
    return is_dense and x.is_floating_point() and not x.is_meta and x.numel() > 0


def _is_like(x: Tensor, other: Tensor) -> bool:
    return (
        x.shape == other.shape and x.device == other.device and is_dtensor(x) == is_dtensor(other)
    )


def _order(x: Tensor) -> tuple[int, ...]:
    """Of the dimensions in a result. An expanded one has stride 0, but need not lie innermost."""
    strides = x.stride()
    if 0 in strides:
        strides = torch.empty_like(x, device="meta").stride()
    return tuple(sorted(range(x.dim()), key=strides.__getitem__, reverse=True))


class _Findings:
    """The findings for one call, by the sizes that matter: the layer's own, and any it reads."""

    def __init__(self, call: Call) -> None:
        self._own = {1, *(size for shape in feature_shapes(call.layer) for size in shape)}
        self._call = call
        self._variants = functools.lru_cache(maxsize=64)(lambda shape: list[Finding]())

    def at(self, sizes: tuple[int, ...]) -> Finding:
        own = self._own
        shape = tuple([size if size in own else ANY for size in sizes])
        while (finding := self._examined(shape)).needs:
            shape = tuple(sizes[d] if d in finding.needs else size for d, size in enumerate(shape))
        return finding

    def _examined(self, shape: tuple[int, ...]) -> Finding:
        """A setting that differs between threads never matches, since a trace has its own."""
        variants = self._variants(shape)
        for finding in variants:
            if finding.surroundings is None or finding.surroundings.are_unchanged():
                return finding
        if len(variants) >= _MOST_VARIANTS:
            return Finding(reason="it reads a setting that keeps changing")
        variants.append(_in_isolation(self._call, shape))
        return self._examined(shape)


@functools.lru_cache(maxsize=1024)
def _findings(call: tuple[Any, ...]) -> _Findings:
    return _Findings(Call(*call))


def _in_isolation(call: Call, shape: tuple[int, ...]) -> Finding:
    """A new thread has none of the caller's modes, transforms, or hooks on saved tensors."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(examine, call, shape).result()


def forget_findings() -> None:
    """Drop all traces, so that a layer that was refused under other settings is tried again."""
    _findings.cache_clear()


def verdict_on(layer: nn.Module, cls: type) -> Verdict:
    """Whether `cls.forward` is one norm and no more, in training and in eval."""
    facts = LayerFacts(cls, *summary(layer, [])[1:])
    widest = _WIDEST_KNOWN if issubclass(cls, nn.LayerNorm | nn.RMSNorm) else _WIDEST
    if any(math.prod(tensor[0]) > widest for _, tensor in facts.tensors):
        return Verdict(None, "its tensors are too large to try it", resembles_norm=False)
    modes = [_on_cpu(facts, training) for training in (True, False)]
    failures = []
    for count, sizes in _trials(facts, widest):
        arguments = (Argument(torch.float32, True),) * count
        programs: list[Program] = []
        for mode in modes:
            call = Call(mode, arguments, (), _CPU, None, True, world_size(None))
            finding = _findings(call).at(sizes)
            if finding.program is None or finding.program.extra:
                failures.append((len(programs), finding))
                break
            programs.append(finding.program)
        else:
            return Verdict(programs[0].norm, uses_batch=any(p.uses_batch for p in programs))
    if not failures:
        return Verdict(None, "it takes other arguments than a norm does", resembles_norm=False)
    _, (program, reason, _, kinds, _) = max(failures, key=_progress)
    resembles = bool(kinds & {*NORMS}) or {"root"} < kinds & {"root", "mean", "sum", "var"}
    return Verdict(None, (program and program.extra) or reason, resembles_norm=resembles)


def _progress(failure: tuple[int, Finding]) -> tuple[Any, ...]:
    """The trial that got furthest had the shape that the layer is meant for."""
    modes_passed, finding = failure
    has_run = not finding.reason.startswith("it cannot be traced")
    return modes_passed, finding.program is not None, has_run, len(finding.kinds)


def _on_cpu(facts: tuple[Any, ...], training: bool) -> tuple[Any, ...]:
    """The summary in this mode, in float32, wherever the tensors are. Calls are checked anew."""
    cls, attributes, tensors, children = facts

    def moved(tensor: TensorFacts) -> tuple[Any, ...]:
        dtype = torch.float32 if tensor.dtype.is_floating_point else tensor.dtype
        return tensor.shape, dtype, _CPU, tensor.requires_grad, True, *tensor[5:]

    return (
        cls,
        tuple((name, training if name == "training" else value) for name, value in attributes),
        tuple((name, moved(TensorFacts(*tensor))) for name, tensor in tensors),
        tuple((name, _on_cpu(child, training), is_hooked) for name, child, is_hooked in children),
    )


def _trials(facts: LayerFacts, widest: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """How many tensors to pass, and of what shape: nothing says what a layer expects."""
    features = [shape for shape in feature_shapes(facts) if math.prod(shape) <= widest]
    signature = inspect.signature(facts.cls.forward)
    for count in 1, 2:
        try:
            signature.bind(*[None] * (1 + count))
        except TypeError:
            continue
        for shape in list(dict.fromkeys(features))[:3] or [(8,)]:
            for before, after in _LAYOUTS if math.prod(shape) <= _WIDEST else [(1, 0)]:
                yield count, (*range(2, 2 + before), *shape, *range(3, 3 + after))
