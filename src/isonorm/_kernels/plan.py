"""A prepared call: all that follows from a spec and from the shapes, strides and dtypes.

This is the part that the backends share. It vouches for every size that a kernel is told, copies
the operands that no kernel can address as they are, and allocates the results.
"""

import functools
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
    OUTPUT_STEPS,
    RECORD,
    RUNNING,
    SOFTMAX,
    TRACK,
    Operands,
    Results,
    Spec,
    batch_shape,
    parameter_dims,
    parameter_shape,
    shape_along,
    table_shape,
)
from isonorm._core.statistics import computed_dtype, narrowed, wide_dtype, widened

from .backends import KERNELS
from .broadcast import Broadcast, is_broadcast
from .cache import arranger, picker, remember, variants_of
from .geometry import (
    Geometry,
    MaskLayout,
    geometry_of,
    mask_layout,
    packed_geometry,
    with_sample_dims,
)
from .memory import LARGE, Form, dense_strides, output_like
from .problem import Launch, Problem

Tensors: TypeAlias = tuple[Tensor, ...]
Run: TypeAlias = Callable[[Tensors], Tensors]

_RUNNING = "running_mean", "running_var", "batches"
_LIKE_INPUT = "x", "residual", *OUTPUT_STEPS, "stream_grad", "grad"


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


def output_dtypes(spec: Spec, operands: Operands) -> dict[str, torch.dtype]:
    """Those of APPLY's results. A stream that nobody wants is summed in the output, if it fits."""
    x, residual = operands.x, operands.residual
    if spec.backward:
        dtype = _dtype_of("grad", spec, operands)
        return {"out": dtype} if dtype == x.dtype else {"out": dtype, "stream": x.dtype}
    if residual is None or (residual.dtype == x.dtype and not spec.returns_stream):
        return {"out": x.dtype}
    return {"out": x.dtype, "stream": residual.dtype}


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
        given = {name: t for name, t in operands._asdict().items() if t is not None}
        self.operands = list(given)
        self.copies: dict[str, Form] = {}
        prepare = self._broadcasting if is_broadcast(spec, operands) else self._launching
        self.run, self.results = prepare(spec, given, backend)
        self._present = picker([Operands._fields.index(name) for name in given])
        self._arranged = arranger(self.results, Results._fields)

    def __call__(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        return self._arranged((*self.run(self._present(operands)), None))

    def _launching(self, spec: Spec, given: dict[str, Any], backend: str) -> tuple[Run, list[str]]:
        kernels, x, operands = KERNELS[backend], given["x"], Operands(**given)
        problem = _problem_of(spec, operands)
        forms = {name: _form_of(name, problem, operands, kernels.TABLE_DTYPE) for name in given}
        self.copies = {name: form for name, form in forms.items() if not form.fits(given[name])}
        if "lengths" in given and not kernels.reads_lengths(problem.geometry):
            self.copies["lengths"] = forms["lengths"] = _mask_form(problem, x)
            forms = {"mask" if name == "lengths" else name: form for name, form in forms.items()}
        dtypes = output_dtypes(spec, operands) if spec.stages & APPLY else {}
        outputs = {name: forms["x"]._replace(dtype=dtype) for name, dtype in dtypes.items()}
        outputs |= {f"{name}_grad": forms[name] for name in spec.step_grads.split()}
        tables = _table_forms(problem, operands, table_dtype(spec, backend, x.device))

        launch = kernels.prepare(problem._replace(forms=forms | outputs | tables))
        run = _allocating(launch, x.dtype, outputs, tables, "grad" in self.copies and bool(dtypes))
        if self.copies:
            run = _on_copies(run, spec, self.operands, self.copies, len(dtypes))
        return run, [*outputs, *tables]

    def _broadcasting(
        self, spec: Spec, given: dict[str, Any], backend: str
    ) -> tuple[Run, list[str]]:
        broadcast, operands = Broadcast(spec, Operands(**given)), self.operands
        with torch.no_grad():
            plan = Plan(broadcast.spec, Operands(**broadcast.operands(given)), backend)
        names = [name for name in plan.results if not name.endswith("_grad")]
        names += [f"{name}_grad" for name in spec.step_grads.split()]
        names += ["weight_grad", "bias_grad"] * (spec.parameter_grads is not None)

        def run(tensors: Tensors) -> Tensors:
            given = dict(zip(operands, tensors, strict=True))
            results = plan.run((*map(broadcast.operands(given).__getitem__, plan.operands),))
            found = broadcast.results(given, dict(zip(plan.results, results, strict=True)))
            return (*map(found.__getitem__, names),)

        return run, names


def _allocating(
    launch: Launch,
    dtype: torch.dtype,
    outputs: dict[str, Form],
    tables: dict[str, Form],
    reuses_grad: bool,
) -> Run:
    """`outputs` are laid out like the input, which has this dtype."""
    new_outputs: list[Callable[[Tensor], Tensor]] = [
        torch.empty_like
        if form.dtype == dtype and form.nbytes < LARGE
        else functools.partial(output_like, dtype=form.dtype)
        for form in list(outputs.values())[reuses_grad:]
    ]
    new_tables = [form.allocator() for form in tables.values()]

    def for_output_alone(tensors: Tensors) -> Tensors:
        results = (new_outputs[0](tensors[0]),)
        launch(tensors + results)
        return results

    def for_any(tensors: Tensors) -> Tensors:
        # A gradient is read before it is overwritten, so its copy has room for the first output.
        results = tensors[-1:] if reuses_grad else ()
        for new in new_outputs:
            results += (new(tensors[0]),)
        results += (*map(operator.call, new_tables),)
        launch(tensors + results)
        return results

    return for_any if tables or len(outputs) != 1 or reuses_grad else for_output_alone


def _on_copies(
    run: Run, spec: Spec, names: list[str], copies: dict[str, Form], outputs: int
) -> Run:
    """The first so many results get the layout of the input as it was given."""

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
        return *(laid_out_like(t, given["x"]) for t in results[:outputs]), *results[outputs:]

    return on_copies


def _problem_of(spec: Spec, operands: Operands) -> Problem:
    """All but its forms."""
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
        return Problem(spec, geometry, mask_layout(geometry, (len(x), 1, *x.shape[2:])), {})
    return Problem(
        spec, geometry, MaskLayout() if mask is None else mask_layout(geometry, mask.shape), {}
    )


def _sample_dims(spec: Spec, x: Tensor, weight: Tensor) -> list[int]:
    """Those along which a weight that `Broadcast` has made varies, beside a parameter's own."""
    own = parameter_dims(spec)
    dims = [d for d, size in enumerate(weight.shape) if size > 1 and d not in own]
    return dims if weight.shape == shape_along((*own, *dims), x.shape) else []


def _dtype_of(name: str, spec: Spec, operands: Operands) -> torch.dtype:
    """That in which kernels read an operand of the input's shape: its own, if they can."""
    dtype, own = operands.x.dtype, getattr(operands, name).dtype
    is_free = spec.family != SOFTMAX and name != "stream_grad"
    return own if is_free and computed_dtype(own) == computed_dtype(dtype) else dtype


def _form_of(name: str, problem: Problem, operands: Operands, tables: torch.dtype) -> Form:
    """The form in which the kernels take an operand. Its size is checked here."""
    spec, geometry, _, _ = problem
    x, tensor = operands.x, getattr(operands, name)
    if name == "mask":
        return _mask_form(problem, x)
    if name in (*_LIKE_INPUT, "statistics", "projections"):
        shape: tuple[int, ...] = x.shape
        if name in _LIKE_INPUT:
            dtype = _dtype_of(name, spec, operands)
            form = Form(shape, dense_strides(shape, geometry.order), dtype, x.device)
        else:
            form = _table_form(problem, operands, tables, name == "projections")
            if name == "statistics" and spec.family != SOFTMAX and tables == torch.float32:
                rows = 5 if tensor.dtype != tables else max(len(tensor), 4)
                form = form._replace(shape=(rows, *form.shape[1:]))
            shape = (
                form.shape
                if tensor.dtype == tables
                else table_shape(spec, batch_shape(operands), torch.float64, name == "projections")
            )
        if tensor.shape != shape:
            raise RuntimeError(f"{name} must have shape {tuple(shape)}: got {tuple(tensor.shape)}.")
        return form
    size, dtype = geometry.parameters, parameter_dtype(operands)
    if name == "offsets":
        size, dtype = geometry.outer + 1, torch.int64
    elif name in ("lengths", "batches"):
        size, dtype = 1 if name == "batches" else x.shape[0] * (x.dim() - 2), torch.int64
    elif name in _RUNNING:
        is_same = operands.running_mean.dtype == operands.running_var.dtype  # type: ignore[union-attr]
        size, dtype = size // geometry.sets, tensor.dtype if is_same else torch.float64
    elif spec.parameter_grads is not None:
        dtype = spec.parameter_grads
    if tensor.numel() != size:
        raise RuntimeError(f"a kernel needs {size} values: got shape {tuple(tensor.shape)}.")
    return Form(tensor.shape, dense_strides(tensor.shape), dtype, x.device)


def _mask_form(problem: Problem, x: Tensor) -> Form:
    shape = problem.mask.shape
    return Form(shape, dense_strides(shape, problem.geometry.order), torch.bool, x.device)


def _table_form(problem: Problem, operands: Operands, dtype: torch.dtype, backward: bool) -> Form:
    """A row's statistics lie in the order of the lines."""
    shape = table_shape(problem.spec, batch_shape(operands), dtype, backward)
    order = None if not problem.spec.dims else (0, *(d + 1 for d in problem.geometry.order))
    return Form(shape, dense_strides(shape, order), dtype, operands.x.device)


def _table_forms(problem: Problem, operands: Operands, dtype: torch.dtype) -> dict[str, Form]:
    """Those of the results that are not laid out like the input."""
    spec, x, forms = problem.spec, operands.x, {}
    if spec.stages & RECORD:
        forms["table"] = _table_form(problem, operands, dtype, spec.backward)
    if spec.parameter_grads is not None:
        sets, shape = problem.geometry.sets, parameter_shape(spec, x.shape)
        shape = shape if sets == 1 else (sets, *shape)
        form = Form(shape, dense_strides(shape), spec.parameter_grads, x.device)
        forms |= {"weight_grad": form, "bias_grad": form}
    return forms
