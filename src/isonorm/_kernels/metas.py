"""Build a call's `Problem`: its geometry, and the shape, strides and dtype that each tensor needs.

A kernel cannot check a size, so an operand of the wrong size raises here.
"""

import torch
from torch import Tensor

from isonorm._core.devices import wide_dtype
from isonorm._core.spec import (
    MERGE,
    OUTPUT_STEPS,
    RECORD,
    RUNNING,
    SOFTMAX,
    Operands,
    Spec,
    batch_shape,
    parameter_dims,
    parameter_shape,
    shape_along,
    table_shape,
)
from isonorm._core.statistics import computed_dtype

from .geometry import (
    Geometry,
    MaskLayout,
    geometry_of,
    mask_layout,
    packed_geometry,
    with_sample_dims,
)
from .memory import TensorMeta, dense_strides
from .problem import Problem

BUFFERS = "running_mean", "running_var", "batches"
_LIKE_INPUT = "x", "residual", *OUTPUT_STEPS, "stream_grad", "grad"


def parameter_dtype(operands: Operands) -> torch.dtype:
    """Kernels read weight and bias in the input's dtype, or else in the one they compute in."""
    dtype, parameters = operands.x.dtype, (operands.weight, operands.bias)
    is_same = all(t is None or t.dtype == dtype for t in parameters)
    return dtype if is_same else computed_dtype(dtype)


def output_dtypes(spec: Spec, operands: Operands) -> dict[str, torch.dtype]:
    """The dtypes of the results of the APPLY stage."""
    x, residual = operands.x, operands.residual
    if spec.backward:
        dtype = _dtype_of("grad", spec, operands)
        return {"out": dtype} if dtype == x.dtype else {"out": dtype, "stream": x.dtype}
    if residual is None or (residual.dtype == x.dtype and not spec.returns_stream):
        return {"out": x.dtype}
    return {"out": x.dtype, "stream": residual.dtype}


def problem_of(spec: Spec, operands: Operands) -> Problem:
    """The problem of a call, with its `metas` still empty. The other functions here fill those."""
    x, mask, lengths, weight, bias = operands[:5]
    if spec.family in (RUNNING, MERGE):
        statistics = x.shape[1 if spec.family == RUNNING else 2 :].numel()
        geometry = Geometry(x.shape, tuple(range(x.dim())), statistics, 1, 1, x.shape[-1])
    elif operands.offsets is not None:
        geometry = packed_geometry(spec, tuple(x.shape), len(operands.offsets) - 1)
    else:
        has_parameters = weight is not None or bias is not None or spec.parameter_grads is not None
        geometry = geometry_of(spec, x, has_parameters)
        if weight is not None and spec.family != SOFTMAX and weight.dim() == x.dim():
            dims = _sample_dims(spec, x, weight)
            geometry = with_sample_dims(geometry, spec, dims) or geometry
    if lengths is not None:
        layout = mask_layout(geometry, (len(x), 1, *x.shape[2:]))
    else:
        layout = MaskLayout() if mask is None else mask_layout(geometry, mask.shape)
    return Problem(spec, geometry, layout, {})


def _sample_dims(spec: Spec, x: Tensor, weight: Tensor) -> list[int]:
    """The dimensions along which a weight varies only because of what `Broadcast` folded in."""
    own = parameter_dims(spec)
    dims = [d for d, size in enumerate(weight.shape) if size > 1 and d not in own]
    return dims if weight.shape == shape_along((*own, *dims), x.shape) else []


def _dtype_of(name: str, spec: Spec, operands: Operands) -> torch.dtype:
    """The dtype in which kernels read an operand of the input's shape: its own, if they can."""
    dtype, own = operands.x.dtype, getattr(operands, name).dtype
    may_differ = spec.family != SOFTMAX and name != "stream_grad"
    return own if may_differ and computed_dtype(own) == computed_dtype(dtype) else dtype


def operand_meta(
    name: str, problem: Problem, operands: Operands, tables: torch.dtype
) -> TensorMeta:
    """How the kernels take an operand. `tables` is the dtype of the backend's tables."""
    spec, geometry, _, _ = problem
    x, tensor = operands.x, getattr(operands, name)
    if name == "mask":
        return mask_meta(problem, x)
    if name in _LIKE_INPUT:
        strides = dense_strides(x.shape, geometry.order)
        meta = TensorMeta(x.shape, strides, _dtype_of(name, spec, operands), x.device)
        return _checked(name, tensor, x.shape, meta)
    if name == "past":  # a causal norm's earlier statistics, laid out like a table of one frame
        shape = (3, *x.shape[:2], *[1] * (x.dim() - 2))
        strides = dense_strides(shape, (0, *(d + 1 for d in geometry.order)))
        return _checked(name, tensor, shape, TensorMeta(shape, strides, tables, x.device))
    if name in ("statistics", "projections"):
        meta = _table_meta(problem, operands, tables, name == "projections")
        if name == "statistics" and spec.family != SOFTMAX and tables == torch.float32:
            # A float64 table is converted by `narrowed`, which gives five rows.
            rows = 5 if tensor.dtype != tables else max(len(tensor), 4)
            meta = meta._replace(shape=(rows, *meta.shape[1:]))
        wide = table_shape(spec, batch_shape(operands), torch.float64, name == "projections")
        return _checked(name, tensor, meta.shape if tensor.dtype == tables else wide, meta)
    size, dtype = geometry.parameters, parameter_dtype(operands)
    if name == "offsets":
        size, dtype = geometry.outer + 1, torch.int64
    elif name in ("lengths", "batches"):
        size, dtype = 1 if name == "batches" else x.shape[0] * (x.dim() - 2), torch.int64
    elif name in BUFFERS:
        other = getattr(operands, "running_var" if name == "running_mean" else "running_mean")
        is_same = other.dtype == tensor.dtype
        size, dtype = size // geometry.sets, tensor.dtype if is_same else wide_dtype(x.device)
    elif spec.parameter_grads is not None:
        dtype = spec.parameter_grads
    if tensor.numel() != size:
        raise RuntimeError(f"a kernel needs {size} values: got shape {tuple(tensor.shape)}.")
    return TensorMeta(tensor.shape, dense_strides(tensor.shape), dtype, x.device)


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], meta: TensorMeta) -> TensorMeta:
    if tensor.shape != shape:
        raise RuntimeError(f"{name} must have shape {tuple(shape)}: got {tuple(tensor.shape)}.")
    return meta


def mask_meta(problem: Problem, x: Tensor) -> TensorMeta:
    shape = problem.mask.shape
    return TensorMeta(shape, dense_strides(shape, problem.geometry.order), torch.bool, x.device)


def _table_meta(
    problem: Problem, operands: Operands, dtype: torch.dtype, backward: bool
) -> TensorMeta:
    """A table of rows has the input's memory order, so that a line's number indexes it."""
    shape = table_shape(problem.spec, batch_shape(operands), dtype, backward)
    order = None if not problem.spec.dims else (0, *(d + 1 for d in problem.geometry.order))
    return TensorMeta(shape, dense_strides(shape, order), dtype, operands.x.device)


def table_metas(problem: Problem, operands: Operands, dtype: torch.dtype) -> dict[str, TensorMeta]:
    """The results that are not laid out like the input: the table, dweight and dbias."""
    spec, x, metas = problem.spec, operands.x, {}
    if spec.stages & RECORD:
        metas["table"] = _table_meta(problem, operands, dtype, spec.backward)
    if spec.parameter_grads is not None:
        sets, shape = problem.geometry.sets, parameter_shape(spec, x.shape)
        shape = shape if sets == 1 else (sets, *shape)
        meta = TensorMeta(shape, dense_strides(shape), spec.parameter_grads, x.device)
        metas |= {"weight_grad": meta, "bias_grad": meta}
    return metas
