"""Statistics as values: measure them, merge them, and normalize by them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths
from isonorm._core.offsets import Offsets, or_packed, samples_of
from isonorm._core.spec import CHANNEL, Operands, Spec
from isonorm._core.statistics import computed_dtype, merged, wide
from isonorm._internals.tensors import is_jagged
from isonorm._reference.common import nonzero
from isonorm._reference.standardize import table_of

from . import channel
from .checks import check_jagged_channels, checked_eps
from .extents import checked_inputs
from .measure import measure
from .overrides import overridable
from .steps import steps_of


class Moments(NamedTuple):
    """The statistics of some data, from `functional.moments`. Over no data, all are 0.

    `count` is the number of values, in int64. `mean` and the biased `var` are differentiable, and
    float64 where the device has it. All are (N, G) for each sample, or (G,) for a whole batch.

    >>> from isonorm.functional import moments
    >>> first, second = torch.tensor([[[1.0]]]), torch.tensor([[[2.0, 6.0]]])
    >>> both = moments(first).merge(moments(second))
    >>> both.count.item(), both.mean.item()
    (3, 3.0)
    """

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor

    def merge(self, other: "Moments | None") -> "Moments":
        """The moments of both data together. None stands for no data."""
        if other is None:
            return self
        check_moments("the moments to merge", other, self.mean.device, [self.mean.shape])
        pairs = zip(self, other, strict=True)
        return pooled(Moments(*(torch.stack(pair) for pair in pairs)), 0)

    def denormalize(
        self,
        y: Tensor,
        eps: float = 1e-5,
        *,
        mask: Tensor | None = None,
        lengths: Lengths | None = None,
        offsets: Offsets | None = None,
    ) -> Tensor:
        """y · sqrt(var + eps) + mean, in the dtype of `y`, which is `(N, C, *S)` for any S.

        The mask, lengths or offsets are those of `y`, and its padding gives 0.
        """
        padding = or_packed(mask, offsets)
        groups = _groups_for(y, padding, self.mean.shape[-1], self)
        square = self.var + checked_eps(eps)
        scale, shift = (
            _by_channel(t, y.shape[1]).view(-1, y.shape[1], *[1] * (y.dim() - 2))
            for t in (torch.where(square == 0, 0.0, nonzero(square).sqrt()), self.mean)
        )
        dtype, zeros = computed_dtype(y.dtype), torch.zeros_like(self.mean)
        steps = steps_of(None, False, scale.to(dtype), shift.to(dtype), None, None)
        identity = Moments(self.count, zeros, zeros + 1)
        return normalize(y, padding, lengths, None, None, groups, 0.0, identity, *steps)


torch.serialization.add_safe_globals([Moments])


def pooled(moments: Moments, dim: int) -> Moments:
    """Merge the moments along a dimension."""
    return Moments(*merged(moments.count, wide(moments.mean), wide(moments.var), dim))


def check_moments(
    name: str, moments: object, device: torch.device, shapes: Sequence[Sequence[int]]
) -> None:
    if not (isinstance(moments, Moments) and all(isinstance(t, Tensor) for t in moments)):
        raise TypeError(f"{name} must be isonorm.Moments of tensors: got {type(moments).__name__}.")
    if not any(all(t.shape == shape and t.device == device for t in moments) for shape in shapes):
        wanted = " or ".join(str(tuple(shape)) for shape in shapes)
        got = ", ".join(f"{tuple(t.shape)} on {t.device}" for t in moments)
        raise ArgumentError(
            f"{name} must have shape {wanted} on {device}: got {got}. "
            "Measure them with the same samples and num_groups."
        )


def shapes_for(x: Tensor, mask: object, groups: int) -> list[tuple[int, ...]]:
    """The shapes that moments may have: for each sample, or for a whole batch."""
    return [(samples_of(x, mask), groups), (groups,)]


@overridable
def moments(
    x: Tensor, mask: Tensor | None, lengths: Lengths | None, groups: int | None, per_sample: bool
) -> Moments:
    channel.check_channels(x)
    groups = checked_groups(x, groups)
    spec = Spec(CHANNEL, groups=groups if per_sample else None)
    found = Moments(*measure(spec, checked_inputs(spec, Operands(x, mask, lengths), None, x)[0]))
    if per_sample or groups == x.shape[1]:
        return found
    if x.shape[1] == 0:
        return Moments(*(t.new_zeros(groups) for t in found))
    return pooled(Moments(*(t.view(groups, -1) for t in found)), 1)


def _by_channel(values: Tensor, channels: int) -> Tensor:
    return values.repeat_interleave(channels // values.shape[-1], -1)


def normalize(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
    given: Moments,
    *steps: object,
) -> Any:
    """Group norm by the given moments. No `groups` is a group per channel."""
    _groups_for(x, mask, groups, given)
    table = table_of(given.mean, given.var, checked_eps(eps))
    table = table if table.dim() == 3 else _by_channel(table, x.shape[1])
    return channel.given_norm(x, mask, lengths, weight, bias, table, *steps)


def _groups_for(x: Tensor, mask: object, groups: int | None, given: Moments) -> int:
    """Check that the moments fit `x`. It may be jagged or padded, so the call checks the rest."""
    if not isinstance(x, Tensor) or x.dim() < 2:
        channel.check_channels(x)
    if is_jagged(x):
        check_jagged_channels(x)
    groups = checked_groups(x, groups)
    check_moments("moments", given, x.device, shapes_for(x, mask, groups))
    return groups


def checked_groups(x: Tensor, groups: int | None) -> int:
    groups = x.shape[1] if groups is None else groups
    channel.check_groups(groups, x.shape[1])
    return groups


def refuse_running(running_mean: Tensor | None, running_var: Tensor | None) -> None:
    if running_mean is not None or running_var is not None:
        raise ArgumentError(
            "give moments or running statistics: got both. Use track_running_stats=False."
        )
