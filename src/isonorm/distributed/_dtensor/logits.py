"""DTensor logits, for the functions that give a result for each row, or for all rows together."""

from collections.abc import Callable

from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Ranks
from isonorm._core.values import require
from isonorm._internals.tensors import is_dtensor

from .. import _shards as shards
from .._exchange import FAULTS, Exchange
from .sharding import Sharding, check_group


class Logits:
    """A DTensor with its classes along `dim`.

    `classes` are the ranks that hold this rank's rows, each with other classes. `rows` are the
    ranks that hold this rank's classes, each with other rows.
    """

    def __init__(self, x: Tensor, dim: int, group: Ranks) -> None:
        shards.check_has_classes(x)
        check_group(x, group)
        self.sharding, self.dim = Sharding(x), dim
        self.shard, self.offset = self.sharding.shard(), self.sharding.window(dim)[0]
        self.classes = self.sharding.grid([dim])
        self.rows = self.sharding.grid([d for d in range(x.dim()) if d != dim])
        self._plain_target: Tensor | None = None

    def local_target(self, target: Tensor, ignore_index: int) -> Tensor:
        sharding = self.sharding
        shards.check_target(sharding.x, target, self.dim)
        if self.rows.groups and not is_dtensor(target):  # check the other ranks' rows too
            ignored = shards.checked_ignore_index(ignore_index)
            shards.check_target_range(target.long(), sharding.shape[self.dim], ignored)
            self._plain_target = target
        return sharding.local_part("target", target, sharding.without(self.dim)).long()

    def per_row(self, local: Tensor, keepdim: bool = False) -> Tensor:
        dims = self.sharding.without(self.dim)
        return self.sharding.wrap(local, {d: d for d in dims} if keepdim else dims)

    def replicated(self, local: Tensor) -> Tensor:
        return self.sharding.wrap(local, {})

    def sum_over_rows(
        self, call: str, sums: Callable[[], tuple[Tensor, dict[str, float]]], count: int
    ) -> Tensor:
        """Add up `count` numbers over the ranks of `rows`.

        `sums` returns this rank's, and the settings to compare. If it raises, all the ranks do.
        """
        exchange = Exchange(self.shard, self.rows, call)
        try:
            local, exchange.settings = sums()
        except FAULTS as error:
            exchange.error, local = error, self.shard.new_zeros(count)
        plain = self._plain_target
        digest = [0] if plain is None else collectives.digest_of_indices(plain).view(1)
        tables, digests = exchange.gather(local, digest)
        if plain is not None:
            rule = "a plain target is the whole, so its checksum must be the same on every rank"
            require(digests == digests[0], digests, rule, "Pass this rank's rows as a DTensor.")
        return collectives.sum_once(local, self.rows, tables.sum(0))
