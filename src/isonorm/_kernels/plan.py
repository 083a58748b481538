"""A prepared call: all that follows from a spec and from the shapes, strides and dtypes.

This is the part that the backends share. Making a `Plan` takes three steps:

1. `geometry.py` views the input as (outer, width, inner).
2. `metas.py` checks each operand's size, and says which strides and dtype kernels need it in.
3. The backend's `prepare` gets both as a `Problem`, and returns a function that launches kernels.

Running it copies the operands that have other strides or dtypes, allocates results, and launches.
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
from .memory import TensorMeta
from .metas import BUFFERS, mask_meta, operand_meta, output_dtypes, problem_of, table_metas
from .problem import Launch

Tensors: TypeAlias = tuple[Tensor, ...]
Run: TypeAlias = Callable[[Tensors], Tensors]
_Named: TypeAlias = dict[str, Tensor]


def plan_for(spec: Spec, operands: Operands, backend: str) -> "Plan":
    """The cached plan for operands like these, which must not be empty."""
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
    """A table for backward has the backend's dtype. That of REDUCE alone goes to other ranks."""
    if not (spec.stages & APPLY or spec.family == MERGE):
        return wide_dtype(device)
    return torch.float32 if backend == "fallback" else KERNELS[backend].TABLE_DTYPE


class Plan:
    """Call it with `Operands`, and it returns the fields of `Results`. It holds no tensor.

    `run` is quicker, because it leaves out the Nones. It takes the tensors that `operands` names,
    and returns those that `results` names. `copies` has the operands that each run must copy.
    """

    def __init__(self, spec: Spec, operands: Operands, backend: str) -> None:
        given = {name: t for name, t in operands._asdict().items() if t is not None}
        self.operands = list(given)
        self.copies: dict[str, TensorMeta] = {}
        self.results = _result_names(spec, operands)
        if backend == "fallback":
            self.run = self._in_torch(spec, operands.x)
        elif is_broadcast(spec, operands):
            self.run = self._broadcasting(spec, operands, given, backend)
        else:
            self.run = self._launching(spec, operands, given, backend)
        self._present = picker([Operands._fields.index(name) for name in given])
        self._arranged = arranger(self.results, Results._fields)

    def __call__(self, operands: Sequence[object]) -> tuple[Any, ...]:
        return self._arranged((*self.run(self._present(operands)), None))

    def _launching(self, spec: Spec, operands: Operands, given: _Named, backend: str) -> Run:
        kernels, x = KERNELS[backend], operands.x
        problem = problem_of(spec, operands)
        metas = {name: operand_meta(name, problem, operands, kernels.TABLE_DTYPE) for name in given}
        self.copies = {name: meta for name, meta in metas.items() if not meta.fits(given[name])}
        if "lengths" in given and not kernels.reads_lengths(problem.geometry):
            self.copies["lengths"] = metas["lengths"] = mask_meta(problem, x)
            metas = {"mask" if name == "lengths" else name: meta for name, meta in metas.items()}
        dtypes = output_dtypes(spec, operands) if spec.stages & APPLY else {}
        outputs = {name: metas["x"]._replace(dtype=dtype) for name, dtype in dtypes.items()}
        outputs |= {f"{name}_grad": metas[name] for name in spec.step_grads.split()}
        tables = table_metas(problem, operands, table_dtype(spec, backend, x.device))

        launch = kernels.prepare(problem._replace(metas=metas | outputs | tables))
        run = _allocating(launch, x.dtype, outputs, tables, "grad" in self.copies and bool(dtypes))
        if self.copies:
            run = _on_copies(run, spec, self.operands, self.copies, len(dtypes))
        return run

    def _broadcasting(self, spec: Spec, operands: Operands, given: _Named, backend: str) -> Run:
        broadcast, present, names = Broadcast(spec, operands), self.operands, self.results
        with torch.no_grad():
            plan = Plan(broadcast.spec, Operands(**broadcast.operands(given)), backend)

        def run(tensors: Tensors) -> Tensors:
            given = dict(zip(present, tensors, strict=True))
            results = plan.run((*map(broadcast.operands(given).__getitem__, plan.operands),))
            found = broadcast.results(given, dict(zip(plan.results, results, strict=True)))
            return (*map(found.__getitem__, names),)

        return run

    def _in_torch(self, spec: Spec, x: Tensor) -> Run:
        """The fallback takes every operand as it is, and allocates its own results."""
        present, names, dtype = self.operands, self.results, table_dtype(spec, "fallback", x.device)
        rows = table_shape(spec, x.shape, dtype, spec.backward)[0]

        def run(tensors: Tensors) -> Tensors:
            operands = Operands(**dict(zip(present, tensors, strict=True)))
            with reference.as_fallback():
                found = reference.compute(spec, operands)
            out = None if found.out is None else laid_out_like(found.out, tensors[0])
            table = found.table[:rows].to(dtype) if spec.stages & RECORD else None
            found = found._replace(out=out, table=table)
            # Autograd would refuse a later write to an output that is a view.
            return tuple(getattr(found, name).detach() for name in names)

        return run


def _result_names(spec: Spec, operands: Operands) -> list[str]:
    names = list(output_dtypes(spec, operands)) if spec.stages & APPLY else []
    names += [f"{name}_grad" for name in spec.step_grads.split()]
    names += ["table"] * bool(spec.stages & RECORD)
    return names + ["weight_grad", "bias_grad"] * (spec.parameter_grads is not None)


def _allocating(
    launch: Launch,
    dtype: torch.dtype,
    outputs: dict[str, TensorMeta],
    tables: dict[str, TensorMeta],
    reuses_grad: bool,
) -> Run:
    """Allocate the results, and launch. `outputs` are laid out like the input, of this dtype."""
    new_outputs: list[Callable[[Tensor], Tensor]] = [
        torch.empty_like
        if meta.dtype == dtype and meta.nbytes < LARGE
        else functools.partial(output_like, dtype=meta.dtype)
        for meta in list(outputs.values())[reuses_grad:]
    ]
    new_tables = [meta.allocator() for meta in tables.values()]

    def one_output(tensors: Tensors) -> Tensors:
        results = (new_outputs[0](tensors[0]),)
        launch(tensors + results)
        return results

    def any_results(tensors: Tensors) -> Tensors:
        # Kernels read each value of the gradient before they store dx, so dx may reuse our copy.
        results = tensors[-1:] if reuses_grad else ()
        for new in new_outputs:
            results += (new(tensors[0]),)
        results += (*map(operator.call, new_tables),)
        launch(tensors + results)
        return results

    return any_results if tables or len(outputs) != 1 or reuses_grad else one_output


def _on_copies(
    run: Run, spec: Spec, names: list[str], copies: dict[str, TensorMeta], outputs: int
) -> Run:
    """Run on copies of some operands. The first `outputs` results get the input's own layout."""
    updated = copies.keys() & BUFFERS if spec.stages & TRACK else ()

    def on_copies(tensors: Tensors) -> Tensors:
        given = dict(zip(names, tensors, strict=True))
        fitted = dict(given)
        for name, meta in copies.items():
            tensor: Any = given[name].detach()
            if name == "lengths" and meta.dtype == torch.bool:
                tensor = channel_mask(given["x"], None, tensor)
            elif name == "statistics" and spec.family != SOFTMAX and tensor.dtype != meta.dtype:
                tensor = narrowed(tensor) if tensor.dtype == torch.float64 else widened(tensor)
            fitted[name] = meta.copy_of(tensor)
        results = run(tuple(fitted.values()))
        for name in updated:
            given[name].detach().copy_(fitted[name])
        return *(laid_out_like(t, given["x"]) for t in results[:outputs]), *results[outputs:]

    return on_copies
