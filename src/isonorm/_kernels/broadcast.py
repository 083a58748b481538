"""Rewrite a call that has a `weight_offset`, or a broadcast `scale` or `shift`, for the kernels.

Kernels take only operands of the input's shape, and parameters, which may differ between samples.
So a small scale or shift is *folded* into them, as weight · scale and bias · scale + shift, and its
gradient is recovered from theirs. Any other is expanded, and its gradient is summed.
"""

import math

import torch
from torch import Tensor

from isonorm._core.spec import (
    CHANNEL,
    ROW,
    Operands,
    Spec,
    parameter_dims,
    parameter_shape,
    shape_along,
)
from isonorm._core.statistics import computed_dtype

from .geometry import geometry_of, with_sample_dims

# If fewer positions share a set of folded parameters, those cost as much as an expanded operand.
_FEWEST_POSITIONS = 4


def is_broadcast(spec: Spec, operands: Operands) -> bool:
    if spec.weight_offset != 0:
        return True
    return any(
        t is not None and t.shape != operands.x.shape for t in (operands.scale, operands.shift)
    )


class Broadcast:
    """Kernels run `self.spec` on `self.operands(...)`, and `self.results(...)` translates back."""

    def __init__(self, spec: Spec, operands: Operands) -> None:
        x, self._original = operands.x, spec
        self._dtype, self._step_grads = computed_dtype(x.dtype), spec.step_grads.split()
        self._is_padded = operands.mask is not None or operands.lengths is not None
        self._folded, dims = _foldable(spec, operands)
        self._parameter_shape = shape_along(parameter_dims(spec), x.shape)
        self._folded_shape = shape_along((*parameter_dims(spec), *dims), x.shape)
        self._grad_shape = parameter_shape(spec, x.shape)
        self._changes_parameters = bool(self._folded) or spec.weight_offset != 0
        parameter_grads = spec.parameter_grads
        if self._changes_parameters and (parameter_grads or {*self._folded} & {*self._step_grads}):
            parameter_grads = self._dtype
        self.spec = spec._replace(
            weight_offset=0,
            parameter_grads=parameter_grads,
            step_grads=" ".join(name for name in self._step_grads if name not in self._folded),
        )

    def operands(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        taken, shape = dict(given), given["x"].shape
        for name in "scale", "shift":
            if name in self._folded:
                del taken[name]
            elif name in given and given[name].shape != shape:
                taken[name] = given[name].to(self._dtype).expand(shape)
        if not self._changes_parameters:
            return taken
        weight, bias = self._parameters(given)
        if "scale" in self._folded:
            weight = given["scale"] if weight is None else weight * given["scale"]
            bias = None if bias is None else bias * given["scale"]
        if "shift" in self._folded:
            weight = given["x"].new_ones(()) if weight is None else weight
            bias = given["shift"] if bias is None else bias + given["shift"]
        for name, parameter in ("weight", weight), ("bias", bias):
            if parameter is not None:
                taken[name] = parameter.to(self._dtype).expand(self._folded_shape)
        return taken

    def results(self, given: dict[str, Tensor], found: dict[str, Tensor]) -> dict[str, Tensor]:
        """The original call's results, from what the kernels `found`. It may change that dict."""
        if self._changes_parameters and "weight_grad" in found:
            found |= self._unfolded(given, found.pop("weight_grad"), found.pop("bias_grad"))
        for name in self._step_grads:
            operand = given[name]
            found[f"{name}_grad"] = (
                found[f"{name}_grad"].sum_to_size(operand.shape).to(operand.dtype)
            )
        return found

    def _parameters(self, given: dict[str, Tensor]) -> tuple[Tensor | None, Tensor | None]:
        weight, bias = (
            given[name].to(self._dtype).reshape(self._parameter_shape) if name in given else None
            for name in ("weight", "bias")
        )
        offset = self._original.weight_offset
        return weight if weight is None or offset == 0 else weight + offset, bias

    def _unfolded(self, given: dict[str, Tensor], dots: Tensor, sums: Tensor) -> dict[str, Tensor]:
        """The original gradients, from those of the folded weight (Σg·x̂) and bias (Σg)."""
        dots, sums, grads = dots.view(self._folded_shape), sums.view(self._folded_shape), {}
        scale = given["scale"] if "scale" in self._folded else None
        if "shift" in self._folded and "shift" in self._step_grads:
            grads["shift_grad"] = sums.clone()  # or it could share storage with the bias's gradient
        if scale is not None and "scale" in self._step_grads:
            weight, bias = self._parameters(given)
            grad = self._times(dots, weight)
            grads["scale_grad"] = grad if bias is None else grad + self._times(sums, bias)
        if (dtype := self._original.parameter_grads) is not None:
            for name, grad in ("weight_grad", dots), ("bias_grad", sums):
                grad = self._times(grad, scale).sum_to_size(self._parameter_shape)
                grads[name] = grad.to(dtype).reshape(self._grad_shape)
        return grads

    def _times(self, sums: Tensor, factor: Tensor | None) -> Tensor:
        """sums · factor. Where a sum covers only padding, it stays 0 even if the factor is NaN."""
        if factor is None:
            return sums
        return torch.where(sums == 0, sums, sums * factor) if self._is_padded else sums * factor


def _foldable(spec: Spec, operands: Operands) -> tuple[list[str], list[int]]:
    """The operands to fold, and the further dimensions along which the parameters then vary."""
    x, mask, own = operands.x, operands.mask, parameter_dims(spec)
    names: list[str] = []
    dims: list[int] = []
    # Batch norm's gradient sums are not kept apart by sample. And with a mask by channel, a group's
    # sums would be multiplied by the scale of a padded channel, which may be NaN.
    if spec.family == CHANNEL and (spec.groups is None or (mask is not None and mask.shape[1] > 1)):
        return names, dims
    geometry = geometry_of(spec, x, True)
    for name in "scale", "shift":  # the shift comes after the scale, so it folds only if that does
        if (operand := getattr(operands, name)) is None:
            continue
        wanted = [d for d in range(x.dim()) if d in dims or (d not in own and operand.shape[d] > 1)]
        shared = [d for d in range(spec.family != ROW, x.dim()) if d not in (*own, *wanted)]
        positions = math.prod(x.shape[d] for d in shared)
        if positions < _FEWEST_POSITIONS or with_sample_dims(geometry, spec, wanted) is None:
            break
        names, dims = [*names, name], wanted
    return names, dims
