"""The kernels as two registered ops, for compilers and dispatch modes to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import laid_out_like
from isonorm._core.spec import (
    APPLY,
    RECORD,
    SOFTMAX,
    Operands,
    Results,
    Spec,
    batch_shape,
    parameter_shape,
    table_shape,
)
from isonorm._kernels.metas import output_dtypes
from isonorm._kernels.plan import plan_for, table_dtype

_OPERANDS = ", ".join(f"Tensor{'?' * (name != 'x')} {name}" for name in Operands._fields)
_SPEC = (
    "str family, int[] dims, SymInt? groups, int rule, float eps, int stages, bool frozen, "
    "float? momentum, bool log, bool gaps, bool backward, ScalarType? parameter_grads, "
    "float weight_offset, str? activation, float negative_slope, bool returns_stream, "
    "str step_grads, bool causal"
)
_SCHEMA = f"({_OPERANDS}, {_SPEC}, str backend) -> ({', '.join(['Tensor'] * len(Results._fields))})"


def call(spec: Spec, operands: Operands, backend: str) -> Results:
    """A result that the spec does not ask for is an empty tensor."""
    return Results(*(backward_op if spec.backward else forward_op)(*operands, *spec, backend))


def unpacked(arguments: Sequence[Any]) -> tuple[Spec, Operands, str]:
    """The spec, the operands and the backend, from an op's flat arguments."""
    family, dims, *others, backend = arguments[len(Operands._fields) :]
    operands = Operands(*arguments[: len(Operands._fields)])
    return Spec(family, tuple(dims), *others), operands, backend


def _empty_results(*arguments: object) -> tuple[Tensor, ...]:
    spec, operands, backend = unpacked(arguments)
    x, results = operands.x, {}
    if spec.stages & APPLY:
        results = {
            name: torch.empty_like(x, dtype=dtype)
            for name, dtype in output_dtypes(spec, operands).items()
        }
    if spec.stages & RECORD:
        dtype = table_dtype(spec, backend, x.device)
        results["table"] = x.new_empty(
            table_shape(spec, batch_shape(operands), dtype, spec.backward), dtype=dtype
        )
    for name in ("weight_grad", "bias_grad") if spec.parameter_grads is not None else ():
        results[name] = x.new_empty(parameter_shape(spec, x.shape), dtype=spec.parameter_grads)
    for name in spec.step_grads.split():
        results[f"{name}_grad"] = torch.empty_like(getattr(operands, name))
    return tuple(results[name] if name in results else x.new_empty(0) for name in Results._fields)


def _run(*arguments: object) -> tuple[Tensor, ...]:
    spec, operands, backend = unpacked(arguments)
    x = operands.x
    if x.numel() == 0:  # a compiled graph may learn this only as it runs
        out, table, *others = (t.zero_() for t in _empty_results(*arguments))
        if spec.family == SOFTMAX and spec.stages & RECORD:
            table[0] = -torch.inf
        return out, table, *others
    results = dict(zip(Results._fields, plan_for(spec, operands, backend)(operands), strict=True))
    if spec.stages & RECORD:
        results["table"] = results["table"].contiguous()
    for name in spec.step_grads.split():
        results[f"{name}_grad"] = laid_out_like(results[f"{name}_grad"], getattr(operands, name))
    return tuple(x.new_empty(0) if result is None else result for result in results.values())


def _register(name: str) -> Any:
    op = torch.library.custom_op(f"isonorm::{name}", _run, mutates_args=(), schema=_SCHEMA)
    op.register_fake(_empty_results)
    return op


forward_op, backward_op = _register("forward"), _register("backward")
