"""Swap torch's layers for ours, and back, by changing the class of each module in place."""

import warnings
from collections.abc import Mapping
from typing import TypeVar

from torch import nn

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

_Module = TypeVar("_Module", bound=nn.Module)

_OURS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, ours.__name__): ours
    for ours in (
        *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
        *(InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, GroupNorm),
        *(LayerNorm, RMSNorm, Softmax, LogSoftmax),
    )
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def convert(module: _Module) -> _Module:
    """Turn the `torch.nn` norms and softmaxes in `module` into isonorm's, in place.

    Each layer stays the same object, with its parameters, buffers, hooks and training flag, so an
    existing optimizer goes on working. A subclass may do more than its base, so it is left alone
    and named in a warning. So are lazy layers that have not run, and parametrized ones.

    Returns:
        `module`.

    >>> model = convert(nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)))
    >>> type(model[1]) is BatchNorm1d
    True
    """
    _check_module(module)
    _swap(module, _OURS, "convert")
    return module


def revert(module: _Module) -> _Module:
    """Undo `convert`, in place. `L2Norm` has no counterpart in torch, and stays.

    Returns:
        `module`.

    >>> type(revert(LayerNorm(4))) is nn.LayerNorm
    True
    """
    _check_module(module)
    _swap(module, _THEIRS, "revert")
    return module


def _check_module(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module: got {type(module).__name__}.")


def _swap(root: nn.Module, classes: Mapping[type[nn.Module], type[nn.Module]], verb: str) -> None:
    skipped = []
    for name, module in root.named_modules():
        # A forward set on the instance, as offloading wrappers do, is bound to the old class.
        if type(module) in classes and "forward" not in vars(module):
            module.__class__ = classes[type(module)]
        elif _is_left_behind(module, classes):
            skipped.append(f"{name or 'the module itself'} ({type(module).__name__})")
    if skipped:
        warnings.warn(
            f"isonorm.{verb} left these layers alone, since they may do more than their base "
            f"class: {', '.join(skipped)}.",
            stacklevel=3,
        )


def _is_left_behind(module: nn.Module, classes: Mapping[type[nn.Module], type[nn.Module]]) -> bool:
    if isinstance(module, tuple(_THEIRS)):
        return classes is _THEIRS
    return classes is _OURS and isinstance(module, (*_OURS, nn.modules.batchnorm._NormBase))
