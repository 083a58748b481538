"""Choose the CPU kernels for a call, their rounds and their scratch memory."""

import math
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
    parameters,
    running,
    schedule,
    softmax_contiguous,
    softmax_staged,
    softmax_strided,
)
from .activations import COSTLY
from .arguments import COMBINE, SUM, WRITE, Numbers, Variant
from .coefficients import COEFFICIENT_ROWS
from .compiler import Kernel
from .lane_tables import LANE_ROWS, SUM_ROWS
from .launch import Round, launcher
from .schedule import count_workers
from .tasks import PARTIAL_ROWS, in_vectors

# The most exponentials that a worker keeps in scratch memory. More would not stay in cache.
MOST_EXPS = 1 << 17
# Bytes. On more, it pays to prefetch the inputs and to let the outputs bypass the cache.
_CACHE = 32 << 20
_NORMS = (  # by whether the lines are strided, and then by whether it is backward
    (norm_contiguous.forward, norm_contiguous_backward.backward),
    (norm_strided.forward, norm_strided_backward.backward),
)


def prepare(problem: Problem) -> Launch:
    spec, program = problem.spec, _Program(_groups_as_rows(problem))
    if program.variant.padded:
        program.add_padding()
    if spec.family == RUNNING:
        program.rename("x", "table")
    elif spec.family == SOFTMAX:
        program.add_softmax()
    else:
        program.place_steps()
        program.add_norm()
    if spec.stages & TRACK and "running_mean" in problem.metas:
        program.add(running.track, Variant(running=program.variant.running), workers=1)
    return launcher(program.tensors, program.scratch, program.aliases, program.rounds)


def _groups_as_rows(problem: Problem) -> Problem:
    """A group norm of (N, C) is a row norm of short rows, with a set of parameters per group."""
    geometry, size = problem.geometry, problem.geometry.group_size
    if geometry.width > 1 or not 1 < size <= schedule.PART or problem.is_padded:
        return problem
    if geometry.packed or problem.spec.frozen:
        return problem
    rows = geometry._replace(outer=geometry.statistics, width=size, inner=1, group_size=1)
    return problem._replace(spec=problem.spec._replace(family=ROW), geometry=rows)


class _Program:
    """Collects the rounds of a call, and says what each of the kernels' `Pointers` points to."""

    def __init__(self, problem: Problem) -> None:
        self.spec, self.geometry, _, self.metas = problem
        self.tensors = list(problem.metas)  # the pointer to each tensor of the call, in order
        self.scratch: dict[str, int] = {}  # pointers to so many bytes of scratch memory
        self.aliases: dict[str, str] = {}  # pointers that equal another one
        self.rounds: list[Round] = []
        self.variant, self.numbers = _variant_of(problem), _numbers_of(problem)
        self.computed = computed_dtype(problem.metas["x"].dtype)

    def rename(self, name: str, pointer: str) -> None:
        self.tensors[self.tensors.index(name)] = pointer

    def add(self, kernel: Kernel, variant: Variant, **numbers: Any) -> None:
        self.rounds.append(Round(kernel, variant, self.numbers._replace(**numbers)))

    def add_padding(self) -> None:
        """Contiguous lines need a length each, and strided lines need a mask. See `padding`."""
        n, sizes = self.numbers, self.geometry.shape[2:]
        rows = n.mask_heads * n.mask_tail
        workers = min(count_workers(rows * n.mask_width // 4), rows)
        if "lengths" in self.tensors:
            if n.inner == 1 and (rows, n.width) == (self.geometry.shape[0], *sizes):
                return  # they are the lengths of the lines already
            self.rename("lengths", "boxes")
            self.scratch["mask"] = rows * n.mask_width
            box = dict(zip(("box_width", "box_height", "box_depth"), sizes[::-1], strict=False))
            self.add(padding.fill, Variant(), workers=workers, box_rank=len(sizes), **box)
        if n.inner == 1 and n.mask_width > 1:
            self.scratch["lengths"] = 8 * rows
            self.add(padding.scan, Variant(), workers=workers)

    def place_steps(self) -> None:
        """Set the pointers of a residual, and of a stash if one pays. See `pointwise`."""
        spec, metas, variant = self.spec, self.metas, self.variant
        if "residual" in metas:  # the sum has the residual's dtype, which kernels take from `a.x`
            self.rename("x", "addend")
            self.rename("residual", "x")
        if not (variant.activation in COSTLY or variant.scale or variant.shift or variant.gate):
            return
        if not spec.backward:  # it never stashes, but shares compiled helpers if the variants match
            self.variant = variant._replace(stashes="16" not in variant.data)
        elif spec.stages & REDUCE:
            # Without a scale, the gradient to stash is that of the shift, which is written anyway.
            for name in ["out", "stream"] if variant.scale else ["shift_grad", "out", "stream"]:
                if name in metas and metas[name].dtype == self.computed:
                    self.aliases["stash"], self.variant = name, variant._replace(stashes=True)
                    break

    def add_norm(self) -> None:
        spec, n = self.spec, self.numbers
        sums, has_totals = bool(spec.stages & REDUCE), spec.parameter_grads is not None
        # A row norm sums its parameters' gradients while it writes dx. If the plan is split, each
        # worker has columns of its own, and all can add to the same totals.
        column_totals = has_totals and spec.family == ROW
        if self.variant.packed:
            n = schedule.packed(n)
        elif n.inner == 1:
            n = schedule.contiguous(n, sums, prefers_split=column_totals)
        elif spec.family == ROW:
            n = schedule.strided_rows(n)
        else:
            n = schedule.channels_last(n, sums, spec.groups is not None, self.variant.padded)
        self.numbers = n = n._replace(total_slots=1 if n.split and column_totals else n.workers)

        if self.geometry.is_strided:
            size = COEFFICIENT_ROWS * n.pitch + LANE_ROWS * n.lane_pitch
            self.scratch["coeffs"] = n.workers * size * self.computed.itemsize
            if sums and n.statistic_lines > 1:
                self.scratch["lane_sums"] = n.workers * SUM_ROWS * n.lane_pitch * 8
        if (spec.stages & TRACK or spec.causal) and "table" not in self.tensors:
            self.scratch["table"] = 4 * n.all_statistics * 8
        writes = bool(spec.stages & APPLY) or column_totals
        kernel = _NORMS[self.geometry.is_strided][spec.backward]
        self.add_stages(kernel, sums, writes and not spec.causal)
        if spec.causal and writes:
            self.add_causal_output(kernel)
        if has_totals:
            size = n.total_slots * 2 * in_vectors(n.channels)
            self.scratch["totals"] = size * 8
            if column_totals and n.inner == 1:
                self.scratch["recent"] = size * self.computed.itemsize
            variant = Variant(_name(self.computed), self.variant.parameter)
            self.add(parameters.collect, variant, workers=count_workers(size // 2))

    def add_causal_output(self, kernel: Kernel) -> None:
        """Merge the frames' table along time, and then write as if that table had been given."""
        n, is_backward = self.numbers, self.spec.backward
        workers = min(count_workers(16 * n.all_statistics), n.all_statistics // n.frames)
        self.add(causal.backward if is_backward else causal.forward, Variant(), workers=workers)
        self.aliases["projections" if is_backward else "statistics"] = "table"
        self.add(kernel, self.variant, stages=WRITE, second_round=True)

    def add_softmax(self) -> None:
        spec, n, is_staged = self.spec, self.numbers, self.spec.stages != REDUCE | APPLY
        if self.geometry.is_strided:
            n = schedule.packed(n) if self.variant.packed else schedule.strided_rows(n)
            self.scratch["coeffs"] = n.workers * 2 * n.pitch * self.computed.itemsize
        else:
            n = schedule.contiguous(n, sums=True, cuts_lines=not is_staged)
        self.numbers = n
        if is_staged:
            self.add(softmax_staged.KERNELS[bool(spec.stages & APPLY)][n.inner > 1], self.variant)
            return
        # Forward keeps its exponentials for the output, in the output itself if that is exact.
        size = in_vectors(n.width * (n.task_size if n.inner == 1 else n.pitch))
        fits_output = n.inner == 1 and self.variant.data == _name(self.computed)
        in_rounds = n.split or self.variant.packed
        if not (spec.backward or spec.log or fits_output or in_rounds) and size <= MOST_EXPS:
            self.numbers = n._replace(exps_size=size)
            self.scratch["exps"] = n.workers * size * self.computed.itemsize
        kernels = softmax_strided if self.geometry.is_strided else softmax_contiguous
        kernel = kernels.backward if spec.backward else kernels.forward
        self.add_stages(kernel, sums=True, writes=True)

    def add_stages(self, kernel: Kernel, sums: bool, writes: bool) -> None:
        """Add a kernel in one round, or in two if workers must merge each other's sums."""
        n = self.numbers
        slots, is_split = n.tasks if n.split else n.workers, n.split  # a slot is a task's partials
        if self.variant.packed:
            slots, is_split = n.workers + n.width // n.part_width, n.width >= 2 * n.part_width
        if sums and (n.parts > 1 or self.geometry.is_strided):
            self.scratch["partials"] = slots * n.parts * PARTIAL_ROWS * n.pitch * 8
        first, second = SUM * sums, COMBINE * sums | WRITE * writes
        if not (is_split and sums):
            self.add(kernel, self.variant, stages=first | second)
            return
        # In a packed batch, the first round also finishes the samples that have one part.
        self.add(kernel, self.variant, stages=first | second if self.variant.packed else first)
        self.add(kernel, self.variant, stages=second, second_round=True)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _variant_of(problem: Problem) -> Variant:
    dtypes = {name: _name(meta.dtype) for name, meta in problem.metas.items()}
    parameter = next(filter(None, map(dtypes.get, ("weight", "bias", "weight_grad", "x"))))
    data, output = dtypes.get("residual", dtypes["x"]), dtypes.get("grad", dtypes["x"])
    return Variant(
        data,
        parameter,
        running=dtypes.get("running_mean", parameter),
        per_channel=problem.spec.family == CHANNEL,
        padded=problem.is_padded,
        packed=problem.geometry.packed,
        output="" if output == data else output,
        scale=dtypes.get("scale", ""),
        shift=dtypes.get("shift", ""),
        gate=dtypes.get("gate", ""),
        activation=problem.spec.activation or "",
        has_residual=not dtypes.keys().isdisjoint(("residual", "stream_grad", "stream")),
    )


def _numbers_of(problem: Problem) -> Numbers:
    spec, geometry, mask, metas = problem
    elements = math.prod(geometry.shape)
    workers = count_workers(elements)
    if geometry.sets > 1 and spec.parameter_grads is not None:
        # Each worker has totals for all sets of parameters, which must stay small beside the input.
        workers = min(workers, max(elements // geometry.parameters // 4, 2))
    n = Numbers(
        eps=spec.eps,
        momentum=spec.momentum or 0.0,
        cumulative=spec.momentum is None and "batches" in metas,
        rule=spec.rule,
        frozen=spec.frozen,
        log=spec.log,
        gaps=spec.gaps,
        negative_slope=spec.negative_slope,
        outer=geometry.outer,
        width=geometry.width,
        inner=geometry.inner,
        channels=geometry.parameters,
        period=geometry.period,
        group_size=geometry.group_size,
        pooled=geometry.pooled,
        all_statistics=geometry.statistics,
        mask_period=mask.period if problem.is_padded else geometry.outer,
        mask_heads=mask.heads,
        mask_tail=mask.tail,
        mask_width=mask.width,
        mask_inner=mask.inner,
        exceeds_cache=sum(meta.nbytes for meta in metas.values()) > _CACHE,
        workers=workers,
    )
    if not spec.causal:
        return n
    sizes = [1 if d in spec.dims else size for d, size in enumerate(geometry.shape)]
    step = dense_strides(sizes, geometry.order)[FRAME_DIM]
    return n._replace(frames=sizes[FRAME_DIM], frame_step=step)
