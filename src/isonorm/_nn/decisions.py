"""What `convert` does with each layer, and why."""

import copy
import dataclasses
import inspect
import math
import re
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from isonorm._graph.recognition import forget_findings, verdict_on
from isonorm._internals.modules import BatchNormBase, ConvBase, NormBase, buffers_of, parameters_of

from . import channel, row, softmax, synced
from .foreign import Converted

_LAYERS = (
    *(channel.BatchNorm1d, channel.BatchNorm2d, channel.BatchNorm3d, synced.SyncBatchNorm),
    *(channel.InstanceNorm1d, channel.InstanceNorm2d, channel.InstanceNorm3d, channel.GroupNorm),
    *(row.LayerNorm, row.RMSNorm, softmax.Softmax, softmax.LogSoftmax),
)
FROM_TORCH: dict[type[nn.Module], type[nn.Module]] = {getattr(nn, c.__name__): c for c in _LAYERS}
TO_TORCH = {ours: torch_class for torch_class, ours in FROM_TORCH.items()}
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_TORCH_NORMS = (*FROM_TORCH, NormBase)
_LINEAR_LAYERS = (nn.Linear, nn.Embedding, ConvBase)  # some normalize their own weight
# A name never gets a layer converted. It only gets one that was left alone into the report.
_NORM_NAME = re.compile(r"Norm(?!al(?!i[sz]))")


class Decision(NamedTuple):
    name: str
    layer: nn.Module
    converts: bool
    text: str  # what it becomes, or why not
    is_synced: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Survey:
    """What each norm-like layer becomes, or why it is left, by its name in `named_modules`."""

    converted: dict[str, str]
    left: dict[str, str]
    _classes: dict[str, str]

    def __repr__(self) -> str:
        rows = [("Layer", "Class", "Result")]
        for name, cls in self._classes.items():
            result = self.converted.get(name) or f"left: {self.left[name]}"
            rows.append((name or "(root)", cls, result))
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:{first}}  {cls:{second}}  {result}" for name, cls, result in rows]
        return "\n".join([*lines, f"{len(self.converted)} converted, {len(self.left)} left"])


def decisions(root: nn.Module, sync: bool) -> list[Decision]:
    """One for each norm-like layer, in the order of `named_modules`. Nothing is changed."""
    forget_findings()
    names = {id(layer): name for name, layer in root.named_modules()}
    found: dict[int, Decision | None] = {}

    def decide(layer: nn.Module) -> Decision | None:
        if id(layer) not in found:
            found[id(layer)], inner = None, list(layer.modules())[1:]
            has_norms = any(map(decide, inner))
            is_block = has_norms or any(map(_has_tensors, inner))
            # A module that contains a norm is not converted itself: the norm inside is.
            if isinstance(layer, _TORCH_NORMS) or not (has_norms or _is_builtin(layer)):
                found[id(layer)] = _decided(names[id(layer)], layer, sync, is_block)
        return found[id(layer)]

    return list(filter(None, map(decide, root.modules())))


def _has_tensors(module: nn.Module) -> bool:
    return any(
        t is not None for t in (*parameters_of(module).values(), *buffers_of(module).values())
    )


def _is_builtin(layer: nn.Module) -> bool:
    """Whether it is a layer of torch or isonorm, which needs no trace to tell what it does."""
    if isinstance(layer, Converted):
        return False
    forward = getattr(type(layer), "forward", None)  # a scripted module's class has none
    if not inspect.isfunction(forward) or isinstance(layer, _LINEAR_LAYERS):
        return True
    return (forward.__module__ or "").startswith(("torch.nn.", "torch.ao.", "isonorm."))


def _decided(name: str, layer: nn.Module, sync: bool, is_block: bool) -> Decision | None:
    cls = type(layer)
    has_norm_name = cls.__name__.endswith("Norm") if is_block else _NORM_NAME.search(cls.__name__)
    is_norm_like = isinstance(layer, _TORCH_NORMS) or has_norm_name
    if reason := _obstacle(layer, is_block):
        return Decision(name, layer, False, reason) if is_norm_like else None
    if cls in FROM_TORCH or cls in TO_TORCH:
        torch_class = TO_TORCH.get(cls, cls)
        is_synced = torch_class is nn.SyncBatchNorm or (sync and torch_class in BATCH_NORMS)
        ours = synced.SyncBatchNorm if is_synced else FROM_TORCH[torch_class]
        return Decision(name, layer, True, f"isonorm.{ours.__name__}", is_synced)

    was_synced = isinstance(layer, Converted) and layer._is_synced
    cls = layer._foreign_class if isinstance(layer, Converted) else cls
    tried = _with_momentum(layer) if sync or was_synced else layer
    norm, reason, uses_batch, resembles_norm = verdict_on(tried, cls)
    if norm is None:
        return Decision(name, layer, False, reason) if is_norm_like or resembles_norm else None
    is_synced = was_synced or (sync and uses_batch)
    return Decision(name, layer, True, "synced " * is_synced + norm, is_synced)


def _obstacle(layer: nn.Module, is_block: bool) -> str | None:
    """Why the layer cannot be converted, whatever it computes. A block has layers inside."""
    # Offloading wrappers do this. Their forward would go on calling the old class's.
    if "forward" in vars(layer):
        return "its forward was replaced on the instance"
    if isinstance(layer, LazyModuleMixin) or any(map(nn.parameter.is_lazy, layer.parameters())):
        return "it is lazy, and has not run yet"
    if parametrize.is_parametrized(layer):
        return "it is parametrized"
    if type(layer) in FROM_TORCH and not _has_usable_eps(layer):
        return "its eps is a tensor, or is not finite"
    if type(layer) in FROM_TORCH or type(layer) in TO_TORCH:
        return None
    if isinstance(layer, (*TO_TORCH, nn.SyncBatchNorm)):
        return "it is a subclass of a layer that is isonorm's or synced already"
    if isinstance(layer, Converted) and Converted not in type(layer).__bases__:
        return "its class was changed after it was converted"
    if not (isinstance(layer, Converted) or _is_easily_subclassed(type(layer))):
        return "a subclass of it needs arguments"
    return "it has other layers inside" if is_block else None


def _has_usable_eps(layer: nn.Module) -> bool:
    eps = getattr(layer, "eps", None)
    return eps is None or (not isinstance(eps, Tensor) and math.isfinite(eps))


def _is_easily_subclassed(cls: type) -> bool:
    """Whether `__init_subclass__` can be called without arguments."""
    hook = cls.__init_subclass__
    try:
        return not inspect.ismethod(hook) or inspect.signature(hook).bind() is not None
    except TypeError:
        return False


def _with_momentum(layer: nn.Module) -> nn.Module:
    """A copy to trace, in place of a batch norm whose momentum is None.

    Its cumulative average reads the count of batches, so it is never fused, but it can be synced.
    """
    if not isinstance(layer, BatchNormBase) or layer.momentum is not None:
        return layer
    twin = copy.copy(layer)
    twin.momentum = 0.1
    return twin
