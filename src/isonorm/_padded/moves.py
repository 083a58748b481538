"""A batch whose valid positions were moved to the front, and the plain tensors that were not."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .errors import Refusal
from .padding import Dim, Padding, has_batch


def note_moved(lengths: Tensor, origin: Tensor) -> None:
    """Record the mask that a batch's valid positions came from. Plain tensors still follow it."""
    vars(lengths)["_origin"] = origin


def moved_from(dim: Dim) -> Tensor | None:
    if torch.compiler.is_compiling():
        return None
    origins = (vars(f.lengths).get("_origin") for f in dim if f.lengths is not None)
    return next((origin for origin in origins if origin is not None), None)


def require_moved_too(x: Tensor, held: Sequence[Dim]) -> None:
    """Refuse a plain operand with a value per sample and position, such as a tokenizer's labels.

    `held` is what its dimensions line up with. One that has the batch's new mask has moved too.
    """
    pairs = zip(held, x.shape, strict=True)
    dims = [dim if size == math.prod([f.size for f in dim]) else () for dim, size in pairs]
    d = next((d for d, dim in enumerate(dims) if moved_from(dim) is not None), None)
    if d is None or not any(map(has_batch, dims)) or (x == x.narrow(d, 0, 1)).all():
        return
    origin, agrees = moved_from(dims[d]), (x != 0) == Padding(dims).mask(x.device)
    assert origin is not None
    could_be_origin = torch.equal(origin.flip(1), ~origin)  # then it may invert the new mask
    if not (agrees.all() or (x.dtype == torch.bool and not agrees.any() and not could_be_origin)):
        raise Refusal(
            "a plain operand must line up with the batch, whose valid positions have moved to the "
            f"front: got one of shape {tuple(x.shape)}",
            "Wrap it with the same mask, as as_padded(tensor, mask=mask, dim=1).",
        )
