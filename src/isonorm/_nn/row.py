"""Layer, RMS and L2 norm. Constructors, parameters and state dicts are torch's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn

from isonorm._ops import row
from isonorm._ops.steps import Activation, steps_of

from .base import Layer, with_arguments_of
from .strides import with_torch_strides


def _no_fast_path(layer: nn.Module, inputs: object) -> None:
    """Without a hook, the fast path of `nn.TransformerEncoderLayer` would skip our forward."""


class _RowNorm(Layer):
    """The options of layer and RMS norm."""

    _known_options = "activation", "dim", "weight_offset"

    def __init__(
        self,
        *args: object,
        activation: Activation = None,
        dim: int | None = None,
        weight_offset: float = 0.0,
        **kwargs: object,
    ) -> None:
        super().__init__(*args, **kwargs)
        offset = row.checked_weight_offset(weight_offset, self.weight is not None)
        self._set_options(activation=activation, dim=dim, weight_offset=offset or None)
        if offset:
            self.reset_parameters()

    def _set_options(self, **options: Any) -> None:
        row.checked_weight_offset(options.get("weight_offset") or 0, self.weight is not None)
        row.check_first_dim(options.get("dim"))
        had_options = bool(self._option_names)
        super()._set_options(**options)
        if self._option_names and not had_options:
            self.register_forward_pre_hook(_no_fast_path)

    def _settings(self) -> tuple[Activation, int | None, float]:
        return self._option("activation"), self._option("dim"), self._option("weight_offset", 0)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if "weight_offset" in self._option_names:
            nn.init.constant_(self.weight, 1 - self._option("weight_offset"))  # type: ignore[arg-type]


@with_arguments_of(nn.LayerNorm)
class LayerNorm(_RowNorm, nn.LayerNorm):
    """`nn.LayerNorm` over the valid values in the last dimensions.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Call it as `layer(input, mask)`, with the shapes of `functional.layer_norm`.
    Of that function's options, the constructor takes `activation`, `dim` and `weight_offset`, and
    the call takes the others. The weight starts at 1 − `weight_offset`.

    >>> import torch
    >>> tokens, attention_mask = torch.randn(1, 3, 8), torch.tensor([[1, 1, 0]])
    >>> LayerNorm(8)(tokens, attention_mask).count_nonzero(dim=-1)
    tensor([[8, 8, 0]])
    """

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        return_residual: bool = False,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Any:
        if isinstance(input, fx.Proxy):
            return self._record_as_leaf(input, mask, residual, return_residual, scale, shift, gate)
        activation, dim, offset = self._settings() if self._option_names else (None, None, 0)
        steps = steps_of(residual, return_residual, scale, shift, gate, activation)
        weight, bias = self._affine()
        if self._is_converted:
            input = with_torch_strides("layer_norm", input)
        return row.layer_norm(
            input, mask, weight, bias, self.normalized_shape, dim, self.eps, offset, *steps
        )


@with_arguments_of(nn.RMSNorm)
class RMSNorm(_RowNorm, nn.RMSNorm):
    """`nn.RMSNorm` over the valid values in the last dimensions.

        y = x / sqrt(mean(x²) + eps) · weight

    Call it as `layer(input, mask)`, with the shapes and options of `LayerNorm`.

    >>> import torch
    >>> RMSNorm(3)(torch.tensor([[7.0, -7.0, 99.0]]), torch.tensor([[1, 1, 0]])).tolist()
    [[1.0, -1.0, 0.0]]
    """

    def forward(  # type: ignore[override]
        self,
        input: Tensor = None,  # type: ignore[assignment]
        mask: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        return_residual: bool = False,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
        x: Tensor | None = None,
    ) -> Any:
        input = input if x is None else x  # the name that `nn.RMSNorm` gives it
        if isinstance(input, fx.Proxy):
            return self._record_as_leaf(input, mask, residual, return_residual, scale, shift, gate)
        activation, dim, offset = self._settings() if self._option_names else (None, None, 0)
        steps = steps_of(residual, return_residual, scale, shift, gate, activation)
        if self._is_converted:
            input = with_torch_strides("rms_norm", input, len(self.normalized_shape))
        return row.rms_norm(
            input, mask, self.weight, self.normalized_shape, dim, self.eps, offset, *steps
        )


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
