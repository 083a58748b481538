"""The checks that all norms share: of the mask, lengths or offsets, and of the fused steps."""

from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import checked_padding
from isonorm._core.offsets import Packed, Segments, checked_offsets, within
from isonorm._core.spec import CHANNEL, ROW, Operands, Spec, packed_dim, replaced
from isonorm._core.statistics import CENTRED, RMS
from isonorm._core.values import Require, require

from .steps import Steps, checked_steps


def implied_dims(spec: Spec) -> tuple[int, ...]:
    """The dimensions that a mask may lack."""
    if spec.family == CHANNEL:
        return (1,)
    return spec.dims if spec.family == ROW and spec.rule in (CENTRED, RMS) else ()


def checked_inputs(
    spec: Spec, operands: Operands, steps: Steps | None, given: Tensor, require: Require = require
) -> tuple[Operands, Steps | None]:
    """The operands and steps as kernels take them. `given` is the input before autocast."""
    x, mask, lengths, *others = operands
    if isinstance(mask, Packed):
        operands, steps = _checked_packing(spec, operands, mask, steps, require)
    elif mask is not None or lengths is not None:
        padding = checked_padding(x, mask, lengths, implied_dims(spec), require)
        operands = Operands(x, *padding, *others)
    if steps is not None:
        steps = checked_steps(steps, given)
    return operands, steps


def _checked_packing(
    spec: Spec, operands: Operands, packed: Packed, steps: Steps | None, require: Require
) -> tuple[Operands, Steps | None]:
    x, dim = operands.x, packed_dim(spec)
    if packed.mask is not None or operands.lengths is not None:
        raise ArgumentError("give one of mask, lengths and offsets: got two. Drop one of them.")
    if spec.family == CHANNEL and x.dim() != 2:
        raise ArgumentError(
            f"with offsets the input must be (total, C): got shape {tuple(x.shape)}. "
            "For a padded batch, pass lengths."
        )
    offsets = checked_offsets(packed.offsets, x, dim, require)
    if steps is not None:
        steps = by_position(steps, offsets, x)
    if spec.family == CHANNEL and spec.groups is None:  # samples make no difference to a batch norm
        return replaced(operands, mask=within(offsets, x, dim)), steps
    return replaced(operands, mask=None, offsets=offsets), steps


def by_position(steps: Steps, offsets: Tensor, x: Tensor) -> Steps:
    """The steps, with each sample's scale and shift spread over its positions in a packed input."""
    samples = offsets.shape[0] - 1

    def spread(name: str, operand: Tensor | None) -> Tensor | None:
        if not isinstance(operand, Tensor):
            return operand
        shape, sizes = (samples, *x.shape[1:]), operand.shape
        if len(sizes) != len(shape) or any(
            n != 1 and n != full for n, full in zip(sizes, shape, strict=True)
        ):
            raise ArgumentError(
                f"{name} of a packed batch must have shape {shape}, with a row for each sample, "
                f"where any size may be 1: got {tuple(sizes)}."
            )
        if sizes[0] == 1 or operand.device != x.device:  # `checked_steps` refuses the latter
            return operand
        wide = operand.float() if operand.dtype.itemsize < 4 else operand  # backward sums in this
        return Segments(offsets, x.shape[0]).spread(wide)

    scale, shift = spread("scale", steps.scale), spread("shift", steps.shift)
    return Steps(steps.residual, scale, shift, steps.gate, steps.options)
