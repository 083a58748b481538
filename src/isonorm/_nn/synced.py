"""Batch norm across ranks."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core.collectives import Group, copy_sharing_group
from isonorm._ops.steps import Activation
from isonorm.distributed import _norms

from .channel import _BatchNorm


class SyncBatchNorm(_BatchNorm):
    """`BatchNorm1d`, 2d or 3d of the batch that all ranks hold together, on CPU or GPU.

    The arguments are those of `nn.SyncBatchNorm`, and `activation`. It is no subclass of that
    layer, because DDP refuses those on CPU. Call it as `BatchNorm1d`. In eval mode nothing is sent.
    See `distributed.sync_batch_norm`.

    >>> layer = SyncBatchNorm(1, momentum=None)
    >>> _ = layer(torch.tensor([[[10.0, 30.0, 0.0]]]), lengths=[2])
    >>> layer.running_mean
    tensor([20.])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Group = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation = None,
    ) -> None:
        settings = eps, momentum, affine, track_running_stats
        super().__init__(num_features, *settings, device, dtype, activation=activation)
        self.process_group = process_group
        if not bias:
            self.register_parameter("bias", None)

    def _check_input_dim(self, input: Tensor) -> None:
        """The synced call checks this, so that all ranks raise and none is left waiting."""

    def _normalize(self, arguments: tuple[Any, ...], steps: tuple[Any, ...]) -> Any:
        if self.training:
            return _norms.batch_norm(*arguments, self.process_group, *steps)
        return super()._normalize(arguments, steps)

    def __deepcopy__(self, memo: dict[int, object]) -> "SyncBatchNorm":
        return copy_sharing_group(self, memo)
