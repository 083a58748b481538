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

from isonorm import _reference as reference
from isonorm._core.devices import wide_dtype
from isonorm._core.layouts import laid_out_like
from isonorm._core.masks import channel_mask
from isonorm._core.pages import LARGE, output_like
from isonorm._core.spec import (
    APPLY,
    MERGE,
    RECORD,
    SOFTMAX,
    TRACK,
    Operands,
    Results,
    Spec,
    table_shape,
)
from isonorm._core.statistics import narrowed, widened

from .backends import KERNELS
from .broadcast import Broadcast, is_broadcast
from .cache import arranger, picker, remember, variants_of
from .forms import BUFFERS, form_of, mask_form, output_dtypes, problem_of, table_forms
from .memory import Form
from .problem import Launch

Tensors: TypeAlias = tuple[Tensor, ...]
Run: TypeAlias = Callable[[Tensors], Tensors]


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


def table_dtype(spec: Spec, backend: str, device: torch.device) -> torch.dtype:
    """What is saved for backward is the backend's own. A stage's table goes to other ranks."""
    is_own = spec.stages & APPLY or spec.family == MERGE
    if not is_own:
        return wide_dtype(device)
    return torch.float32 if backend == "fallback" else KERNELS[backend].TABLE_DTYPE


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
        prepare = _in_plain_torch if backend == "fallback" else prepare
        self.run, self.results = prepare(spec, given, backend)
        self._present = picker([Operands._fields.index(name) for name in given])
        self._arranged = arranger(self.results, Results._fields)

    def __call__(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        return self._arranged((*self.run(self._present(operands)), None))

    def _launching(self, spec: Spec, given: dict[str, Any], backend: str) -> tuple[Run, list[str]]:
        kernels, x, operands = KERNELS[backend], given["x"], Operands(**given)
        problem = problem_of(spec, operands)
        forms = {name: form_of(name, problem, operands, kernels.TABLE_DTYPE) for name in given}
        self.copies = {name: form for name, form in forms.items() if not form.fits(given[name])}
        if "lengths" in given and not kernels.reads_lengths(problem.geometry):
            self.copies["lengths"] = forms["lengths"] = mask_form(problem, x)
            forms = {"mask" if name == "lengths" else name: form for name, form in forms.items()}
        dtypes = output_dtypes(spec, operands) if spec.stages & APPLY else {}
        outputs = {name: forms["x"]._replace(dtype=dtype) for name, dtype in dtypes.items()}
        outputs |= {f"{name}_grad": forms[name] for name in spec.step_grads.split()}
        tables = table_forms(problem, operands, table_dtype(spec, backend, x.device))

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
        names = _result_names(spec, Operands(**given))

        def run(tensors: Tensors) -> Tensors:
            given = dict(zip(operands, tensors, strict=True))
            results = plan.run((*map(broadcast.operands(given).__getitem__, plan.operands),))
            found = broadcast.results(given, dict(zip(plan.results, results, strict=True)))
            return (*map(found.__getitem__, names),)

        return run, names


def _result_names(spec: Spec, operands: Operands) -> list[str]:
    names = list(output_dtypes(spec, operands)) if spec.stages & APPLY else []
    names += [f"{name}_grad" for name in spec.step_grads.split()]
    names += ["table"] * bool(spec.stages & RECORD)
    return names + ["weight_grad", "bias_grad"] * (spec.parameter_grads is not None)


def _in_plain_torch(spec: Spec, given: dict[str, Any], backend: str) -> tuple[Run, list[str]]:
    """The fallback takes every operand as it is, and allocates its own results."""
    operands, present = Operands(**given), list(given)
    dtype = table_dtype(spec, backend, operands.x.device)
    rows = table_shape(spec, operands.x.shape, dtype, spec.backward)[0]
    names = _result_names(spec, operands)

    def run(tensors: Tensors) -> Tensors:
        with reference.as_fallback():
            found = reference.compute(spec, Operands(**dict(zip(present, tensors, strict=True))))
        out = None if found.out is None else laid_out_like(found.out, tensors[0])
        table = found.table[:rows].to(dtype) if spec.stages & RECORD else None
        found = found._replace(out=out, table=table)
        # Autograd would refuse a later write to an output that is a view.
        return tuple(getattr(found, name).detach() for name in names)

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
    """Run on copies of some operands. The first `outputs` results get the input's own layout."""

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
        for name in copies.keys() & BUFFERS if spec.stages & TRACK else ():
            given[name].detach().copy_(fitted[name])
        return *(laid_out_like(t, given["x"]) for t in results[:outputs]), *results[outputs:]

    return on_copies
