"""The signatures of five other implementations, as thin adapters: switch by changing an import.

They are NVIDIA's masked batch norm, EasyCV's class-sharded softmax, Caffe2's instance norm and
Chainer's L2 normalization. The fifth, Tripy's GroupNorm, is `isonorm.GroupNorm` as it stands.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm import distributed, functional
from isonorm._core import collectives
from isonorm._core.devices import wide_dtype
from isonorm._core.errors import ArgumentError
from isonorm._core.spec import CHANNEL, Operands, Spec
from isonorm._core.statistics import MEAN, RSTD, STD, computed_dtype, widened
from isonorm._core.values import require
from isonorm._nn.channel import BatchNorm1d
from isonorm._ops import routing, stages
from isonorm._ops.checks import check_input, check_operand, checked_eps
from isonorm.distributed import _norms, _ranking, _shards, _softmax
from isonorm.distributed._exchange import Exchange

__all__ = [
    "MaskedBatchNorm1d",
    "all_cat",
    "all_log_softmax",
    "all_nll_loss",
    "all_sum",
    "instance_norm",
    "instance_norm_gradient",
    "normalize",
    "shard_correct_mask",
    "shard_correct_predictions",
    "shard_target_and_mask",
    "shard_topk_correct_predictions",
]


class MaskedBatchNorm1d(BatchNorm1d):
    """NVIDIA's layer: `inp` is (B, C, T), and `mask` is (B, 1, T) of 0 and 1.

    Set `distributed_sync = True` to train on the statistics of all ranks.

    >>> inp, mask = torch.tensor([[[10.0, 30.0, 7.0]]]), torch.tensor([[[1, 1, 0]]])
    >>> MaskedBatchNorm1d(1)(inp, mask).detach()
    tensor([[[-1.0000,  1.0000,  0.0000]]])
    """

    distributed_sync = False

    def forward(self, inp: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return super().forward(inp, mask)

    def _check_input_dim(self, input: Tensor) -> None:
        if not (self.distributed_sync and self.training):  # the synced norm raises on all ranks
            super()._check_input_dim(input)

    def _normalize(self, arguments: tuple[Any, ...], steps: tuple[Any, ...]) -> Any:
        if self.distributed_sync and self.training:
            return _norms.batch_norm(*arguments, None, *steps)
        return super()._normalize(arguments, steps)


def all_cat(inputs: Tensor, dim: int = 0, rank: int = 0, world_size: int = 1) -> Tensor:
    """EasyCV's: all ranks' inputs, joined. `rank` and `world_size` must be the default group's.

    >>> all_cat(torch.ones(2))
    tensor([1., 1.])
    """
    _check_rank(inputs, rank=rank, world_size=world_size)
    return distributed.all_cat(inputs, dim)


def all_sum(inputs: Tensor) -> Tensor:
    """EasyCV's: the sum over ranks. Backward sums over ranks too.

    >>> all_sum(torch.ones(2))
    tensor([1., 1.])
    """
    return distributed.all_sum(inputs)


def all_log_softmax(logits: Tensor, epsilon: float = 1e-8) -> Tensor:
    """EasyCV's: this rank's shard of the log-softmax, with `epsilon` added to the shifted sum.

    >>> all_log_softmax(torch.zeros(1, 3), epsilon=1.0).exp()
    tensor([[0.2500, 0.2500, 0.2500]])
    """
    return _softmax.log_softmax(logits, None, 1, checked_eps(epsilon), None)


def all_nll_loss(inputs: Tensor, correct_mask: Tensor) -> Tensor:
    """EasyCV's: −Σ(inputs · correct_mask) over all ranks, over the batch size, counted once.

    >>> all_nll_loss(torch.tensor([[-2.0, -torch.inf]]), torch.tensor([[1.0, 0.0]]))
    tensor(2.)
    """
    exchange, local = Exchange(inputs, None, "all_nll_loss"), inputs.new_zeros(())
    exchange.shape = inputs.shape[:1]
    if correct_mask.shape != inputs.shape:
        exchange.error = ArgumentError(
            f"correct_mask must have the shape of inputs, {tuple(inputs.shape)}: got "
            f"{tuple(correct_mask.shape)}. Make it with shard_correct_mask."
        )
    else:
        terms = torch.where(correct_mask != 0, inputs, 0.0) * correct_mask
        local = -terms.sum(dtype=computed_dtype(inputs.dtype)) / max(len(inputs), 1)
    total = exchange.gather(local)[0].sum(0).to(local.dtype)
    return collectives.sum_once(local, None, total).to(inputs.dtype)


def shard_target_and_mask(
    target: Tensor, output_features: int, rank: int = 0
) -> tuple[Tensor, Tensor]:
    """EasyCV's: each target's index within this shard or 0, and whether it lies in this shard.

    Every rank must call it. One collective checks that all have the same targets and
    `output_features`, and that a shard holds each target.

    >>> shard_target_and_mask(torch.tensor([1, 3]), 4)
    (tensor([1, 3]), tensor([True, True]))
    """
    exchange = Exchange(target, None, "shard_target_and_mask")
    exchange.error, exchange.shape = _rank_error(rank=rank), (target.numel(),)
    exchange.settings = {"the shards' width (sharded_nll_loss takes uneven ones)": output_features}
    (targets,) = exchange.gather(target)
    require(
        (targets >= 0) & (targets < len(targets) * output_features),
        targets.long(),
        "a target must be a class of one of the shards",
        "Targets count the classes of all ranks, from 0. To skip some, use sharded_nll_loss.",
    )
    _shards.check_same_targets(targets)
    index = target - rank * output_features
    owned = (index >= 0) & (index < output_features)
    return torch.where(owned, index, 0), owned


def shard_correct_mask(target: Tensor, inputs: Tensor, rank: int = 0) -> Tensor:
    """EasyCV's: a one-hot like `inputs`, with a row of zeros where the target lies elsewhere.

    It makes the checks of `shard_target_and_mask`, so every rank must call it.

    >>> shard_correct_mask(torch.tensor([1, 0]), torch.empty(2, 2))
    tensor([[0., 1.],
            [1., 0.]])
    """
    index, owned = shard_target_and_mask(
        target.reshape(len(inputs), 1).long(), inputs.shape[1], rank
    )
    return torch.zeros_like(inputs).scatter_(1, index, owned.to(inputs.dtype))


def shard_correct_predictions(target: Tensor, logits: Tensor, world_size: int = 1) -> int:
    """EasyCV's: how many rows have the target as the best class of all ranks.

    >>> shard_correct_predictions(torch.tensor([0, 0]), torch.eye(2))
    1
    """
    return shard_topk_correct_predictions(target, logits, 1, world_size)


def shard_topk_correct_predictions(
    target: Tensor, logits: Tensor, k: int, world_size: int = 1
) -> int:
    """EasyCV's: how many rows have the target among the `k` best classes of all ranks.

    >>> shard_topk_correct_predictions(torch.tensor([0, 0]), torch.eye(2), 2)
    2
    """
    _check_rank(logits, world_size=world_size)
    return int(_ranking.count_correct(logits, target.reshape(-1), (k,), -100, None, None)[0])


def _rank_error(**given: int) -> ArgumentError | None:
    true = {"rank": collectives.rank(None), "world_size": collectives.world_size(None)}
    for name, value in given.items():
        if value != true[name]:
            return ArgumentError(
                f"{name} must be that of the default process group, {true[name]}: got {value}. "
                f"Pass torch.distributed.get_{name}()."
            )
    return None


def _check_rank(x: Tensor, **given: int) -> None:
    """Raise on every rank. The other ranks get the error in their next exchange of sizes."""
    exchange = Exchange(x, None)
    exchange.error = _rank_error(**given)
    if exchange.error is not None:
        exchange.sizes(0)


@torch.no_grad()
def instance_norm(
    input: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5, order: str = "NCHW"
) -> tuple[Tensor, Tensor, Tensor]:
    """Caffe2's operator, without autograd: the output, and the (N, C) mean and inv_stdev.

    With order="NHWC", the input and the output are shaped (N, H, W, C).

    >>> instance_norm(torch.tensor([[[[1.0, 5.0]]]]), torch.ones(1), torch.zeros(1))[1:]
    (tensor([[3.]]), tensor([[0.5000]]))
    """
    x = _as_nchw(input, order, scale=scale, bias=bias)
    route, dtype = _route(x, scale, bias), computed_dtype(x.dtype)
    statistics = stages.moments(route, Operands(x), _instance_spec(x, epsilon))
    y = stages.apply(route, Operands(x, weight=scale, bias=bias, statistics=statistics))
    mean, inv_stdev = (statistics[row].to(dtype, copy=True) for row in (MEAN, RSTD))
    return y.movedim(1, order.index("C")), mean, inv_stdev


@torch.no_grad()
def instance_norm_gradient(
    input: Tensor,
    scale: Tensor,
    bias: Tensor,
    output_grad: Tensor,
    mean: Tensor | None = None,
    inv_stdev: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    order: str = "NCHW",
) -> tuple[Tensor, Tensor, Tensor]:
    """Caffe2's gradient operator: the gradients of input, scale and bias.

    `mean` and `inv_stdev` are (N, C). Those given are used, and those missing are computed.

    >>> x = torch.randn(2, 1, 3, 3)
    >>> instance_norm_gradient(x, torch.ones(1), torch.zeros(1), torch.ones_like(x))[2]
    tensor([18.])
    """
    x = _as_nchw(input, order, scale=scale, bias=bias)
    _check_shapes(input, input.shape, output_grad=output_grad)
    if output_grad.dtype != input.dtype:
        raise ArgumentError(
            f"output_grad must be {input.dtype}, as the input is: got {output_grad.dtype}."
        )
    given = {name: t for name, t in (("mean", mean), ("inv_stdev", inv_stdev)) if t is not None}
    _check_shapes(input, x.shape[:2], **given)
    grad, route = output_grad.movedim(order.index("C"), 1), _route(x, scale, output_grad)

    if mean is None or inv_stdev is None:
        measured = stages.moments(route, Operands(x), _instance_spec(x, epsilon))
        statistics = widened(measured, wide_dtype(x.device))
    else:  # only the count is left to fill in
        count = x.shape[2] * x.shape[3]
        statistics = x.new_full((4, *x.shape[:2]), count, dtype=wide_dtype(x.device))
    if mean is not None:  # as in Caffe2, a missing deviation is measured from the given mean
        deviation = statistics[STD].hypot(statistics[MEAN] - mean)
        root = deviation.hypot(deviation.new_tensor(epsilon).sqrt())
        statistics[MEAN], statistics[RSTD] = mean, 1 / root
    if inv_stdev is not None:
        statistics[RSTD] = inv_stdev

    statistics[STD] = 0.0  # in a float32 table, backward would read it as the mean's remainder
    operands = Operands(x, weight=scale, grad=grad, statistics=statistics)
    sums: Any = stages.grad_sums(route, operands)
    dx = stages.grad_apply(route, operands._replace(projections=sums.table))
    return (
        dx.movedim(1, order.index("C")),
        sums.weight_grad.to(scale.dtype),
        sums.bias_grad.to(bias.dtype),
    )


def _instance_spec(x: Tensor, epsilon: float) -> Spec:
    return Spec(CHANNEL, groups=x.shape[1], eps=checked_eps(epsilon))


def _route(x: Tensor, *others: Tensor) -> routing.Route | None:
    """The kernels' stages need float64 tables, so a device without float64 gets the reference."""
    return routing.route(CHANNEL, x, *others) if wide_dtype(x.device) == torch.float64 else None


def _as_nchw(input: Tensor, order: str, **parameters: Tensor) -> Tensor:
    check_input(input)
    if order not in ("NCHW", "NHWC") or input.dim() != 4:
        raise ArgumentError(
            f'the input must be 4-D, in the order "NCHW" or "NHWC": got shape {tuple(input.shape)} '
            f"and order {order!r}."
        )
    x = input.movedim(order.index("C"), 1)
    _check_shapes(input, x.shape[1:2], **parameters)
    return x


def _check_shapes(input: Tensor, shape: torch.Size, **operands: Tensor) -> None:
    for name, operand in operands.items():
        check_operand(name, operand, input)
        if operand.shape != shape:
            raise ArgumentError(
                f"{name} must have shape {tuple(shape)} for an input of shape "
                f"{tuple(input.shape)}: got {tuple(operand.shape)}. Check the order."
            )


def normalize(x: Tensor, eps: float = 1e-5, axis: int | Sequence[int] = 1) -> Tensor:
    """Chainer's: x / (‖x‖ + eps) over one axis or several.

    >>> normalize(torch.tensor([[3.0, 4.0]]), eps=5.0)
    tensor([[0.3000, 0.4000]])
    """
    return functional.normalize(x, dim=axis, eps=eps, eps_mode="add")
