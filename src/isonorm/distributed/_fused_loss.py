"""The sharded cross entropy on a GPU: a handful of launches, and no wait for the device."""

import importlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.devices import is_eager_cpu
from isonorm._core.spec import APPLY, SOFTMAX, Operands, Spec
from isonorm._internals.operators import assert_async
from isonorm._ops import selfcheck, stages
from isonorm._ops.backward import backward_route, run
from isonorm._ops.routing import Route

from . import _shards as shards
from ._cross_entropy import Terms, logits_gradient
from ._exchange import Exchange


class Options(NamedTuple):
    offset: int
    ignore_index: int
    smoothing: float
    reduction: str
    dtype: torch.dtype


def is_fused(x: Tensor, route: Route | None) -> bool:
    return _fits(x, route) and selfcheck.passes("fused cross entropy", _compare, x.device, x.dtype)


def _fits(x: Tensor, route: Route | None) -> bool:
    """Under `torch.compile` the route is an op, and the compiler fuses the torch version itself."""
    if route is None or route.as_op or route.backend != "triton":
        return False
    return x.is_contiguous() or x.movedim(shards.class_dim(x), -1).is_contiguous()


def _compare(device: torch.device, dtype: torch.dtype) -> None:
    """The self-check: on this rank alone, compare the fused loss with torch's in float64."""
    logits = (selfcheck.noise(4, 24) * 3).to(dtype)
    target = torch.tensor([3, 23, -100, 0], device="cpu")
    wide, x = logits.double().requires_grad_(), logits.to(device).requires_grad_()
    wanted = torch.nn.functional.cross_entropy(wide, target, label_smoothing=0.1)
    exchange, options = Exchange(x, collectives.Grid(())), Options(0, -100, 0.1, "mean", dtype)
    loss = FusedLoss.apply(x, target.to(device)[:, None], None, exchange, options)
    grads = [torch.autograd.grad(y, leaf)[0] for y, leaf in ((loss, x), (wanted, wide))]
    selfcheck.assert_near([loss, grads[0]], [wanted, grads[1]], dtype)


def _launch(name: str, x: Tensor, options: Options, ranks: int, /, **given: Tensor | None) -> None:
    """Run a kernel of `_triton_loss`, which is imported late because it imports Triton."""
    kernels, dim = importlib.import_module(f"{__package__}._triton_loss"), shards.class_dim(x)
    width, positions = x.shape[dim], math.prod(x.shape[dim + 1 :])
    logits = x.numel() // width, positions, width, x.is_contiguous()
    tensors = {pointer: t for pointer, t in given.items() if t is not None}
    key = logits, options, ranks, tuple(tensors), tuple(t.dtype for t in tensors.values()), x.device
    kernels.launcher_for(getattr(kernels, name), *key)(tuple(tensors.values()))


class FusedLoss(torch.autograd.Function):
    """A rank with a fault or no classes runs the unfused loss, so both send the same tables."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        exchange: Exchange,
        options: Options,
    ) -> Tensor:
        x, route, dim = logits.resolve_neg(), Route("triton", False), shards.class_dim(logits)
        width, ranks = x.shape[dim], collectives.world_size(exchange.group)
        weight = None if weight is None else weight.resolve_neg().contiguous()
        valid = x.new_empty(target.shape, dtype=torch.bool)
        picked = x.new_empty((3, *target.shape), dtype=torch.float64)
        inputs = dict(x=x, target=target.contiguous(), weight=weight)
        _launch("pick", x, options, ranks, **inputs, valid=valid, picked=picked)
        table = stages.reduce(route, x, valid, dim, weight, options.smoothing > 0)
        weights = [width] if weight is None else weight.sum(0, keepdim=True, dtype=torch.float64)
        tables = exchange.pieces([options.offset, width], weights, picked, table)
        gathered = exchange.send(tables)

        terms, share = picked.new_empty((6, *target.shape)), picked.new_empty(())
        rows = target.squeeze(dim).shape if options.reduction == "none" else ()
        loss, ok = x.new_empty(rows, dtype=options.dtype), valid.new_empty(())
        shared = dict(gathered=gathered, sums=picked.new_empty(target.numel() + 3), loss=loss)
        _launch("merge_ranks", x, options, ranks, **shared, terms=terms)
        _launch("finish", x, options, ranks, **shared, share=share, ok=ok)
        if is_eager_cpu(ok) and not ok:  # run the host's checks, which raise a precise error
            found, _, everyones, _ = exchange.received(gathered, tables)
            shards.check_targets(everyones[:, 0], shards.count_classes(found), options.ignore_index)
        assert_async(ok, "a rank has a bad target, class_offset or argument.")
        ctx.save_for_backward(logits, weight, valid, picked, terms, share)
        ctx.settings = options, exchange.group, ranks
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, valid, picked, terms, share = ctx.saved_tensors
        (options, group, ranks), dim = ctx.settings, shards.class_dim(x)
        route, smoothed = backward_route(Route("triton", False), grad), options.smoothing > 0
        if route is None or not _fits(x, route):
            own = shards.pick(x.detach(), dim, picked[0].long(), options.offset, valid)
            rows = grad.unsqueeze(dim) if options.reduction == "none" else grad
            saved = x, weight, valid, own.column, own.owned, terms[5], Terms(*terms[:5])
            dx = logits_gradient(rows.double() * share, saved, (dim, smoothed, route, group))
            return dx, None, None, None, None
        table = terms.new_empty((3, *valid.shape), dtype=torch.float32)
        shared = dict(grad=grad.resolve_neg().contiguous(), terms=terms, share=share)
        _launch("scale_gradient", x, options, ranks, **shared, table=table)
        operands = Operands(x, valid, weight=weight if smoothed else None, statistics=table)
        dx = run(Spec(SOFTMAX, (dim,), stages=APPLY), operands, route)[0]
        _launch("scale_gradient", dx, options, ranks, **shared, x=dx, weight=weight, picked=picked)
        return dx, None, None, None, None
