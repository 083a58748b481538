"""Swap other layers for ours, and back, by changing the class of each module in place."""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from isonorm._core.collectives import Group, world_size
from isonorm._core.errors import ArgumentError
from isonorm._padded import is_pipeline, undo_exact, without_exact

from . import replacements
from .decisions import BATCH_NORMS, FROM_TORCH, TO_TORCH, Decision, Survey, decisions
from .foreign import Converted, converted_class
from .running import LayerWithRunningStats
from .synced import SyncBatchNorm

_Module = TypeVar("_Module", bound=nn.Module)
_Conversion = TypeVar("_Conversion", bound=Callable[[Any], nn.Module | None])

_MAY_DO_MORE = "they may do more than their base class"
_DECLINED = "its registered conversion declined"


def convert(module: _Module, *, sync: bool = False, process_group: Group = None) -> _Module:
    """Make the norms and softmaxes in `module` run on isonorm, in place.

    Those of `torch.nn` become isonorm's. Any other layer is converted if its traced operations are
    one norm, perhaps with an activation, and it stays an instance of its class. Each layer stays
    the same object, with its parameters, buffers, hooks and training flag, so an existing optimizer
    goes on working. Only a class given to `register_conversion` is replaced by another module.
    A warning names the norm-like layers that were left, and `survey` says why.

    Args:
        module: A model, or a single layer.
        sync: Make every batch norm take its statistics over all ranks.
        process_group: The ranks that those share. None is the world, or for a layer that is synced
            already, its own group.

    Returns:
        `module`.

    >>> import isonorm
    >>> model = convert(nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)))
    >>> type(model[1]) is isonorm.BatchNorm1d
    True
    """
    _check_module(module)
    if process_group is not None and not sync:
        raise ArgumentError("process_group is for synced layers: got one without sync=True.")
    if sync:
        world_size(process_group)  # refuses anything but a group of this rank
    with without_exact(module):
        offers = [
            (old, replacements.replacement_for(old)) for _, old in replacements.registered(module)
        ]
        replacements.replace(module, [(old, new) for old, new in offers if new is not None])
        declined = {id(old) for old, new in offers if new is None}
        found = [d for d in _decisions(module, sync) if id(d.layer) not in declined]
        left = [d for d in found if not (d.converts or replacements.is_replacement(d.layer))]
        _warn("convert", _MAY_DO_MORE, [(d.name, d.layer) for d in left])
        for decision in found:
            if decision.converts:
                _convert_layer(decision.layer, decision.is_synced, process_group)
    return module


def _convert_layer(layer: nn.Module, is_synced: bool, process_group: Group) -> None:
    cls = layer._foreign_class if isinstance(layer, Converted) else type(layer)
    torch_class = TO_TORCH.get(cls, cls)
    if is_synced and torch_class in BATCH_NORMS:
        vars(layer).update(process_group=None, _local_class=torch_class)
    if is_synced and (process_group is not None or "process_group" not in vars(layer)):
        vars(layer).update(process_group=process_group)
    if torch_class in FROM_TORCH:
        layer.__class__ = SyncBatchNorm if is_synced else FROM_TORCH[torch_class]
        if cls is torch_class:
            vars(layer).update(_is_converted=True)
        if isinstance(layer, LayerWithRunningStats):
            layer._widen_running()
    else:
        layer.__class__ = converted_class(cls, is_synced)


def revert(module: _Module) -> _Module:
    """Undo `convert` and `exact`, in place.

    `L2Norm` and `CausalGroupNorm` have no counterpart in torch, and stay.
    A `SyncBatchNorm` becomes the batch norm that it was made from, or else `nn.SyncBatchNorm`.
    torch's layers have no `activation`, `dim` or `weight_offset`, so a layer that was built with
    one stays isonorm's, and a warning names it.

    Returns:
        `module`.

    >>> import isonorm
    >>> type(revert(isonorm.LayerNorm(4))) is nn.LayerNorm
    True
    """
    if is_pipeline(module):
        undo_exact(module)
        revert(module.model)  # type: ignore[type-var]
        return module
    _check_module(module)
    replacements.restore(module)
    undo_exact(module)
    layers: list[nn.Module] = []
    subclassed: list[tuple[str, Any]] = []
    with_options = []
    for name, layer in module.named_modules():
        is_ours = type(layer) in TO_TORCH or Converted in type(layer).__bases__
        # A forward set on the instance, as offloading wrappers do, is bound to the old class.
        if is_ours and "forward" not in vars(layer):
            layers.append(layer)
            if _has_options(layer):
                with_options.append((name, layer))
        elif isinstance(layer, (*TO_TORCH, Converted)):
            subclassed.append((name, layer))
    _warn("revert", _MAY_DO_MORE, subclassed)
    _warn("revert", "torch's have no activation, dim or weight_offset", with_options)
    for layer in layers:
        _revert_layer(layer)
    return module


def _revert_layer(layer: nn.Module) -> None:
    if isinstance(layer, Converted):
        cls, was_synced = layer._foreign_class, layer._is_synced
    else:
        was_synced = "_local_class" in vars(layer)
        cls = vars(layer).pop("_local_class", TO_TORCH[type(layer)])
    if was_synced:
        vars(layer).pop("process_group", None)
    if _has_options(layer):
        layer.__class__ = FROM_TORCH[cls]
        return
    if isinstance(layer, LayerWithRunningStats):
        layer._narrow_running()
    vars(layer).pop("_is_converted", None)
    layer.__class__ = cls


def _has_options(layer: nn.Module) -> bool:
    return type(layer) in TO_TORCH and bool(getattr(layer, "_option_names", None))


def survey(module: nn.Module, *, sync: bool = False) -> Survey:
    """Tell what `convert` would do with each norm-like layer, and change nothing.

    Args:
        module: A model, or a single layer.
        sync: As for `convert`.

    Returns:
        A report that prints as a table. Its `converted` and `left` are dictionaries from a layer's
        name to what it becomes, and to why it is left alone.

    >>> survey(nn.Sequential(nn.LayerNorm(4), nn.ReLU(), nn.LazyBatchNorm1d()))
    Layer  Class            Result
    0      LayerNorm        isonorm.LayerNorm
    2      LazyBatchNorm1d  left: it is lazy, and has not run yet
    1 converted, 1 left
    """
    _check_module(module)
    with without_exact(module):
        found = {decision.name: decision for decision in _decisions(module, sync)}
        for name, layer in replacements.registered(module):
            with torch.random.fork_rng(devices=[]):  # a new layer draws its weights
                new = replacements.replacement_for(copy.deepcopy(layer))
            if new is not None:
                found = {other: d for other, d in found.items() if not other.startswith(f"{name}.")}
            text = (
                _DECLINED if new is None else f"{type(new).__name__}, by its registered conversion"
            )
            found[name] = Decision(name, layer, new is not None, text)
    ordered = [found[name] for name, _ in module.named_modules() if name in found]
    return Survey(
        {d.name: d.text for d in ordered if d.converts},
        {d.name: d.text for d in ordered if not d.converts},
        {d.name: type(d.layer).__name__ for d in ordered},
    )


def register_conversion(cls: type[nn.Module]) -> Callable[[_Conversion], _Conversion]:
    """Decorate a function that tells `convert` what to put in place of each `cls`.

    The function takes the layer, and returns another module, or None to leave it alone. It serves
    exactly that class, and never the root. `revert` puts the original back.

    >>> import isonorm
    >>> class Unit(nn.Module):
    ...     def forward(self, x):
    ...         return x / x.norm(dim=1, keepdim=True).clamp_min(1e-12)
    >>> @register_conversion(Unit)
    ... def _(layer):
    ...     return isonorm.L2Norm()
    >>> type(convert(nn.Sequential(Unit()))[0]).__name__
    'L2Norm'
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(
            f"cls must be a subclass of torch.nn.Module: got {cls!r}. "
            "Write @register_conversion(MyNorm) above the function."
        )

    def register(conversion: _Conversion) -> _Conversion:
        if not callable(conversion):
            raise TypeError(f"a conversion must be a function of the layer: got {conversion!r}.")
        replacements.CONVERSIONS[cls] = conversion
        return conversion

    return register


def _decisions(root: nn.Module, sync: bool) -> list[Decision]:
    found = decisions(root, sync)
    if type(root) not in replacements.CONVERSIONS:
        return found
    reason = "a registered conversion cannot replace the root: wrap it in nn.Sequential"
    return [Decision("", root, False, reason), *(d for d in found if d.name)]


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module: got {type(module).__name__}.")


def _warn(verb: str, reason: str, layers: Iterable[tuple[str, nn.Module]]) -> None:
    names = [f"{name or 'the module itself'} ({type(layer).__name__})" for name, layer in layers]
    if names:
        message = f"isonorm.{verb} left these layers alone, since {reason}: {', '.join(names)}."
        warnings.warn(message, stacklevel=3)
