"""The rows of one call of a head: the ranks agree on it, and each gets the rows of all."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import computed_dtype
from isonorm._core.values import Require
from isonorm._internals.tensors import is_dtensor, waited_for
from isonorm._ops.autograd import needs_grad

from .._dtensor.sharding import Sharding, mesh_ranks, redistributed
from .._exchange import FAULTS, Exchange
from .._joining import Cat

if TYPE_CHECKING:
    from .base import Head

_DIGEST = 8  # how many numbers the ranks compare of a batch, and of each of two rows of the weight


class Batch:
    """The constructor exchanges sizes in one collective, and raises on all ranks after a fault.

    Args:
        head: The head that is called.
        input: The features, (*, H). Without `has_features`, the ids of `embed`, (*).
        target: A class for each row of the features, (*), or None.
        check: Checks shapes and dtypes, and returns the numbers that the ranks must agree on.
        select: Checks this rank's ids, and returns which rows to keep, or None for all.
    """

    ids: Tensor  # this rank's targets or ids, flattened, if the call has any
    replicas: int  # of the backbone, whose gradients DDP or FSDP will average
    _x: Tensor  # this rank's features, (rows, H), if the call has any

    def __init__(
        self,
        head: Head,
        input: Any,
        target: Tensor | None,
        check: Callable[[], dict[str, float]],
        select: Callable[[Tensor, Require], Tensor | None] | None = None,
        has_features: bool = True,
    ) -> None:
        group, is_split = head.process_group, head.batch == "split"
        self.group, self.is_split, self._input = group, is_split, input
        exchange, rows, valid = Exchange(input, group, "a head"), 0, None
        self._dims = {d: d for d in range(input.dim() - has_features)}  # those of the rows
        try:
            # Redistributing may take collectives, so it comes before any check can raise.
            self._sharding = self._by_rows() if is_dtensor(input) else None
            if self._sharding is not None and target is not None and is_dtensor(target):
                with contextlib.suppress(*FAULTS):  # the checks have the better message
                    target = redistributed(target.long(), self._sharding.placements_for(self._dims))
            exchange.settings = check()
            self._flatten(input, target, has_features)
            rows = math.prod(self._shape)
            valid = None if select is None else select(self.ids, exchange.require)
        except FAULTS as error:
            exchange.error = error

        kept = [rows] if valid is None else valid.sum().view(1)
        digest: Tensor | list[int] = [0] * _DIGEST
        corner: Tensor | list[int] = [0] * 2 * _DIGEST
        if exchange.error is None and collectives.world_size(group) > 1:
            corner = _corner(head.weight)
            if not is_split and has_features:
                digest = _digest_of_features(self._x, valid)
            elif not is_split:
                digest = collectives.digest_of_indices(self.ids).expand(_DIGEST)
        tables = exchange.gather([rows, needs_grad(input)], kept, digest, corner, wait=True)
        all_rows, flags = tables[0].long().T.tolist()
        self.sizes = tables[1].flatten().long().tolist()
        _require_different_shards(tables[3].tolist())
        if not is_split:
            _require_replicated(
                all_rows, self.sizes, tables[2].tolist(), input if has_features else None
            )

        self._needs_grad, rank = any(flags), collectives.rank(group)
        self._own = slice(sum(self.sizes[:rank]), sum(self.sizes[: rank + 1]))
        self._kept = None  # the indices of the rows to keep, unless that is all of them
        if valid is not None and self.sizes[rank] < rows:  # `nonzero` would wait for the device
            self._kept = (~valid).byte().argsort(stable=True)[: self.sizes[rank]]

    def _flatten(self, input: Tensor, target: Tensor | None, has_features: bool) -> None:
        sharding, self.replicas = self._sharding, collectives.world_size(self.group)
        if sharding is not None:
            self.replicas //= sharding.mesh.size()
            target, input = sharding.local_part("target", target, self._dims), sharding.shard()
        elif is_dtensor(target):
            raise ArgumentError("a DTensor target needs a DTensor input. Call target.to_local().")
        self._shape = input.shape[: len(self._dims)]
        if has_features:
            self._x = waited_for(input).reshape(self._shape.numel(), input.shape[-1])
        if (ids := target if has_features else input) is not None:
            self.ids = ids.flatten().long()

    def _by_rows(self) -> Sharding:
        """Redistribute the input: each row to one rank, or to all if the batch is replicated."""
        from torch.distributed.tensor import Replicate, Shard  # slow to import

        x = self._input
        if not self.is_split:
            return Sharding(redistributed(x, [Replicate() for _ in x.placements]))
        ranks = mesh_ranks(x.device_mesh)
        if not self._dims or not ranks <= set(collectives.members(self.group)):
            raise ArgumentError(
                "a DTensor in a split batch needs rows, and a mesh within the head's group: got "
                f"shape {tuple(x.shape)} on a mesh of {len(ranks)}. Pass its local shard."
            )
        by_rows = [
            p if type(p) is Shard and p.dim in self._dims else Shard(0) for p in x.placements
        ]
        return Sharding(redistributed(x, by_rows))

    def features(self) -> Tensor:
        """The kept rows of all ranks, for each rank to multiply with its own classes."""
        x = self._kept_rows(self._x)
        x = x.to(computed_dtype(x.dtype))  # so that a 16-bit gradient is summed in float32
        if self._needs_grad and torch.is_grad_enabled():
            x = collectives.tracked(x)
        if not self.is_split:
            return collectives.share(x, self.group)
        return Cat.apply(_with_scaled_gradient(x, self.replicas), 0, self.sizes, self.group)

    def all_ids(self) -> Tensor:
        ids = self._kept_rows(self.ids)
        return Cat.apply(ids, 0, self.sizes, self.group) if self.is_split else ids

    def watched(self, losses: Tensor) -> Tensor:
        """Make the losses' backward raise if DTensor features are written in place before it."""
        if self._sharding is not None:
            self._sharding.writes.check_before_backward(losses)
        return losses

    def _kept_rows(self, rows: Tensor) -> Tensor:
        return rows if self._kept is None else rows.index_select(0, self._kept)

    def own(self, results: Tensor, averaged: bool = False) -> Tensor:
        """This rank's part of the results for all ranks' kept rows, shaped like its input.

        `averaged` divides their gradient by `replicas`. It is for embeddings, whose gradient comes
        back through the backbone, and so carries the factor that `features` gave it.
        """
        if self.is_split:
            results = _with_scaled_gradient(results, 1 / self.replicas) if averaged else results
            results = collectives.share(results, self.group)[self._own]
        if self._kept is not None:
            blank = results.new_zeros(self._shape.numel(), *results.shape[1:])
            results = blank.index_copy(0, self._kept, results)
        results = results.view((*self._shape, *results.shape[1:])).clone()
        if self._sharding is None:
            return results
        given = self._input.placements
        wanted = [
            p if p.is_replicate() or getattr(p, "dim", None) in self._dims else own
            for p, own in zip(given, self._sharding.placements, strict=True)
        ]
        return redistributed(self._sharding.wrap(results, self._dims), wanted)


def _digest_of_features(x: Tensor, valid: Tensor | None) -> Tensor:
    """Weighted sums of the kept rows, which differ by about as much as the features do."""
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
    """Catch a shard that was copied to another rank.

    Equal shards are fine after a constant initialization, which shows as repeated values.
    """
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


def _with_scaled_gradient(x: Tensor, factor: float) -> Tensor:
    """DDP and FSDP average the replicas' gradients, where they should be summed."""
    if needs_grad(x):
        x = x.view_as(x)  # so that the hook is not on the caller's tensor
        x.register_hook(lambda grad: grad * factor)
    return x
