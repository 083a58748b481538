"""Choose the CPU kernels for a call, their rounds and their scratch memory."""

import math
from collections.abc import Callable
from typing import Any

import torch

from isonorm._core.spec import APPLY, CHANNEL, FRAME_DIM, REDUCE, ROW, RUNNING, SOFTMAX, TRACK
from isonorm._core.statistics import computed_dtype

from ..memory import dense_strides
from ..problem import Launch, Problem
from . import (
    causal,
    norm_contiguous,
    norm_contiguous_backward,
    norm_strided,
    norm_strided_backward,
    padding,
    parameter_grads,
    running,
    schedule,
    softmax_contiguous,
    softmax_staged,
    softmax_strided,
)
from .activations import COSTLY
from .arguments import Numbers, Variant
from .lane_tables import LINE_ROWS, SUM_ROWS
from .launch import Round, launcher
from .schedule import count_workers
from .tasks import MERGE, PARTIAL_ROWS, SUM, WRITE, in_vectors
from .terms import TERM_ROWS

# The most exponentials that a worker keeps outside the output. More would leave the cache.
MOST_POWERS = 1 << 17
# Bytes. On more, it pays to prefetch the inputs and to let the outputs bypass the cache.
_CACHE = 32 << 20
_NORMS = (
    (norm_contiguous.forward, norm_contiguous_backward.backward),
    (norm_strided.forward, norm_strided_backward.backward),
)


def prepare(problem: Problem) -> Launch:
    spec, program = problem.spec, _Program(_groups_as_rows(problem))
    if program.variant.padded:
        program.find_padding()
    if spec.family == RUNNING:
        program.rename("x", "table")
    elif spec.family == SOFTMAX:
        program.softmax()
    else:
        program.place_steps(problem)
        program.norm()
    if spec.stages & TRACK and "running_mean" in problem.forms:
        program.add(running.track, Variant(running=program.variant.running), workers=1)
    return launcher(program.tensors, program.scratch, program.aliases, program.rounds)


def _groups_as_rows(problem: Problem) -> Problem:
    """The groups of an (N, C) input are short contiguous rows, whose parameters take turns."""
    geometry, size = problem.geometry, problem.geometry.group_size
    if geometry.width > 1 or not 1 < size <= schedule.PART or problem.is_padded:
        return problem
    if geometry.packed or problem.spec.frozen:
        return problem
    rows = geometry._replace(outer=geometry.statistics, width=size, inner=1, group_size=1)
    return problem._replace(spec=problem.spec._replace(family=ROW), geometry=rows)


class _Program:
    """The rounds of a call, and the memory that they point to, while those are put together."""

    def __init__(self, problem: Problem) -> None:
        self.spec, self.shape = problem.spec, problem.geometry.shape
        self.is_strided = problem.geometry.is_strided
        self.tensors = list(problem.forms)
        self.scratch: dict[str, int] = {}  # in bytes
        self.aliases: dict[str, str] = {}
        self.rounds: list[Round] = []
        self.variant, self.numbers = _variant_of(problem), _numbers_of(problem)
        self.real = computed_dtype(problem.forms["x"].dtype)

    def rename(self, name: str, pointer: str) -> None:
        self.tensors[self.tensors.index(name)] = pointer

    def add(self, kernel: Callable[..., None], variant: Variant, **numbers: Any) -> None:
        self.rounds.append(Round(kernel, variant, self.numbers._replace(**numbers)))

    def find_padding(self) -> None:
        n, sizes = self.numbers, self.shape[2:]
        rows = n.mask_heads * n.mask_tail
        workers = min(count_workers(rows * n.mask_width // 4), rows)
        if "lengths" in self.tensors:
            if n.inner == 1 and (rows, n.width) == (self.shape[0], *sizes):
                return
            self.rename("lengths", "boxes")
            self.scratch["mask"] = rows * n.mask_width
            box = dict(zip(("box_width", "box_height", "box_depth"), sizes[::-1], strict=False))
            self.add(padding.fill, Variant(), workers=workers, box_rank=len(sizes), **box)
        if n.inner == 1 and n.mask_width > 1:
            self.scratch["lengths"] = 8 * rows
            self.add(padding.scan, Variant(), workers=workers)

    def place_steps(self, problem: Problem) -> None:
        """Name the terms of a residual sum, and say where a gradient is stashed if that pays."""
        spec, forms, variant = self.spec, problem.forms, self.variant
        if "residual" in forms:
            self.rename("x", "addend")
            self.rename("residual", "x")
        is_costly = variant.activation in COSTLY or variant.scale or variant.shift or variant.gate
        if not spec.backward:  # as backward usually will, so that both can share compiled helpers
            self.variant = variant._replace(stashes=bool(is_costly) and "16" not in variant.data)
        elif spec.stages & REDUCE and is_costly:
            names = ["shift_grad"] * (not variant.scale) + ["out", "stream"]
            rooms = [name for name in names if name in forms and forms[name].dtype == self.real]
            if rooms:
                self.aliases["stash"], self.variant = rooms[0], variant._replace(stashes=True)

    def norm(self) -> None:
        spec, n = self.spec, self.numbers
        sums, has_totals = bool(spec.stages & REDUCE), spec.parameter_grads is not None
        column_totals = has_totals and spec.family == ROW  # these are found while dx is written
        if self.variant.packed:
            n = schedule.packed(n)
        elif n.inner == 1:
            n = schedule.contiguous(n, sums, by_columns=column_totals)
        elif spec.family == ROW:
            n = schedule.strided_rows(n)
        else:
            n = schedule.channels_last(n, sums, spec.groups is not None, self.variant.padded)
        self.numbers = n = n._replace(total_slots=1 if n.split and column_totals else n.workers)

        if self.is_strided:
            terms = TERM_ROWS * n.pitch + LINE_ROWS * n.line_pitch
            self.scratch["terms"] = n.workers * terms * self.real.itemsize
            if sums and n.lines > 1:
                self.scratch["line_sums"] = n.workers * SUM_ROWS * n.line_pitch * 8
        if (spec.stages & TRACK or spec.causal) and "table" not in self.tensors:
            self.scratch["table"] = 4 * n.all_statistics * 8
        writes = bool(spec.stages & APPLY) or column_totals
        kernel = _NORMS[self.is_strided][spec.backward]
        self.run(kernel, sums, writes and not spec.causal)
        if spec.causal and writes:
            self.follow_frames(kernel)
        if has_totals:
            size = n.total_slots * 2 * in_vectors(n.channels)
            self.scratch["totals"] = size * 8
            if column_totals and n.inner == 1:
                self.scratch["recent"] = size * self.real.itemsize
            variant = Variant(_name(self.real), self.variant.parameter)
            self.add(parameter_grads.collect, variant, workers=count_workers(size // 2))

    def follow_frames(self, kernel: Callable[..., None]) -> None:
        """Merge a causal norm's table along time, and write by that."""
        n, is_backward = self.numbers, self.spec.backward
        workers = min(count_workers(16 * n.all_statistics), n.all_statistics // n.frames)
        self.add(causal.backward if is_backward else causal.forward, Variant(), workers=workers)
        self.aliases["projections" if is_backward else "statistics"] = "table"
        self.add(kernel, self.variant, stages=WRITE, resumes=True)

    def softmax(self) -> None:
        spec, n, is_staged = self.spec, self.numbers, self.spec.stages != REDUCE | APPLY
        if not self.is_strided:
            self.numbers = n = schedule.contiguous(n, sums=True, in_parts=not is_staged)
        else:
            self.numbers = n = (schedule.packed if self.variant.packed else schedule.strided_rows)(
                n
            )
            self.scratch["terms"] = n.workers * 2 * n.pitch * self.real.itemsize
        if is_staged:
            self.add(softmax_staged.KERNELS[bool(spec.stages & APPLY)][n.inner > 1], self.variant)
            return
        size = in_vectors(n.width * (n.batch if n.inner == 1 else n.pitch))
        fits_output = n.inner == 1 and self.variant.data == _name(self.real)
        in_parts = n.split or self.variant.packed
        if not (spec.backward or spec.log or fits_output or in_parts) and size <= MOST_POWERS:
            self.numbers = n._replace(powers_size=size)
            self.scratch["powers"] = n.workers * size * self.real.itemsize
        kernels = softmax_strided if self.is_strided else softmax_contiguous
        self.run(kernels.backward if spec.backward else kernels.forward, True, True)

    def run(self, kernel: Callable[..., None], sums: bool, writes: bool) -> None:
        n = self.numbers
        slots, has_rounds = n.tasks if n.split else n.workers, n.split
        if self.variant.packed:
            slots, has_rounds = n.workers + n.width // n.part_width, n.width >= 2 * n.part_width
        if sums and (n.parts > 1 or self.is_strided):
            self.scratch["partials"] = slots * n.parts * PARTIAL_ROWS * n.pitch * 8
        first, second = SUM * sums, MERGE * sums | WRITE * writes
        if not (has_rounds and sums):
            self.add(kernel, self.variant, stages=first | second)
            return
        # In a packed batch, the first round also finishes the samples that have one part.
        self.add(kernel, self.variant, stages=first | second if self.variant.packed else first)
        self.add(kernel, self.variant, stages=second, resumes=True)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _variant_of(problem: Problem) -> Variant:
    dtypes = {name: _name(form.dtype) for name, form in problem.forms.items()}
    parameter = next(filter(None, map(dtypes.get, ("weight", "bias", "weight_grad", "x"))))
    running, is_channel = dtypes.get("running_mean", parameter), problem.spec.family == CHANNEL
    data = dtypes.get("residual", dtypes["x"])
    output = dtypes.get("grad", dtypes["x"])
    return Variant(
        *(data, parameter, running, is_channel, problem.is_padded, problem.geometry.packed),
        output="" if output == data else output,
        scale=dtypes.get("scale", ""),
        shift=dtypes.get("shift", ""),
        gate=dtypes.get("gate", ""),
        activation=problem.spec.activation or "",
        adds=not dtypes.keys().isdisjoint(("residual", "stream_grad", "stream")),
    )


def _numbers_of(problem: Problem) -> Numbers:
    spec, geometry, mask, forms = problem
    cumulative = spec.momentum is None and "batches" in forms
    numbers: list[Any] = [spec.eps, spec.momentum or 0.0, cumulative, spec.rule, spec.frozen]
    numbers += (
        spec.log,
        spec.gaps,
        spec.negative_slope,
        geometry.outer,
        geometry.width,
        geometry.inner,
    )
    numbers += geometry.parameters, geometry.period, geometry.group_size, geometry.pooled
    numbers += geometry.statistics, mask.period if problem.is_padded else geometry.outer, *mask[2:]
    elements = math.prod(geometry.shape)
    workers = count_workers(elements)
    if geometry.sets > 1 and spec.parameter_grads is not None:  # each has totals for all the sets
        workers = min(workers, max(elements // geometry.parameters // 4, 2))
    exceeds_cache = sum(form.nbytes for form in forms.values()) > _CACHE
    n = Numbers(*numbers)._replace(workers=workers, exceeds_cache=exceeds_cache)
    if not spec.causal:
        return n
    sizes = [1 if d in spec.dims else size for d, size in enumerate(geometry.shape)]
    step = dense_strides(sizes, geometry.order)[FRAME_DIM]
    return n._replace(frames=sizes[FRAME_DIM], frame_step=step)
