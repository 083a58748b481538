"""The gradient of a batch that calls had used in its packed form before it became padded.

Their gradients go to the packed values and pass the padded tensor by. So whoever asks for the
gradient of that tensor afterwards, as attribution does of a hidden state, is answered from there.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm._core import torch_internals

from .errors import PaddingError


class Bypass(NamedTuple):
    place: Any  # `place_in_graph` when it was unpacked. Once a write changes that, the bypass ends.
    pieces: Sequence[Tensor]
    padded: Callable[[Sequence[Tensor | None]], Tensor]  # from the gradients of the pieces
    is_view: bool  # its own gradient then does not flow on into the pieces, and must be added


def place_in_graph(x: Tensor, is_view: bool) -> Any:
    """A view gets a new node after any write, and another tensor only after one with grad."""
    return torch_internals.version(x) if is_view else x.grad_fn


def bypass_of(x: Any) -> Bypass | None:
    bypass = getattr(x, "_bypass", None)
    if bypass is None:
        return None
    with torch_internals.overrides_ignored():
        return bypass if bypass.place == place_in_graph(x, bypass.is_view) else None


def sources_of(x: Any) -> list[Any]:
    """The tensors from whose gradients `total_for(x)` makes that of `x`."""
    bypass = bypass_of(x)
    return [x] if bypass is None else [*bypass.pieces, *[x] * bypass.is_view]


def total_for(x: Any) -> Callable[[Sequence[Any]], Tensor | None]:
    """A function from the gradients of `sources_of(x)` to that of `x`.

    It holds no tensor, so a hook may keep it.
    """
    bypass = bypass_of(x)
    if bypass is None:
        return lambda grads: grads[0]
    count, padded = len(bypass.pieces), bypass.padded

    def total(grads: Sequence[Any]) -> Tensor | None:
        with torch_internals.overrides_ignored():
            terms = [padded(grads[:count])] if any(g is not None for g in grads[:count]) else []
            terms += [grad for grad in grads[count:] if grad is not None]
            return sum(terms[1:], terms[0]) if terms else None

    return total


def observe(x: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    """`x.register_hook`, for a hook that leaves the gradient as it is."""
    total = total_for(x)

    def on_gradients(grads: Sequence[Any]) -> None:
        if (grad := total(grads)) is None:
            return
        version, result = torch_internals.version(grad), hook(grad)
        if (result is not None and result is not grad) or version != torch_internals.version(grad):
            raise PaddingError(
                "a hook that changes a gradient must be registered before the model uses the "
                "tensor: got one from after the call. Register it in a forward hook of the "
                "submodule that makes the tensor."
            )

    return torch.autograd.graph.register_multi_grad_hook(sources_of(x), on_gradients)


def retain(x: Tensor) -> None:
    """`x.retain_grad()`."""
    if vars(x).setdefault("_retained", False):
        return
    vars(x)["_retained"], reference = True, weakref.ref(x)

    def keep(grad: Tensor) -> None:
        if (owner := reference()) is not None:
            if bypass_of(owner) is None:
                raise PaddingError(
                    "a tensor that the model has used must not be written in place after "
                    "retain_grad(): got one that was. Call retain_grad() after the write."
                )
            with torch_internals.overrides_ignored(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that it is no leaf
                owner.grad = grad if owner.grad is None else owner.grad + grad

    observe(x, keep)
