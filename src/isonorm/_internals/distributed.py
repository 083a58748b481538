"""DDP, FSDP, distributed optimizers and distributed checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _foreach_utils


def ignore_in_ddp(model: torch.nn.Module, names: list[str]) -> None:
    names = [*names, *(f".{name}" for name in names if "." not in name)]  # the reducer's spelling
    ignored = sorted({*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names})
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, ignored)


def ranks_of_fsdp1(wrapper: Any, name: str) -> list[int] | None:
    """The ranks of a `FullyShardedDataParallel`, if `name` is that of the module that it wraps."""
    if name != "_fsdp_wrapped_module":
        return None
    groups = wrapper.process_group, vars(wrapper).get("_inter_node_pg")
    return [r for g in groups if g is not None for r in dist.get_process_group_ranks(g)]


def is_flattened(module: torch.nn.Module) -> bool:
    """Whether `FullyShardedDataParallel` has taken a module's weight."""
    weight = module._parameters.get("weight")
    return weight is None or getattr(weight, "_fsdp_flattened", False)


def allow_foreach(kind: type[Tensor]) -> type[Tensor]:
    """Let torch clip a list that has this subclass in one fused call, as it does for DTensor."""
    _foreach_utils._foreach_supported_types.append(kind)
    return kind


def hook_gradient_first(
    parameter: Tensor, before: Callable[[Tensor], None], after: Callable[[Tensor], None]
) -> None:
    """Register hooks for before and after accumulation, once, and ahead of all others."""
    if after in (parameter._post_accumulate_grad_hooks or {}).values():
        return
    for handle in (
        parameter.register_hook(before),
        parameter.register_post_accumulate_grad_hook(after),
    ):
        hooks = handle.hooks_dict_ref()
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)  # autograd reads the order of the plain dict


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def group_of_collective(args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
    """The group in a collective's arguments. A functional collective has its name last."""
    if args and isinstance(args[-1], str):
        return dist.distributed_c10d._resolve_process_group(args[-1])  # type: ignore[attr-defined, arg-type]
    return next((a for a in args if isinstance(a, dist.ProcessGroup)), kwargs.get("group"))


def checkpoint_name(model: torch.nn.Module, name: str) -> str:
    """A submodule's name in torch.distributed.checkpoint, which leaves out wrappers like DDP."""
    from torch.distributed.checkpoint.state_dict import _get_fqns  # slow to import

    (weight,) = _get_fqns(model, f"{name}.weight".lstrip("."))
    return weight.removesuffix("weight").rstrip(".")
