"""Softmax and its logarithm. `t` has the operands and results, by name."""

from typing import Any

import torch

from isonorm._core.spec import APPLY, REDUCE, Spec

from .buffers import finish, room_for, valid


def forward(spec: Spec, t: Any) -> None:
    (dim,), room = spec.dims, room_for(t)
    weight = None if t.weight is None else t.weight.view(-1, *[1] * (t.x.dim() - dim - 1))
    if not spec.stages & REDUCE:
        peak, scale, offset = t.statistics
        torch.sub(t.x, peak, out=room)
        if not spec.log:
            room.exp_().mul_(scale)
        room.sub_(offset if weight is None else offset * weight)
        finish(t, room if t.grad is None else room.add_(t.grad), -torch.inf if spec.log else 0.0)
        return

    logits = valid(t.x, t.mask, -torch.inf)
    peak = logits.amax(dim, keepdim=True).float()
    shift = peak.nan_to_num(torch.nan, torch.inf, 0.0)
    torch.sub(logits, shift, out=room)
    if not spec.stages & APPLY:
        gaps = valid(room if weight is None else room * weight, t.mask) if spec.gaps else shift * 0
        t.table[0], t.table[2] = peak, -gaps.sum(dim, keepdim=True)
        t.table[1] = room.exp_().sum(dim, keepdim=True)
        return
    mass = room.exp_().sum(dim, keepdim=True).clamp_min(1.0)  # only a row of nothing has less
    if spec.log:
        finish(t, torch.sub(logits, shift, out=room).sub_(mass.log()), -torch.inf)
    else:
        finish(t, room.mul_(mass.reciprocal()))


def backward(spec: Spec, t: Any) -> None:
    """dx = y · (g − Σg·y), or for the logarithm dx = g − exp(y) · Σg."""
    (dim,), room, g, y = spec.dims, room_for(t), valid(t.grad, t.mask).float(), t.x.float()
    if spec.log:
        torch.exp(y, out=room).mul_(-g.sum(dim, keepdim=True)).add_(g)
        room.masked_fill_(y.amax(dim, keepdim=True) == -torch.inf, 0.0)
    else:
        along = torch.mul(g, y, out=room).sum(dim, keepdim=True)
        torch.sub(g, along, out=room).mul_(y)
    finish(t, room)
