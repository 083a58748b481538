"""Causal group norm."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from isonorm._core.masks import Lengths
from isonorm._core.offsets import Offsets, or_packed
from isonorm._ops import causal, channel
from isonorm._ops.moments import Moments
from isonorm._ops.steps import Activation, steps_of

from .base import Layer


class CausalGroupNorm(Layer):
    """`functional.causal_group_norm` as a layer: each frame sees only the frames up to itself.

    Its parameters are those of `nn.GroupNorm`. With one group it is Conv-TasNet's cumulative layer
    norm. It is no subclass of `nn.GroupNorm`, which computes something else. The constructor takes
    `activation`, and the call takes that function's other options.

    >>> layer, clip = CausalGroupNorm(1, 4), torch.randn(1, 4, 50)
    >>> torch.allclose(layer(clip)[..., :20], layer(clip[..., :20]), atol=1e-6)
    True
    """

    _known_options = ("activation",)

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
    ) -> None:
        channel.check_groups(num_groups, num_channels)
        super().__init__()
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        for name in "weight", "bias":
            values = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if affine else None)
        self.reset_parameters()
        self._set_options(activation=activation)

    def reset_parameters(self) -> None:
        if self.affine:
            weight, bias = self._affine()
            nn.init.ones_(weight)
            nn.init.zeros_(bias)

    def extra_repr(self) -> str:
        own = f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
        return own + super().extra_repr()

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        offsets: Offsets | None = None,
        past: Moments | None = None,
        residual: Tensor | None = None,
        return_residual: bool = False,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Any:
        given = residual, return_residual, scale, shift, gate
        if isinstance(input, fx.Proxy):
            return self._record_as_leaf(
                input, mask, *given, lengths=lengths, offsets=offsets, past=past
            )
        steps = steps_of(*given, self._option("activation"))
        tensors = input, or_packed(mask, offsets), lengths, *self._affine()
        return causal.group_norm(*tensors, self.num_groups, self.eps, past, *steps)
