"""A prepared call: all that follows from a spec and from the shapes, strides and dtypes.

This is the part that the backends share. It vouches for every size that a kernel is told, copies
the operands that no kernel can address as they are, and allocates the results.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from isonorm._core.layouts import laid_out_like
from isonorm._core.masks import channel_mask
from isonorm._core.spec import (
    APPLY,
    MERGE,
    RECORD,
    RUNNING,
    SOFTMAX,
    TRACK,
    Operands,
    Results,
    Spec,
    parameter_shape,
    table_shape,
)
from isonorm._core.statistics import computed_dtype, narrowed, wide_dtype, widened

from .backends import KERNELS
from .cache import arranger, picker, remember, variants_of
from .geometry import Geometry, MaskLayout, geometry_of, mask_layout
from .memory import LARGE, Form, dense_strides, output_like
from .problem import Launch, Problem

Tensors: TypeAlias = tuple[Tensor, ...]
Run: TypeAlias = Callable[[Tensors], Tensors]

_RUNNING = "running_mean", "running_var", "batches"


def plan_for(spec: Spec, operands: Operands, backend: str) -> "Plan":
    """The plan for such operands, which are not empty."""
    variants = variants_of(
        spec, backend, operands[0].shape, torch.get_num_threads(), *map(type, operands)
    )
    for tensors_of, matches, plan in variants:
        if matches(*tensors_of(operands)):
            return plan
    plan = Plan(spec, operands, backend)
    remember(variants, operands, plan)
    return plan


def parameter_dtype(operands: Operands) -> torch.dtype:
    """Kernels read weight and bias in the input's dtype, or else in the one they compute in."""
    dtype, parameters = operands.x.dtype, (operands.weight, operands.bias)
    is_same = all(t is None or t.dtype == dtype for t in parameters)
    return dtype if is_same else computed_dtype(dtype)


def table_dtype(spec: Spec, backend: str, device: torch.device) -> torch.dtype:
    """What is saved for backward is the backend's own. A stage's table goes to other ranks."""
    is_own = spec.stages & APPLY or spec.family == MERGE
    return KERNELS[backend].TABLE_DTYPE if is_own else wide_dtype(device)


class Plan:
    """Call it with the operands, for the fields of `Results`. It holds no tensor.

    `run` is quicker. It takes a tuple of the operands that are present, whose names are `operands`,
    and returns a tuple of the results whose names are `results`.
    """

    def __init__(self, spec: Spec, operands: Operands, backend: str) -> None:
        kernels, x = KERNELS[backend], operands.x
        given = {name: t for name, t in operands._asdict().items() if t is not None}
        problem = _problem_of(spec, operands)
        forms = {name: _form_of(name, problem, operands, kernels.TABLE_DTYPE) for name in given}
        self.copies = {name: form for name, form in forms.items() if not form.fits(given[name])}
        if "lengths" in given and not kernels.reads_lengths(problem.geometry):
            self.copies["lengths"] = forms["lengths"] = _mask_form(problem, x)
            forms = {"mask" if name == "lengths" else name: form for name, form in forms.items()}
        results = {"out": forms["x"]} if spec.stages & APPLY else {}
        results |= _table_forms(problem, x, table_dtype(spec, backend, x.device))

        self.operands, self.results = list(given), list(results)
        self._present = picker([Operands._fields.index(name) for name in given])
        self._arranged = arranger(self.results, Results._fields)
        self.run = _allocating(
            kernels.prepare(problem._replace(forms=forms | results)), results, "grad" in self.copies
        )
        if self.copies:
            self.run = _on_copies(self.run, spec, self.operands, self.copies)

    def __call__(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        return self._arranged((*self.run(self._present(operands)), None))


def _allocating(launch: Launch, results: dict[str, Form], reuses_grad: bool) -> Run:
    tables = [form.allocator() for name, form in results.items() if name != "out"]
    out = results.get("out")
    new_out = output_like if out is not None and out.nbytes >= LARGE else torch.empty_like

    def for_output_alone(tensors: Tensors) -> Tensors:
        results = (new_out(tensors[0]),)
        launch(tensors + results)
        return results

    def for_any(tensors: Tensors) -> Tensors:
        results = (*map(operator.call, tables),)
        if out is not None:  # a gradient is read before it is overwritten, so its copy has room
            results = (tensors[-1] if reuses_grad else new_out(tensors[0]), *results)
        launch(tensors + results)
        return results

    return for_any if tables or out is None or reuses_grad else for_output_alone


def _on_copies(run: Run, spec: Spec, names: list[str], copies: dict[str, Form]) -> Run:
    def on_copies(tensors: Tensors) -> Tensors:
        given = dict(zip(names, tensors, strict=True))
        fitted = dict(given)
        for name, form in copies.items():
            tensor: Any = given[name].detach()
            if name == "lengths" and form.dtype == torch.bool:
                tensor = channel_mask(given["x"], None, tensor)
            elif name == "statistics" and spec.family != SOFTMAX and tensor.dtype != form.dtype:
                tensor = narrowed(tensor) if tensor.dtype == torch.float64 else widened(tensor)
            fitted[name] = form.copy_of(tensor)
        results = run(tuple(fitted.values()))
        for name in copies.keys() & _RUNNING if spec.stages & TRACK else ():
            given[name].detach().copy_(fitted[name])
        if spec.stages & APPLY:
            return laid_out_like(results[0], given["x"]), *results[1:]
        return results

    return on_copies


def _problem_of(spec: Spec, operands: Operands) -> Problem:
    """All but its forms."""
    x, mask, lengths, weight, bias = operands[:5]
    if spec.family in (RUNNING, MERGE):
        statistics = x.shape[1 if spec.family == RUNNING else 2 :].numel()
        geometry = Geometry(x.shape, tuple(range(x.dim())), statistics, 1, 1, x.shape[-1])
    else:
        has_parameters = weight is not None or bias is not None or spec.parameter_grads is not None
        geometry = geometry_of(spec, x, has_parameters)
    if lengths is not None:
        return Problem(spec, geometry, mask_layout(geometry, (len(x), 1, *x.shape[2:])), {})
    return Problem(
        spec, geometry, MaskLayout() if mask is None else mask_layout(geometry, mask.shape), {}
    )


def _form_of(name: str, problem: Problem, operands: Operands, tables: torch.dtype) -> Form:
    """The form in which the kernels take an operand. Its size is checked here."""
    spec, geometry, _, _ = problem
    x, tensor = operands.x, getattr(operands, name)
    if name == "mask":
        return _mask_form(problem, x)
    if name in ("x", "grad", "statistics", "projections"):
        shape: tuple[int, ...] = x.shape
        form = Form(shape, dense_strides(shape, geometry.order), x.dtype, x.device)
        if name not in ("x", "grad"):
            form = _table_form(problem, x, tables, name == "projections")
            if name == "statistics" and spec.family != SOFTMAX and tables == torch.float32:
                rows = 5 if tensor.dtype != tables else max(len(tensor), 4)
                form = form._replace(shape=(rows, *form.shape[1:]))
            shape = (
                form.shape
                if tensor.dtype == tables
                else table_shape(spec, shape, torch.float64, name == "projections")
            )
        if tensor.shape != shape:
            raise RuntimeError(f"{name} must have shape {tuple(shape)}: got {tuple(tensor.shape)}.")
        return form
    size, dtype = geometry.channels or geometry.width, parameter_dtype(operands)
    if name in ("lengths", "batches"):
        size, dtype = 1 if name == "batches" else x.shape[0] * (x.dim() - 2), torch.int64
    elif name in _RUNNING:
        is_same = operands.running_mean.dtype == operands.running_var.dtype  # type: ignore[union-attr]
        dtype = tensor.dtype if is_same else torch.float64
    elif spec.parameter_grads is not None:
        dtype = spec.parameter_grads
    if tensor.numel() != size:
        raise RuntimeError(f"a kernel needs {size} values: got shape {tuple(tensor.shape)}.")
    return Form(tensor.shape, dense_strides(tensor.shape), dtype, x.device)


def _mask_form(problem: Problem, x: Tensor) -> Form:
    shape = problem.mask.shape
    return Form(shape, dense_strides(shape, problem.geometry.order), torch.bool, x.device)


def _table_form(problem: Problem, x: Tensor, dtype: torch.dtype, backward: bool) -> Form:
    """A row's statistics lie in the order of the lines."""
    shape = table_shape(problem.spec, x.shape, dtype, backward)
    order = None if not problem.spec.dims else (0, *(d + 1 for d in problem.geometry.order))
    return Form(shape, dense_strides(shape, order), dtype, x.device)


def _table_forms(problem: Problem, x: Tensor, dtype: torch.dtype) -> dict[str, Form]:
    """Those of all results but `out`."""
    spec, forms = problem.spec, {}
    if spec.stages & RECORD:
        forms["table"] = _table_form(problem, x, dtype, spec.backward)
    if spec.parameter_grads is not None:
        shape = parameter_shape(spec, x.shape)
        form = Form(shape, dense_strides(shape), spec.parameter_grads, x.device)
        forms |= {"weight_grad": form, "bias_grad": form}
    return forms
