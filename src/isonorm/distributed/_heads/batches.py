"""The rows of one call of a head: the ranks agree on it, and each gets the rows of all."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import computed_dtype
from isonorm._core.values import Require
from isonorm._internals.tensors import arrived, is_dtensor
from isonorm._ops.autograd import needs_grad

from .._dtensor.sharding import Sharding, placed, ranks_of
from .._exchange import FAULTS, Exchange
from .._joining import join

_DIGEST = 8  # the numbers that stand for a batch, and for each of two rows of a weight


class Batch:
    """Making one takes a collective, which raises on all ranks if any has a fault.

    Args:
        x: The features, (*, H), or None if the call has none.
        ids: A class for each row, (*), or None.
        weight: This rank's shard.
        check: Checks shapes and dtypes, and returns the numbers that the ranks must agree on.
        select: Checks this rank's ids, and says which of their rows count, or None for all.
    """

    def __init__(
        self,
        x: Any,
        ids: Any,
        weight: Tensor,
        group: Group,
        is_split: bool,
        check: Callable[[], dict[str, float]],
        select: Callable[[Tensor, Require], Tensor | None] | None = None,
    ) -> None:
        self.group, self.is_split = group, is_split
        given = self._given = ids if x is None else x
        exchange, rows, valid = Exchange(given, group), 0, None
        self._dims = {d: d for d in range(given.dim() - (x is not None))}
        try:
            # These may take collectives, so a rank with a fault must get this far too.
            self._sharding = self._by_rows(given) if is_dtensor(given) else None
            if self._sharding is not None and x is not None and is_dtensor(ids):
                with contextlib.suppress(*FAULTS):  # the checks have the better message
                    ids = placed(ids.long(), self._sharding.along(self._dims))
            exchange.settings = check()
            self._flatten(x, ids)
            rows = math.prod(self._shape)
            valid = None if select is None else select(self.ids, exchange.require)
        except FAULTS as error:
            exchange.error = error
        kept = [rows] if valid is None else valid.sum().view(1)
        digest: Tensor | list[int] = [0] * _DIGEST
        corner: Tensor | list[int] = [0] * 2 * _DIGEST
        if exchange.error is None and collectives.world_size(group) > 1:
            corner = _corner(weight)
            if not is_split and x is None:
                digest = collectives.digest_of_indices(self.ids).expand(_DIGEST)
            elif not is_split:
                digest = _sketch(self._x, valid)
        tables = exchange.gather([rows, needs_grad(given)], kept, digest, corner, wait=True)
        all_rows, flags = tables[0].long().T.tolist()
        self.sizes = tables[1].flatten().long().tolist()
        _require_different_shards(tables[3].tolist())
        if not is_split:
            _require_replicated(all_rows, self.sizes, tables[2].tolist(), x)
        self._needs_grad, rank = any(flags), collectives.rank(group)
        self._own = slice(sum(self.sizes[:rank]), sum(self.sizes[: rank + 1]))
        self._kept = None  # it is found by a sort, which makes the host wait for nothing
        if valid is not None and self.sizes[rank] < rows:
            self._kept = (~valid).byte().argsort(stable=True)[: self.sizes[rank]]

    def _flatten(self, x: Any, ids: Any) -> None:
        sharding, self.replicas = self._sharding, collectives.world_size(self.group)
        if sharding is not None:
            self.replicas //= sharding.mesh.size()
            ids = sharding.shard() if x is None else sharding.cut("target", ids, self._dims)
            x = None if x is None else sharding.shard()
        elif is_dtensor(ids):
            raise ArgumentError("a DTensor target needs a DTensor input. Call target.to_local().")
        self._shape = ids.shape if x is None else x.shape[:-1]
        self._x: Any = None if x is None else arrived(x).reshape(self._shape.numel(), x.shape[-1])
        self.ids: Any = None if ids is None else ids.flatten().long()

    def _by_rows(self, x: Any) -> Sharding:
        """With every row on one rank of its mesh, or on all if the batch is replicated."""
        from torch.distributed.tensor import Replicate, Shard  # slow to import

        if not self.is_split:
            return Sharding(placed(x, [Replicate() for _ in x.placements]))
        ranks = ranks_of(x.device_mesh)
        if not self._dims or not ranks <= set(collectives.members(self.group)):
            raise ArgumentError(
                "a DTensor in a split batch needs rows, and a mesh within the head's group: got "
                f"shape {tuple(x.shape)} on a mesh of {len(ranks)}. Pass its local shard."
            )
        by_rows = [
            p if type(p) is Shard and p.dim in self._dims else Shard(0) for p in x.placements
        ]
        return Sharding(placed(x, by_rows))

    def features(self) -> Tensor:
        """Those of all ranks' rows that count, for each rank to use with its own classes."""
        x = self._counting(self._x)
        x = x.to(computed_dtype(x.dtype))  # so that its gradient is summed wide, and rounded once
        if self._needs_grad and torch.is_grad_enabled():
            x = collectives.tracked(x)
        if not self.is_split:
            return collectives.share(x, self.group)
        return join(_ScaleGradient.apply(x, self.replicas), 0, self.sizes, self.group)

    def all_ids(self) -> Tensor:
        ids = self._counting(self.ids)
        return join(ids, 0, self.sizes, self.group) if self.is_split else ids

    def watched(self, losses: Tensor) -> Tensor:
        """Their backward raises if the features have been written since."""
        if self._sharding is not None:
            self._sharding.writes.pass_on_before(losses)
        return losses

    def _counting(self, rows: Tensor) -> Tensor:
        return rows if self._kept is None else rows.index_select(0, self._kept)

    def own(self, results: Tensor, averaged: bool = False) -> Tensor:
        """From a replicated result for each row that counts, to this rank's, shaped as its input.

        The gradient that they get is `averaged` over the replicas if it has come through the model.
        """
        if self.is_split:
            results = _ScaleGradient.apply(results, 1 / self.replicas) if averaged else results
            results = collectives.share(results, self.group)[self._own]
        if self._kept is not None:
            blank = results.new_zeros(self._shape.numel(), *results.shape[1:])
            results = blank.index_copy(0, self._kept, results)
        results = results.view((*self._shape, *results.shape[1:])).clone()
        if self._sharding is None:
            return results
        given = self._given.placements
        wanted = [
            p if p.is_replicate() or getattr(p, "dim", None) in self._dims else own
            for p, own in zip(given, self._sharding.placements, strict=True)
        ]
        return placed(self._sharding.result(results, self._dims), wanted)


def _sketch(x: Tensor, valid: Tensor | None) -> Tensor:
    """Weighted sums of the rows that count, which differ by about as much as the features do."""
    x = x.detach() if valid is None else torch.where(valid[:, None], x.detach(), 0)
    weights = torch.arange(len(x), device=x.device, dtype=torch.float32).cos().to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        sums = (weights @ x).to(computed_dtype(x.dtype))
    return F.pad(sums, (0, -len(sums) % _DIGEST)).view(-1, _DIGEST).sum(0)


def _corner(weight: Tensor) -> Tensor:
    """The first values of the first two rows, or zeros where it has none."""
    corner = weight.detach()[:2, :_DIGEST].flatten()
    return corner if len(corner) == 2 * _DIGEST else F.pad(corner, (0, 2 * _DIGEST - len(corner)))


def _require_different_shards(corners: list[list[float]]) -> None:
    """Shards may be alike after a constant initialization, but then their values repeat too."""
    for rank, corner in enumerate(corners):
        if (first := corners.index(corner)) == rank:
            continue
        sizes = [abs(value) for value in corner if value]
        if len(set(sizes)) > max(len(sizes) / 2, 2):
            raise ArgumentError(
                f"a head's ranks hold different classes: got the same weights on ranks {first} and "
                f"{rank}. Leave the head out of whatever broadcasts or averages parameters, as "
                "PostLocalSGDOptimizer does. To initialize it yourself, give load_state_dict the "
                "weights of all classes."
            )


def _require_replicated(
    rows: list[int], kept: list[int], digests: list[list[float]], x: Tensor | None
) -> None:
    """Targets that differ in other ways show later, where the ranks merge their logits."""
    fix = 'Use batch="split".'
    if len(set(rows)) > 1:
        raise ArgumentError(f"a replicated batch has one number of rows: got {rows}. {fix}")
    distance = max(math.dist(digests[0], digest) for digest in digests)
    if len(set(kept)) > 1 or (x is None and distance > 0):
        raise ArgumentError(
            f"a replicated batch has the same targets and ids on every rank: got others. {fix}"
        )
    if x is None or not distance > 0:
        return
    # Kernels that add in no fixed order may round differently on each rank.
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    if distance > torch.finfo(dtype).eps ** 0.5 * math.hypot(*digests[0]):
        raise ArgumentError(
            "a replicated batch has the same targets and features on every rank: got other "
            "features in the rows that count. Give the ranks the same seed for dropout, reduce a "
            'partial sum first, or use batch="split".'
        )


class _ScaleGradient(torch.autograd.Function):
    """DDP and FSDP average the replicas' gradients, where they should be summed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
