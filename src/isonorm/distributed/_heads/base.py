"""What all heads share: the checks, the traffic of a batch, the loss and the ranking."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from isonorm._core import collectives
from isonorm._core.devices import wide_dtype
from isonorm._core.errors import ArgumentError
from isonorm._core.values import Require
from isonorm._internals.autograd import in_backward
from isonorm._internals.tensors import is_dtensor
from isonorm._ops.autograd import needs_grad
from isonorm._ops.checks import check_input, check_operand, check_tensor
from isonorm._ops.overrides import overridable

from .. import _ranking as ranking
from .. import _shards as shards
from .._exchange import Exchange
from .._losses import checked_options, loss_dtype
from . import randomness
from .batches import Batch
from .loss import TiledLoss
from .storage import ShardedModule, held_like
from .tiles import Geometry, Problem, sample_with_targets, tiles


class Head(ShardedModule):
    bias: nn.Parameter | None
    _embedded_for: int | None = None  # the replicas by which `embed` last divided a gradient

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool,
        *,
        batch: str = "split",
        sample_rate: float = 1.0,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        process_group: collectives.Group = None,
    ) -> None:
        if operator.index(in_features) < 1 or operator.index(num_classes) < 1:
            raise ArgumentError(
                f"a head needs features and classes: got {in_features} and {num_classes}."
            )
        super().__init__(num_classes, process_group)
        self.in_features, self.batch, self.sample_rate = in_features, batch, sample_rate
        self.label_smoothing, self.reduction = label_smoothing, reduction
        self.ignore_index = ignore_index
        self._checked_settings()
        empty = functools.partial(torch.empty, len(self.classes), device=device, dtype=dtype)
        self.weight = nn.Parameter(empty(in_features))
        self.register_parameter("bias", nn.Parameter(empty()) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters, and the sampler's seed, from one number of torch's generator."""
        self._seed, self._steps = randomness.new_seed(), 0
        for name, parameter in self.named_parameters(recurse=False):
            is_cut = is_dtensor(parameter) and not parameter.is_meta
            rows = parameter.to_local().new_empty(parameter.shape) if is_cut else parameter  # type: ignore[attr-defined]
            randomness.initialize(rows, self.classes, self._draw, self._seed, name)
            if is_cut:
                parameter.detach().copy_(held_like(parameter.detach(), rows))

    def _draw(self, block: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def _prepare(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Geometry]:
        """The features as they are multiplied, and how logits are made of them."""
        raise NotImplementedError

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The cross entropy of `(*, in_features)` features and `(*)` classes.

        A mean or a sum is over the rows of all ranks, and the same on each. With reduction="none"
        it is `(*)`, the losses of this rank's rows. A row whose target is `ignore_index`, or that
        is the padding of a `PaddedTensor`, is dropped before any work is done on it.
        """
        if torch.compiler.is_compiling():  # a compiler would unroll the loop over tiles
            return torch.compiler.disable(loss_of)(input, target, self)
        return loss_of(input, target, self)

    def _loss(self, input: Tensor, target: Tensor) -> Tensor:
        samples = self.training and self.sample_rate < 1

        def check() -> dict[str, float]:
            self._check_features(input)
            shards.check_target(input, target, input.dim() - 1)
            if samples and in_backward():
                raise ArgumentError(
                    "a head that samples cannot be checkpointed: it would draw other classes the "
                    "second time. It saves no logits, so leave it outside the checkpoint."
                )
            return self._agreed(-1, samples)

        def counting(own: Tensor, require: Require) -> Tensor:
            shards.check_target_range(own, self.num_classes, self.ignore_index, require)
            return own != self.ignore_index

        batch = self._batch(input, target, check, counting)
        embedded_for, self._embedded_for = self._embedded_for, None
        if embedded_for not in (None, batch.replicas):
            raise ArgumentError(
                "in a split batch, the ids of embed and the features of the loss must both be "
                f"plain, or both be on one mesh: got them from {embedded_for} and "
                f"{batch.replicas} replicas of the backbone. Pass both as DTensors."
            )
        x, geometry = self._prepare(batch.features(), self._matmul_dtype(input))
        index = (targets := batch.all_ids()) - self.classes.start
        index = torch.where((index >= 0) & (index < len(self.classes)), index, -1)
        sample = None
        if samples and self.classes:
            drawn = randomness.sample(
                self.classes, self.sample_rate, x.device, self._seed, self._steps
            )
            sample = sample_with_targets(drawn, index)

        problem = Problem(geometry, self.label_smoothing, self.process_group, index, sample)
        inputs, compared = (x, self.weight, self.bias), targets if batch.is_split else batch.ids
        summed = self.training and self.reduction != "none" and needs_grad(*inputs)
        losses = batch.watched(TiledLoss.apply(*inputs, problem, compared, summed))
        self._steps += samples
        if self.reduction == "none":
            return batch.own(losses).to(loss_dtype(input))
        count = max(len(losses), 1) if self.reduction == "mean" else 1
        return (losses.sum() / count).to(loss_dtype(input))

    @torch.no_grad()
    def topk(self, input: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest logits of each of this rank's rows over all classes, and their classes.

        There is no margin, no sampling and no gradient. Ties go to the lowest class.
        """
        return topk_of(input, k, self)

    def _topk(self, input: Tensor, k: int) -> tuple[Tensor, Tensor]:
        def check() -> dict[str, float]:
            self._check_features(input)
            if not 0 <= operator.index(k) <= self.num_classes:
                raise ArgumentError(f"k must be from 0 to {self.num_classes}: got {k}.")
            return self._agreed(k)

        batch = self._batch(input, None, check)
        x, geometry = self._prepare(batch.features(), self._matmul_dtype(input))
        best, start = ranking.candidates(x[:, :0], 1, k, 0), self.classes.start
        with torch.autocast(x.device.type, enabled=False):
            for tile in tiles(x, self.weight.detach(), self.bias, geometry):
                found = ranking.candidates(tile.logits, 1, k, start)
                values, classes = map(torch.stack, zip(best, found, strict=True))
                best = ranking.best_of(values, classes, 1, k)
                start += len(tile.weight)
        values, classes = Exchange(x, self.process_group).gather(*best)
        values, classes = ranking.best_of(values, classes, 1, k)
        return batch.own(values.to(geometry.dtype)), batch.own(classes)

    def _batch(self, x: Tensor | None, ids: Tensor | None, *checks: Any) -> Batch:
        return Batch(x, ids, self.weight, self.process_group, self.batch == "split", *checks)

    def _check_features(self, x: Tensor) -> None:
        self._check_placement()
        check_input(x)
        if x.shape[-1:] != (self.in_features,):
            raise ArgumentError(
                f"the input must have shape (N, {self.in_features}), with any dimensions in the "
                f"place of N: got {tuple(x.shape)}."
            )
        check_operand("weight", self.weight, x, torch.is_autocast_enabled(x.device.type))
        if wide_dtype(x.device) != torch.float64 and self.num_classes > shards.MOST_NARROW_CLASSES:
            raise ArgumentError(f"{shards.NARROW_RULE}: got {self.num_classes}. Use the CPU.")

    def _agreed(self, call: int, samples: bool = False) -> dict[str, float]:
        own = {"k (-1 in forward, -2 in embed)": call, "sampling": samples}
        return own | {"in_features": self.in_features} | self._checked_settings()

    def _checked_settings(self) -> dict[str, float]:
        """What the ranks must agree on, as numbers."""
        if self.batch not in ("split", "replicated"):
            raise ArgumentError(f'batch must be "split" or "replicated": got {self.batch!r}.')
        if not 0 < self.sample_rate <= 1:
            raise ArgumentError(
                f"sample_rate must be above 0 and at most 1: got {self.sample_rate}."
            )
        return checked_options(self.ignore_index, self.reduction, self.label_smoothing) | {
            "num_classes": self.num_classes,
            "batch": self.batch == "split",
            "sample_rate": self.sample_rate,
        }

    def _matmul_dtype(self, x: Tensor) -> torch.dtype:
        if torch.is_autocast_enabled(x.device.type) and self.weight.dtype != torch.float64:
            return torch.get_autocast_dtype(x.device.type)
        return self.weight.dtype

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.num_classes}, classes={self.classes}, batch={self.batch!r}"
        )


@overridable
def loss_of(input: Tensor, target: Tensor, head: Head) -> Tensor:
    check_tensor(input)
    return head._loss(input, target)


@overridable
def topk_of(input: Tensor, k: int, head: Head) -> tuple[Tensor, Tensor]:
    check_tensor(input)
    return head._topk(input, k)
