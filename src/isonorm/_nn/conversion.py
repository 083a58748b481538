"""Swap torch's layers for ours, and back, by changing the class of each module in place."""

import warnings
from typing import TypeVar

from torch import nn

from isonorm._core.collectives import Group, world_size
from isonorm._core.errors import ArgumentError

from .channel import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from .row import LayerNorm, RMSNorm
from .softmax import LogSoftmax, Softmax
from .synced import SyncBatchNorm

_Module = TypeVar("_Module", bound=nn.Module)

_OURS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, ours.__name__): ours
    for ours in (
        *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
        *(InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, GroupNorm),
        *(LayerNorm, RMSNorm, Softmax, LogSoftmax),
    )
}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_OURS[nn.SyncBatchNorm] = SyncBatchNorm
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def convert(module: _Module, *, sync: bool = False, process_group: Group = None) -> _Module:
    """Turn the `torch.nn` norms and softmaxes in `module` into isonorm's, in place.

    Each layer stays the same object, with its parameters, buffers, hooks and training flag, so an
    existing optimizer goes on working. A subclass may do more than its base, so it is left alone
    and named in a warning. So are lazy layers that have not run, and parametrized ones.

    Args:
        module: A model, or a single layer.
        sync: Make every batch norm, torch's or ours, a `SyncBatchNorm`.
        process_group: The ranks that those share. None is the world, or for a layer that is synced
            already, its own group.

    Returns:
        `module`.

    >>> model = convert(nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)))
    >>> type(model[1]) is BatchNorm1d
    True
    """
    if process_group is not None and not sync:
        raise ArgumentError("process_group is for synced layers: got one without sync=True.")
    if sync:
        world_size(process_group)  # refuses anything but a group of this rank
    watched = (*_OURS, nn.modules.batchnorm._NormBase)
    for layer in _plain_layers(module, "convert", watched):
        theirs = _THEIRS.get(type(layer), type(layer))
        if sync and theirs in _BATCH_NORMS:
            vars(layer).update(process_group=None, _local_class=theirs)
            theirs = nn.SyncBatchNorm
        if theirs is nn.SyncBatchNorm and process_group is not None:
            vars(layer).update(process_group=process_group)
        layer.__class__ = _OURS[theirs]
    return module


def revert(module: _Module) -> _Module:
    """Undo `convert`, in place. `L2Norm` has no counterpart in torch, and stays.

    A `SyncBatchNorm` becomes the batch norm that it was made from, or else `nn.SyncBatchNorm`.

    Returns:
        `module`.

    >>> type(revert(LayerNorm(4))) is nn.LayerNorm
    True
    """
    for layer in _plain_layers(module, "revert", tuple(_THEIRS)):
        layer.__class__ = vars(layer).pop("_local_class", _THEIRS.get(type(layer), type(layer)))
        if type(layer) in _BATCH_NORMS:
            vars(layer).pop("process_group", None)
    return module


def _plain_layers(root: nn.Module, verb: str, watched: tuple[type, ...]) -> list[nn.Module]:
    """The layers whose class can be swapped. A warning names other instances of `watched`."""
    if not isinstance(root, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module: got {type(root).__name__}.")
    layers, skipped = [], []
    for name, module in root.named_modules():
        # A forward set on the instance, as offloading wrappers do, is bound to the old class.
        if (type(module) in _OURS or type(module) in _THEIRS) and "forward" not in vars(module):
            layers.append(module)
        elif isinstance(module, watched):
            skipped.append(f"{name or 'the module itself'} ({type(module).__name__})")
    if skipped:
        warnings.warn(
            f"isonorm.{verb} left these layers alone, since they may do more than their base "
            f"class: {', '.join(skipped)}.",
            stacklevel=3,
        )
    return layers
