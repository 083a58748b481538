"""Batch, instance and group norm. Constructors, parameters and state dicts are torch's.

Each also takes an `activation` in its constructor, and the other fused steps in its call.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths
from isonorm._core.offsets import Offsets, or_packed
from isonorm._core.recomputation import is_first_forward
from isonorm._internals.modules import BatchNormBase, InstanceNormBase
from isonorm._ops import channel
from isonorm._ops.moments import Moments, normalize, refuse_running
from isonorm._ops.steps import Activation, steps_of

from .activation_guards import GuardsActivation
from .base import Layer, with_arguments_of
from .running import LayerWithRunningStats
from .strides import with_torch_strides


@with_arguments_of(BatchNormBase)
class _BatchNorm(LayerWithRunningStats, GuardsActivation, BatchNormBase):
    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        residual: Tensor | None = None,
        return_residual: bool = False,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
        offsets: Offsets | None = None,
    ) -> Any:
        if isinstance(input, fx.Proxy):
            given = residual, return_residual, scale, shift, gate
            return self._record_as_leaf(input, mask, *given, lengths=lengths, offsets=offsets)
        steps = steps_of(residual, return_residual, scale, shift, gate, self._option("activation"))
        self._check_input_dim(input)
        if self._is_converted:
            input = with_torch_strides("batch_norm", input)
        (mean, var), (weight, bias), batches = self._running(), self._affine(), None
        use_batch = self.training or (mean is None and var is None)
        if self.training and self.track_running_stats:
            mean, var, batches = channel.updated_once(True, mean, var, self.num_batches_tracked)
        elif self.training:
            mean = var = None
        is_tracked, mask = mean is not None, or_packed(mask, offsets)
        tensors = input, mask, lengths, weight, bias, mean, var, batches if is_tracked else None
        y = self._normalize((*tensors, use_batch, self.momentum, self.__dict__["eps"]), steps)
        if batches is not None and not is_tracked:  # torch counts even without running statistics
            is_first = is_first_forward(batches.device)
            batches.add_(1 if is_first is None else is_first)
        return y

    def _normalize(self, arguments: tuple[Any, ...], steps: tuple[Any, ...]) -> Any:
        return channel.batch_norm(*arguments, *steps)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """`nn.BatchNorm1d` over the valid positions of an (N, C) or (N, C, T) input.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Call it as `layer(input, mask)` or `layer(input, lengths=lengths)`, with the shapes of
    `functional.batch_norm`.
    Of that function's options, the constructor takes `activation`, and the call takes the other
    fused steps and `offsets`.

    >>> layer = BatchNorm1d(1, momentum=None)
    >>> layer(torch.tensor([[[10.0, 30.0, 0.0]]]), lengths=[2]).detach()
    tensor([[[-1.0000,  1.0000,  0.0000]]])
    >>> layer.running_mean
    tensor([20.])
    """


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d` over the valid pixels of an (N, C, H, W) input. See `BatchNorm1d`.

    >>> y = BatchNorm2d(3)(torch.randn(2, 3, 8, 8), lengths=[(8, 8), (5, 6)])
    >>> y[1, 0].count_nonzero()
    tensor(30)
    """


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """`nn.BatchNorm3d` over the valid voxels of an (N, C, D, H, W) input. See `BatchNorm1d`.

    >>> frames = torch.tensor([[1, 1, 1, 0]]).view(1, 4, 1, 1)
    >>> BatchNorm3d(2)(torch.randn(1, 2, 4, 5, 5), frames)[0, 0].count_nonzero()
    tensor(75)
    """


@with_arguments_of(InstanceNormBase)
class _InstanceNorm(LayerWithRunningStats, InstanceNormBase):
    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | int | None = None,
        residual: Tensor | None = None,
        return_residual: bool = False,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
        offsets: Offsets | None = None,
        moments: Moments | None = None,
    ) -> Any:
        if isinstance(input, fx.Proxy):
            given = residual, return_residual, scale, shift, gate
            return self._record_as_leaf(
                input, mask, *given, lengths=lengths, offsets=offsets, moments=moments
            )
        steps = steps_of(residual, return_residual, scale, shift, gate, self._option("activation"))
        self._check_input_dim(input)
        unbatched = input.dim() == self._get_no_batch_dim() and offsets is None
        self._check_features(input, 0 if unbatched else 1)
        if not unbatched:
            return self._normalize(input, or_packed(mask, offsets), lengths, moments, *steps)
        if lengths is not None:
            lengths = torch.as_tensor(lengths).reshape(1, -1)
        x, mask, *others = (t[None] if isinstance(t, Tensor) else t for t in (input, mask, *steps))
        y = self._normalize(x, mask, lengths, moments, *others)
        return tuple(t.squeeze(0) for t in y) if return_residual else y.squeeze(0)

    def _check_features(self, input: Tensor, dim: int) -> None:
        if input.size(dim) == self.num_features:
            return
        if self.affine:
            raise ArgumentError(
                f"expected input's size at dim={dim} to match num_features ({self.num_features}), "
                f"but got: {input.size(dim)}."
            )
        warnings.warn(
            f"input's size at dim={dim} does not match num_features, which is unused when "
            f"affine=False: got {input.size(dim)} for {self.num_features}.",
            stacklevel=3,
        )

    def _normalize(
        self, input: Any, mask: Any, lengths: Any, moments: Moments | None, *steps: Any
    ) -> Any:
        if self._is_converted:
            input = with_torch_strides("instance_norm", input)
        weight, bias = self._affine()
        running = channel.updated_once(self.training, *self._running())
        if moments is not None:
            refuse_running(*running)
            return normalize(input, mask, lengths, weight, bias, None, self.eps, moments, *steps)
        tensors = input, mask, lengths, weight, bias, *running
        use_input_stats = self.training or not self.track_running_stats
        momentum = float(self.momentum or 0.0)
        return channel.instance_norm(*tensors, use_input_stats, momentum, self.eps, *steps)


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`nn.InstanceNorm1d` over the valid positions of each sample of an (N, C, T) input.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Call it as `layer(input, mask)` or `layer(input, lengths=lengths)`, with the shapes of
    `functional.instance_norm`. With an unbatched (C, T) input, those drop N too.
    Of that function's options, the constructor takes `activation`, and the call takes the other
    fused steps, `offsets` and `moments`.

    >>> InstanceNorm1d(1)(torch.tensor([[10.0, 30.0, 0.0]]), lengths=2)
    tensor([[-1.0000,  1.0000,  0.0000]])
    """


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`nn.InstanceNorm2d` over the valid pixels of (N, C, H, W). See `InstanceNorm1d`.

    >>> InstanceNorm2d(3)(torch.randn(1, 3, 8, 8), lengths=[(5, 6)])[0, 0].count_nonzero()
    tensor(30)
    """


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`nn.InstanceNorm3d` over the valid voxels of (N, C, D, H, W). See `InstanceNorm1d`.

    >>> InstanceNorm3d(1)(torch.randn(1, 1, 4, 4, 4), lengths=[(2, 3, 4)]).count_nonzero()
    tensor(24)
    """


@with_arguments_of(nn.GroupNorm)
class GroupNorm(Layer, nn.GroupNorm):
    """`nn.GroupNorm` over the valid positions of each sample of an `(N, C, *S)` input.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Call it as `layer(input, mask)` or `layer(input, lengths=lengths)`, with the shapes of
    `functional.group_norm`.
    Of that function's options, the constructor takes `activation`, and the call takes the other
    fused steps, `offsets` and `moments`.

    >>> layer, clip = GroupNorm(2, 4), torch.randn(1, 4, 50)
    >>> padded = nn.functional.pad(clip, (0, 30))
    >>> torch.allclose(layer(padded, lengths=[50])[..., :50], layer(clip))
    True
    """

    _known_options = ("activation",)

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        *args: Any,
        activation: Activation = None,
        **kwargs: Any,
    ) -> None:
        channel.check_groups(num_groups, num_channels)
        super().__init__(num_groups, num_channels, *args, **kwargs)
        self._set_options(activation=activation)

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        residual: Tensor | None = None,
        return_residual: bool = False,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
        offsets: Offsets | None = None,
        moments: Moments | None = None,
    ) -> Any:
        if isinstance(input, fx.Proxy):
            given = residual, return_residual, scale, shift, gate
            return self._record_as_leaf(
                input, mask, *given, lengths=lengths, offsets=offsets, moments=moments
            )
        steps = steps_of(residual, return_residual, scale, shift, gate, self._option("activation"))
        (weight, bias), mask = self._affine(), or_packed(mask, offsets)
        if self._is_converted:
            input = with_torch_strides("group_norm", input)
        arguments = input, mask, lengths, weight, bias, self.num_groups, self.eps
        if moments is not None:
            return normalize(*arguments, moments, *steps)
        return channel.group_norm(*arguments, *steps)
