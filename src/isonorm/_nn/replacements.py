"""The conversions that users register, which put another module in a layer's place."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from torch import Tensor, nn

from isonorm._internals.modules import children_of, has_call_hooks, share_call_hooks

Conversion: TypeAlias = Callable[[nn.Module], nn.Module | None]
CONVERSIONS: dict[type[nn.Module], Conversion] = {}

_ORIGINAL = "_isonorm_original"


class Original(NamedTuple):
    """Stored on a replacement. The tuple keeps the layer out of `modules()` and the state dict."""

    layer: nn.Module
    shared: dict[str, str]  # for each tensor that both have, from its old name to its new one


def is_replacement(module: nn.Module) -> bool:
    return _ORIGINAL in vars(module)


def registered(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost layers that have a conversion, other than the root and the replacements."""
    seen = {id(root)}

    def inside(prefix: str, parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if id(child) in seen or is_replacement(child):
                continue
            seen.add(id(child))
            if type(child) in CONVERSIONS:
                yield prefix + name, child
            else:
                yield from inside(f"{prefix}{name}.", child)

    return inside("", root)


def replacement_for(layer: nn.Module) -> nn.Module | None:
    new = CONVERSIONS[type(layer)](layer)
    if new is not None and not isinstance(new, nn.Module):
        raise TypeError(
            f"the conversion of {type(layer).__name__} must return a torch.nn.Module, or None to "
            f"decline: got {type(new).__name__}."
        )
    return new


def replace(root: nn.Module, pairs: list[tuple[nn.Module, nn.Module]]) -> None:
    """For each (old, new) pair, put the new layer wherever the old one occurs."""
    _swap(root, {id(old): new for old, new in pairs})
    for old, new in pairs:
        if new is old:
            continue
        names = {id(tensor): name for name, tensor in _tensors(new).items()}
        shared = {name: names[id(t)] for name, t in _tensors(old).items() if id(t) in names}
        vars(new)[_ORIGINAL] = Original(old, shared)
        if new.training != old.training:
            new.train(old.training)
        if old not in new.modules() and not has_call_hooks(new):
            share_call_hooks(old, new)


def restore(root: nn.Module) -> None:
    originals = {}
    for new in root.modules():
        if new is root or not is_replacement(new):
            continue
        old, shared = vars(new).pop(_ORIGINAL)
        tensors = _tensors(new)
        for name, new_name in shared.items():  # `.to()` puts other tensors in place of buffers
            owner, _, attribute = name.rpartition(".")
            if new_name in tensors:
                setattr(old.get_submodule(owner), attribute, tensors[new_name])
        if old.training != new.training:
            old.train(new.training)
        originals[id(new)] = old
    _swap(root, originals)


def _swap(root: nn.Module, others: dict[int, nn.Module]) -> None:
    for parent in list(root.modules()):
        for name, child in list(children_of(parent).items()):
            if id(child) in others:
                setattr(parent, name, others[id(child)])


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])
