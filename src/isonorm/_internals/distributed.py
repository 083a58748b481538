"""DDP, FSDP, distributed optimizers and distributed checkpoints."""

import inspect
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling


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
    return [
        r for g in groups if g is not None for r in torch.distributed.get_process_group_ranks(g)
    ]


def is_flattened(module: Any) -> bool:
    """Whether `FullyShardedDataParallel` has taken a module's weight."""
    weight = module._parameters.get("weight")
    return weight is None or getattr(weight, "_fsdp_flattened", False)


def optimizer_across_ranks(stepping: Any) -> tuple[str, Any] | None:
    """The name and the group of an optimizer that is about to broadcast or average parameters.

    `PostLocalSGDOptimizer` runs no hooks, so it shows only as the caller of the one that it wraps.
    """
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(stepping).__mro__):
        return "ZeroRedundancyOptimizer", stepping.process_group
    frame = None if is_dynamo_compiling() else inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == "PostLocalSGDOptimizer.step":
            return "PostLocalSGDOptimizer", frame.f_locals["self"].averager.process_group
        frame = frame.f_back
    return None


def checkpoint_name(model: torch.nn.Module, name: str) -> str:
    """A submodule's name in torch.distributed.checkpoint, which leaves out wrappers like DDP."""
    from torch.distributed.checkpoint.state_dict import _get_fqns  # slow to import

    (weight,) = _get_fqns(model, f"{name}.weight".lstrip("."))
    return weight.removesuffix("weight").rstrip(".")
