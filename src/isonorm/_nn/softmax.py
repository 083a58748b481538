"""Softmax and its logarithm."""

from torch import Tensor, fx, nn

from isonorm._core.offsets import Offsets, or_packed
from isonorm._ops.softmax import softmax

from .base import Layer
from .strides import with_torch_strides


class Softmax(nn.Softmax, Layer):
    """`nn.Softmax` over the valid values along `dim`.

        y = exp(x) / Σ exp(x)

    Call it as `layer(input, mask)` or `layer(input, offsets=offsets)`, with the shapes of
    `functional.softmax`.

    >>> import torch
    >>> Softmax(1)(torch.zeros(1, 3), torch.tensor([[1, 1, 0]]))
    tensor([[0.5000, 0.5000, 0.0000]])
    """

    def forward(
        self, input: Tensor, mask: Tensor | None = None, *, offsets: Offsets | None = None
    ) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record_as_leaf(input, mask, offsets=offsets)
        if self._is_converted:
            input = with_torch_strides("softmax", input)
        return softmax(input, or_packed(mask, offsets), self.dim, None, False)


class LogSoftmax(nn.LogSoftmax, Layer):
    """`nn.LogSoftmax` over the valid values along `dim`. Padding gives −inf.

        y = x − log Σ exp(x)

    Call it as `layer(input, mask)` or `layer(input, offsets=offsets)`, with the shapes of
    `functional.softmax`.

    >>> import torch
    >>> LogSoftmax(1)(torch.zeros(1, 2), torch.tensor([[1, 0]]))
    tensor([[0., -inf]])
    """

    def forward(
        self, input: Tensor, mask: Tensor | None = None, *, offsets: Offsets | None = None
    ) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record_as_leaf(input, mask, offsets=offsets)
        if self._is_converted:
            input = with_torch_strides("softmax", input)
        return softmax(input, or_packed(mask, offsets), self.dim, None, True)
