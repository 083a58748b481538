"""The private attributes of an `nn.Module`: its own tensors and children, and its hooks."""

import operator

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.module import _has_any_global_hook

BatchNormBase = _BatchNorm
InstanceNormBase = _InstanceNorm
NormBase = _NormBase
ConvBase = _ConvNd

forward_hooks_of = operator.attrgetter("_forward_hooks", "_forward_pre_hooks")

_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CALL_HOOK_OPTIONS = (
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"),
    *("_forward_hooks_always_called", "_is_full_backward_hook"),
)
_call_hooks_of = operator.attrgetter(*_CALL_HOOKS)


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The dictionary itself, with the entries that are None. So too for buffers and children."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def has_call_hooks(module: nn.Module) -> bool:
    """Whether a call of the module runs any hook, its own or a global one."""
    return any(_call_hooks_of(module)) or bool(_has_any_global_hook())


def share_call_hooks(source: nn.Module, target: nn.Module) -> None:
    """The hooks' handles go on working, since they refer to the same dictionaries."""
    vars(target).update({name: vars(source)[name] for name in (*_CALL_HOOKS, *_CALL_HOOK_OPTIONS)})
