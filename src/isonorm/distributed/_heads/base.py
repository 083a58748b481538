"""What all heads share: the checks, the traffic of a batch, the loss and the ranking."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from isonorm._core import collectives, torch_internals
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import computed_dtype, wide, wide_dtype
from isonorm._ops.autograd import needs_grad
from isonorm._ops.checks import check_input, check_operand
from isonorm._reference.common import select

from .. import _ranking as ranking
from .. import _shards as shards
from .._exchange import FAULTS, Exchange
from .._joining import join
from .._losses import checked_options, loss_dtype, reduced
from . import randomness
from .loss import Problem, TiledLoss
from .storage import ShardedModule
from .tiles import Geometry, sample_with_targets, tiles


class Head(ShardedModule):
    bias: nn.Parameter | None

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
            randomness.initialize(parameter, self.classes, self._draw, self._seed, name)

    def _draw(self, block: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def _prepare(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Geometry]:
        """The features as they are multiplied, and how logits are made of them."""
        raise NotImplementedError

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The cross entropy of (N, in_features) features and (N,) classes.

        A mean or a sum is over the rows of all ranks, and the same on each. With reduction="none"
        it is (N,), the losses of this rank's rows.
        """
        if torch.compiler.is_compiling():  # a compiler would unroll the loop over tiles
            return torch.compiler.disable(self._loss)(input, target)
        return self._loss(input, target)

    def _loss(self, input: Tensor, target: Tensor) -> Tensor:
        group, samples = self.process_group, self.training and self.sample_rate < 1
        x, sizes, own = self._gather(input, target, sampling=samples)
        target = join(target.long(), 0, sizes, group) if self.batch == "split" else target.long()
        valid, index = target != self.ignore_index, target - self.classes.start
        index = torch.where(valid & (index >= 0) & (index < len(self.classes)), index, -1)
        sample = None
        if samples and self.classes:
            drawn = randomness.sample(
                self.classes, self.sample_rate, x.device, self._seed, self._steps
            )
            sample = sample_with_targets(drawn, index)

        x, geometry = self._prepare(select(valid[:, None], x), self._matmul_dtype(input))
        problem = Problem(geometry, self.label_smoothing, group, target, valid, index, sample)
        losses = TiledLoss.apply(x, self.weight, self.bias, problem)
        self._steps += samples
        if self.reduction != "none":
            losses = reduced(losses, wide(valid.sum()), self.reduction)
        elif self.batch == "split":
            losses = collectives.share(losses, group)[own]
        return losses.to(loss_dtype(input), copy=True)

    @torch.no_grad()
    def topk(self, input: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest logits of each of this rank's rows over all classes, and their classes.

        There is no margin, no sampling and no gradient. Ties go to the lowest class.
        """
        x, _, own = self._gather(input, None, k=k)
        x, geometry = self._prepare(x, self._matmul_dtype(input))
        best, start = ranking.candidates(x[:, :0], 1, k, 0), self.classes.start
        with torch.autocast(x.device.type, enabled=False):
            for tile in tiles(x, self.weight.detach(), self.bias, geometry):
                found = ranking.candidates(tile.logits, 1, k, start)
                values, classes = map(torch.stack, zip(best, found, strict=True))
                best = ranking.best_of(values, classes, 1, k)
                start += len(tile.weight)
        values, classes = Exchange(x, self.process_group).gather(*best)
        values, classes = ranking.best_of(values, classes, 1, k)
        return values[own].to(geometry.dtype), classes[own]

    def _gather(
        self, x: Tensor, target: Tensor | None, **settings: int
    ) -> tuple[Tensor, list[int], slice]:
        """Check the call on all ranks. Returns all rows, their number by rank, and this rank's."""
        group = self.process_group
        exchange = Exchange(x, group)
        try:
            self._check_call(exchange, x, target, settings)
            exchange.settings = (
                {"k (-1 in forward)": settings.get("k", -1)} | settings | self._checked_settings()
            )
        except FAULTS as error:
            exchange.error = error
        sizes, any_needs_grad = exchange.sizes(0, needs_grad(x))
        if self.batch == "replicated" and len(set(sizes)) > 1:
            raise ArgumentError(
                f'a replicated batch has one number of rows: got {sizes}. Use batch="split".'
            )
        x = x.to(computed_dtype(x.dtype))  # so that its gradient is summed wide, and rounded once
        if any_needs_grad and torch.is_grad_enabled():
            x = collectives.tracked(x)
        if self.batch == "replicated":
            return collectives.share(x, group), sizes, slice(None)
        start, scaled = sum(sizes[: self._place[0]]), _ScaleGradient.apply(x, len(sizes))
        return join(scaled, 0, sizes, group), sizes, slice(start, start + len(x))

    def _check_call(
        self, exchange: Exchange, x: Tensor, target: Tensor | None, settings: dict[str, int]
    ) -> None:
        self._check_placement()
        check_input(x)
        if x.dim() != 2 or x.shape[1] != self.in_features:
            raise ArgumentError(
                f"the input must have shape (N, {self.in_features}): got {tuple(x.shape)}. "
                "Flatten any other dimensions into N."
            )
        check_operand("weight", self.weight, x, torch.is_autocast_enabled(x.device.type))
        if wide_dtype(x.device) != torch.float64 and self.num_classes > shards.MOST_NARROW_CLASSES:
            raise ArgumentError(f"{shards.NARROW_RULE}: got {self.num_classes}. Use the CPU.")
        if "k" in settings:
            if not 0 <= operator.index(settings["k"]) <= self.num_classes:
                raise ArgumentError(f"k must be from 0 to {self.num_classes}: got {settings['k']}.")
            return
        targets = shards.checked_target(x, target)  # type: ignore[arg-type]
        shards.check_target_range(targets, self.num_classes, self.ignore_index, exchange.require)
        if settings["sampling"] and torch_internals.in_backward():
            raise ArgumentError(
                "a head that samples cannot be checkpointed: it would draw other classes the "
                "second time. It saves no logits, so leave it outside the checkpoint."
            )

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


class _ScaleGradient(torch.autograd.Function):
    """DDP averages the backbone's gradients over the ranks, where they should be summed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
