"""Layer, RMS and L2 norm. Constructors, parameters and state dicts are torch's."""

from collections.abc import Sequence

from torch import Tensor, fx, nn

from isonorm._ops import row

from .base import Layer


class LayerNorm(nn.LayerNorm, Layer):
    """`nn.LayerNorm` over the valid values in the last dimensions.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Call it as `layer(input, mask)`, with the shapes of `functional.layer_norm`.

    >>> import torch
    >>> tokens, attention_mask = torch.randn(1, 3, 8), torch.tensor([[1, 1, 0]])
    >>> LayerNorm(8)(tokens, attention_mask).count_nonzero(dim=-1)
    tensor([[8, 8, 0]])
    """

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record_as_leaf(input, mask)
        weight, bias = self._affine()
        return row.layer_norm(input, mask, weight, bias, self.normalized_shape, self.eps)


class RMSNorm(nn.RMSNorm, Layer):
    """`nn.RMSNorm` over the valid values in the last dimensions.

        y = x / sqrt(mean(x²) + eps) · weight

    Call it as `layer(input, mask)`, with the shapes of `functional.layer_norm`.

    >>> import torch
    >>> RMSNorm(3)(torch.tensor([[7.0, -7.0, 99.0]]), torch.tensor([[1, 1, 0]])).tolist()
    [[1.0, -1.0, 0.0]]
    """

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record_as_leaf(input, mask)
        return row.rms_norm(input, mask, self.weight, self.normalized_shape, self.eps)


class L2Norm(Layer):
    """`functional.normalize` as a layer, with its arguments and shapes.

        y = x / max(‖x‖, eps), or with eps_mode="add", y = x / (‖x‖ + eps)

    >>> import torch
    >>> L2Norm()(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """

    def __init__(
        self,
        p: float = 2.0,
        dim: int | Sequence[int] = 1,
        eps: float = 1e-12,
        *,
        eps_mode: str = "clamp",
    ) -> None:
        super().__init__()
        row.checked_eps_mode(eps_mode)
        self.p, self.dim, self.eps, self.eps_mode = p, dim, eps, eps_mode

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record_as_leaf(input, mask)
        return row.normalize(input, mask, self.p, self.dim, self.eps, self.eps_mode)

    def extra_repr(self) -> str:
        return f"p={self.p}, dim={self.dim}, eps={self.eps}, eps_mode={self.eps_mode!r}"
