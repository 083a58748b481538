"""Room to work in, and the way from there to the output."""

from typing import Any

import torch
from torch import Tensor

from isonorm._kernels.memory import output_like


def new_room(x: Tensor) -> Tensor:
    return output_like(x, torch.float32)


def room_for(t: Any) -> Tensor:
    """The output, unless it is too narrow, or still holds the gradient."""
    is_free = t.out is not None and t.out.dtype == torch.float32 and t.out is not t.grad
    return t.out if is_free else new_room(t.x)


def valid(values: Tensor, mask: Tensor | None, padding: float = 0.0) -> Tensor:
    return values if mask is None else torch.where(mask, values, padding)


def clear_padding(room: Tensor, mask: Tensor | None, padding: float = 0.0) -> Tensor:
    return room if mask is None else room.masked_fill_(~mask, padding)


def finish(t: Any, room: Tensor, padding: float = 0.0) -> None:
    if clear_padding(room, t.mask, padding) is not t.out:
        t.out.copy_(room)
