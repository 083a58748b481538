"""The kernels as two registered ops, for compilers and dispatch modes to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.spec import (
    APPLY,
    RECORD,
    SOFTMAX,
    Operands,
    Results,
    Spec,
    parameter_shape,
    table_shape,
)
from isonorm._kernels.plan import plan_for, table_dtype

_OPERANDS = ", ".join(f"Tensor{'?' * (name != 'x')} {name}" for name in Operands._fields)
_SPEC = (
    "str family, int[] dims, SymInt? groups, int rule, float eps, int stages, bool frozen, "
    "float? momentum, bool log, bool gaps, bool backward, ScalarType? parameter_grads"
)
_SCHEMA = f"({_OPERANDS}, {_SPEC}, str backend) -> (Tensor, Tensor, Tensor, Tensor)"


def call(spec: Spec, operands: Operands, backend: str) -> Results:
    """A result that the spec does not ask for is an empty tensor."""
    return Results(*(backward_op if spec.backward else forward_op)(*operands, *spec, backend))


def unpacked(arguments: Sequence[Any]) -> tuple[Spec, Operands, str]:
    family, dims, *others, backend = arguments[len(Operands._fields) :]
    operands = Operands(*arguments[: len(Operands._fields)])
    return Spec(family, tuple(dims), *others), operands, backend


def _blank_results(*arguments: Any) -> tuple[Tensor, ...]:
    spec, (x, *_), backend = unpacked(arguments)
    dtype = table_dtype(spec, backend, x.device) if spec.stages & RECORD else x.dtype
    table = table_shape(spec, x.shape, dtype, spec.backward) if spec.stages & RECORD else 0
    parameter = 0 if spec.parameter_grads is None else parameter_shape(spec, x.shape)
    return (
        torch.empty_like(x) if spec.stages & APPLY else x.new_empty(0),
        x.new_empty(table, dtype=dtype),
        *(x.new_empty(parameter, dtype=spec.parameter_grads) for _ in range(2)),
    )


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    spec, operands, backend = unpacked(arguments)
    x = operands.x
    if x.numel() == 0:  # a compiled graph may learn this only as it runs
        out, table, *grads = (t.zero_() for t in _blank_results(*arguments))
        if spec.family == SOFTMAX and spec.stages & RECORD:
            table[0] = -torch.inf
        return out, table, *grads
    out, table, *grads = plan_for(spec, operands, backend)(operands)
    return (
        x.new_empty(0) if out is None else out,
        x.new_empty(0) if table is None else table.contiguous(),
        *(x.new_empty(0) if grad is None else grad for grad in grads),
    )


def _register(name: str) -> Any:
    op = torch.library.custom_op(f"isonorm::{name}", _run, mutates_args=(), schema=_SCHEMA)
    op.register_fake(_blank_results)
    return op


forward_op, backward_op = _register("forward"), _register("backward")
