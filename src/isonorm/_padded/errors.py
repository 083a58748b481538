"""The error for an operation that cannot be followed, and the ways out that it offers."""

import torch
from torch import Tensor

from isonorm._core import torch_internals
from isonorm._core.values import values_at_hand

WAY_OUT = (
    "Apply it to each sample of .unpad(), or to .filled() if the padding cannot matter, or give it "
    "a rule with isonorm.register_rule."
)
FROM_SHAPE = (
    "If a size was computed from x.shape, it holds for the padded batch and not for each sample: "
    "crop the samples to sizes that need no adjustment, or run this part on .unpad()."
)


class PaddingError(RuntimeError):
    """An operation on a `PaddedTensor` is not known to give each sample its unpadded result.

    >>> import isonorm, torch
    >>> batch = isonorm.pad([torch.ones(3), torch.ones(2)])
    >>> torch.fft.rfft(batch)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    isonorm.PaddingError: cannot follow the padding through fft_rfft: it works along ...
    """

    __module__ = "isonorm"


class Refusal(PaddingError):
    """`Refusal(reason)` or `Refusal(reason, fix)`. The dispatcher adds the operation's name."""


def explained(refusal: Refusal, operation: str) -> PaddingError:
    reason, fix = (*refusal.args, WAY_OUT)[:2]
    return PaddingError(f"cannot follow the padding through {operation}: {reason}. {fix}")


def require(ok: Tensor, rule: str, fix: str = FROM_SHAPE) -> None:
    """Require `ok` everywhere: at once if it can be read, and otherwise on the device."""
    if not values_at_hand(ok):
        torch_internals.assert_async(ok.all(), f"cannot follow the padding: {rule}. {fix}")
    elif not ok.all():
        raise Refusal(rule, fix)


def require_lengths(ok: Tensor, lengths: Tensor, rule: str, fix: str = FROM_SHAPE) -> None:
    """As `require`, for an `ok` per sample. The error names the first that fails."""
    if values_at_hand(ok) and not ok.all():
        sample = int(torch.nonzero(~ok)[0, 0])
        raise Refusal(f"{rule}, but sample {sample} has length {lengths[sample].tolist()}", fix)
    require(ok, rule, fix)
