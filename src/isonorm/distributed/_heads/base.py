"""What all heads share: the settings and their checks, the loss and top-k."""

import functools
import operator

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
from .._losses import checked_options
from . import randomness
from .batches import Batch
from .loss import TiledLoss
from .storage import ShardedModule, sharded_like
from .tiles import LogitFormula, LossSetup, sample_with_targets, tiles


class Head(ShardedModule):
    """A subclass says how its weights are drawn, and how they and the features make logits."""

    bias: nn.Parameter | None
    _embedded_for: int | None = None  # the `Batch.replicas` of the last `embed`, until the loss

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
        self._seed, self._steps = int(torch.randint(2**62, (), device="cpu")), 0
        for name, parameter in self.named_parameters(recurse=False):
            has_fsdp = is_dtensor(parameter) and not parameter.is_meta
            rows = parameter.to_local().new_empty(parameter.shape) if has_fsdp else parameter  # type: ignore[attr-defined]
            randomness.initialize(rows, self.classes, self._draw, self._seed, name)
            if has_fsdp:
                parameter.detach().copy_(sharded_like(parameter.detach(), rows))

    def _draw(self, block: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def _prepare(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, LogitFormula]:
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

    @torch.no_grad()
    def topk(self, input: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest logits of each of this rank's rows over all classes, and their classes.

        There is no margin, no sampling and no gradient. Ties go to the lowest class.
        """
        return topk_of(input, k, self)

    def _check_features(self, x: Tensor) -> None:
        self._check_placement()
        check_input(x)
        if x.shape[-1:] != (self.in_features,):
            raise ArgumentError(
                f"the input must have shape (N, {self.in_features}), with any dimensions in the "
                f"place of N: got {tuple(x.shape)}."
            )
        check_operand("weight", self.weight, x, torch.is_autocast_enabled(x.device.type))
        if wide_dtype(x.device) != torch.float64 and self.num_classes > shards.MAX_FLOAT32_CLASSES:
            raise ArgumentError(f"{shards.FLOAT32_RULE}: got {self.num_classes}. Use the CPU.")

    def _call_settings(self, call: int, samples: bool = False) -> dict[str, float]:
        """What the ranks compare in a call. `call` tells topk, forward and embed apart."""
        own = {"k (-1 in forward, -2 in embed)": call, "sampling": samples}
        return own | {"in_features": self.in_features} | self._checked_settings()

    def _checked_settings(self) -> dict[str, float]:
        """The head's attributes, checked, as numbers for the ranks to compare."""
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
    """`head.forward`, as a function that a `PaddedTensor` can take over."""
    check_tensor(input)
    samples = head.training and head.sample_rate < 1

    def check() -> dict[str, float]:
        head._check_features(input)
        shards.check_target(input, target, input.dim() - 1)
        if samples and in_backward():
            raise ArgumentError(
                "a head that samples cannot be checkpointed: it would draw other classes the "
                "second time. It saves no logits, so leave it outside the checkpoint."
            )
        return head._call_settings(-1, samples)

    def not_ignored(own: Tensor, require: Require) -> Tensor:
        shards.check_target_range(own, head.num_classes, head.ignore_index, require)
        return own != head.ignore_index

    batch = Batch(head, input, target, check, not_ignored)
    embedded_for, head._embedded_for = head._embedded_for, None
    if embedded_for not in (None, batch.replicas):
        raise ArgumentError(
            "in a split batch, the ids of embed and the features of the loss must both be "
            f"plain, or both be on one mesh: got them from {embedded_for} and "
            f"{batch.replicas} replicas of the backbone. Pass both as DTensors."
        )
    x, formula = head._prepare(batch.features(), head._matmul_dtype(input))
    index = (targets := batch.all_ids()) - head.classes.start
    index = torch.where((index >= 0) & (index < len(head.classes)), index, -1)
    sample = None
    if samples and head.classes:
        drawn = randomness.sample(head.classes, head.sample_rate, x.device, head._seed, head._steps)
        sample = sample_with_targets(drawn, index)

    setup = LossSetup(formula, head.label_smoothing, head.process_group, index, sample)
    inputs = x, head.weight, head.bias
    compared = targets if batch.is_split else batch.ids  # for the ranks to check that they agree
    summed = head.training and head.reduction != "none" and needs_grad(*inputs)
    losses = batch.watched(TiledLoss.apply(*inputs, setup, compared, summed))
    head._steps += samples
    if head.reduction == "none":
        return batch.own(losses).to(shards.loss_dtype(input))
    count = max(len(losses), 1) if head.reduction == "mean" else 1
    return (losses.sum() / count).to(shards.loss_dtype(input))


@overridable
def topk_of(input: Tensor, k: int, head: Head) -> tuple[Tensor, Tensor]:
    check_tensor(input)

    def check() -> dict[str, float]:
        head._check_features(input)
        if not 0 <= operator.index(k) <= head.num_classes:
            raise ArgumentError(f"k must be from 0 to {head.num_classes}: got {k}.")
        return head._call_settings(k)

    batch = Batch(head, input, None, check)
    x, formula = head._prepare(batch.features(), head._matmul_dtype(input))
    best, start = ranking.candidates(x[:, :0], 1, k, 0), head.classes.start
    with torch.autocast(x.device.type, enabled=False):
        for tile in tiles(x, head.weight.detach(), head.bias, formula):
            found = ranking.candidates(tile.logits, 1, k, start)
            values, classes = map(torch.stack, zip(best, found, strict=True))
            best = ranking.best_of(values, classes, 1, k)
            start += len(tile.weight)
    values, classes = Exchange(x, head.process_group, "a head").gather(*best)
    values, classes = ranking.best_of(values, classes, 1, k)
    return batch.own(values.to(formula.dtype)), batch.own(classes)
