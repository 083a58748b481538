"""Choose the Triton kernels for a call, their grids and their scratch memory."""

import functools

import torch
from triton import JITFunction

from isonorm._core.spec import APPLY, CHANNEL, MERGE, REDUCE, ROW, RUNNING, SOFTMAX, TRACK
from isonorm._core.statistics import CENTRED

from ..problem import Launch, Problem
from . import backward, forward, merging, running, softmax
from .launch import KernelCall, launcher
from .merging import GradientMerge, Merge, MomentsMerge, merge_of
from .running import Tracking, update_of
from .slices import slices_of
from .tiling import MOST_TILES, tiling_of

# Groups of pointers, as in `KernelCall.pointers`.
_RUNNING, _AFTER_NORM = "running_mean running_var", "weight bias scale shift gate"
_FOR_OUTPUT, _FOR_DX = f"residual {_AFTER_NORM} stream out", "stream_grad stream out"
_BACKWARD_INPUTS = f"grad statistics {_AFTER_NORM}"


def prepare(problem: Problem) -> Launch:
    schedule, spec, geometry = _Schedule(problem), problem.spec, problem.geometry
    if spec.family == RUNNING:
        schedule.track("x")
    elif spec.family == MERGE:
        schedule.merge_moments(geometry.shape[0], "partials=x")
    elif spec.family == SOFTMAX:
        (schedule.softmax_backward if spec.backward else schedule.softmax_forward)()
    else:
        (schedule.norm_backward if spec.backward else schedule.norm_forward)()
    names = list(problem.metas) + ["slices", "first_slices"] * geometry.packed
    launch = launcher(names, schedule.scratch, schedule.calls, problem.metas["x"].device)
    if not geometry.packed:
        return launch
    offsets, rows = names.index("offsets"), schedule.config.COLUMNS
    return lambda tensors: launch(tensors + slices_of(tensors[offsets], geometry.width, rows))


class _Schedule:
    """Collects the kernel calls for a problem, in order, and the scratch tensors that they need."""

    def __init__(self, problem: Problem) -> None:
        self.spec, self.geometry, _, self.metas = problem
        self.config, self.tile = tiling_of(problem)
        self.scratch: dict[str, int] = {}  # the float32 elements of each
        self.calls: list[KernelCall] = []
        self.update = update_of(self.spec.momentum, "batches" in self.metas)
        self.sums_bias = self.spec.rule == CENTRED or "bias" in self.metas

    def over_tiles(self, kernel: JITFunction, pointers: str, chunks: int | None = None) -> None:
        """Run a program for each part of each block, or of each of so many chunks of blocks."""
        config, tile = self.config._replace(chunks=chunks or self.config.blocks), self.tile
        programs, pointers = config.chunks * config.parts, f"x mask lengths slices {pointers}"
        self.calls.append(
            KernelCall(kernel, programs, tile.warps, config, pointers, tile.registers)
        )

    def over_partials(
        self, kernel: JITFunction, programs: int, scalars: tuple[object, ...], pointers: str
    ) -> None:
        pointers = f"partials first_slices {pointers}"
        self.calls.append(KernelCall(kernel, programs, merging.WARPS, scalars, pointers))

    def merge_of_statistics(self, runs: int, wanted: bool = True) -> Merge:
        """How to merge `runs` partial results for each line, or one for each slice."""
        geometry, size, groups = self.geometry, self.geometry.group_size, 0
        if geometry.packed:
            runs, groups = self.config.lines // geometry.inner, geometry.inner // size
        return merge_of(geometry.statistics if wanted else 0, runs * size, size, groups)

    def need_table(self, rows: int) -> None:
        if "table" not in self.metas:
            self.scratch["table"] = rows * self.geometry.statistics

    def need_partials(self, kinds: int) -> None:
        self.scratch["partials"] = kinds * self.config.parts * self.config.lines

    def norm_forward(self) -> None:
        spec, one_pass = self.spec, self.tile.one_pass
        if not spec.stages & REDUCE:
            self.over_tiles(forward.write_output, f"{_FOR_OUTPUT} {_RUNNING} statistics table")
            return
        if spec.stages & TRACK or not one_pass:
            self.need_table(5)
        if one_pass:
            self.over_tiles(forward.normalize, f"{_FOR_OUTPUT} table")
        else:
            self.need_partials(5)
            self.over_tiles(forward.sum_moments, "residual partials")
            # Batch norm's merge also updates the buffers. The next kernel then counts the batch.
            buffers = f"{_RUNNING} batches" if spec.groups is None else ""
            self.merge_moments(self.config.parts, buffers)
            if spec.stages & APPLY:
                self.over_tiles(forward.write_output, f"{_FOR_OUTPUT} batches statistics=table")
        if spec.groups is not None and "running_mean" in self.metas:
            self.track("table")

    def merge_moments(self, runs: int, pointers: str) -> None:
        merge, config = self.merge_of_statistics(runs), self.config
        scalars = MomentsMerge(merge, self.update, config.floor, config.TRACKS, config.RULE)
        self.over_partials(merging.merge_moments, merge.programs, scalars, f"table {pointers}")

    def track(self, table: str) -> None:
        channels = self.config.channels
        scalars = Tracking(self.geometry.statistics // channels, channels, self.update)
        pointers = f"{_RUNNING} batches statistics={table}"
        self.calls.append(KernelCall(running.track, 1, running.WARPS, scalars, pointers))

    def norm_backward(self) -> None:
        spec, one_pass = self.spec, self.tile.one_pass
        if spec.stages & REDUCE:
            pointers = f"{_BACKWARD_INPUTS} partials scale_grad shift_grad gate_grad"
            pointers += f" {_FOR_DX}" if one_pass else ""
            (self.sum_rows if spec.family == ROW else self.sum_channels)(pointers)
        if spec.stages & APPLY and not one_pass:
            merged = "" if spec.frozen else "projections=table"
            projections = "projections" if "projections" in self.metas else merged
            self.over_tiles(backward.write_gradient, f"{_BACKWARD_INPUTS} {_FOR_DX} {projections}")

    def sum_channels(self, pointers: str) -> None:
        config, one_pass = self.config, self.tile.one_pass
        if "weight_grad" in self.metas or not one_pass:
            self.need_partials(2 if one_pass else 4)
        self.over_tiles(backward.channel_backward, pointers)
        self.merge_gradient(config.parts * config.lines // self.geometry.parameters, "partials")

    def sum_rows(self, pointers: str) -> None:
        chunks, sets = self.config.blocks, self.geometry.sets
        if "weight_grad" in self.metas:
            # Each chunk stores a row of sums for dweight. So take only enough chunks to fill the
            # GPU, where a multiprocessor holds 16 warps at 128 registers, or to stay accurate.
            warps = 16 * 128 // self.tile.registers * _multiprocessors(self.metas["x"].device)
            filling = warps // self.tile.warps // self.config.parts
            chunks = min(max(filling, -(-chunks // MOST_TILES)), chunks)
            chunks += -chunks % sets  # so that all blocks of a chunk use the same set
            self.scratch["parameter_partials"] = (1 + self.sums_bias) * chunks * self.geometry.width
        if not self.tile.one_pass:
            self.need_partials(2)
        self.over_tiles(backward.row_backward, f"{pointers} parameter_partials", chunks)
        self.merge_gradient(chunks // sets, "parameter_partials")

    def merge_gradient(self, runs: int, source: str) -> None:
        """Merge each parameter's `runs` sums in `source`, and the projections, if they are used."""
        projects = "table" in self.metas or not (self.tile.one_pass or self.spec.frozen)
        if projects:
            self.need_table(2)
        parameters = merge_of(self.geometry.parameters if "weight_grad" in self.metas else 0, runs)
        projections = self.merge_of_statistics(self.config.parts, projects)
        first_kind = 2 if self.spec.family == CHANNEL else 0
        scalars = GradientMerge(parameters, projections, first_kind, self.sums_bias)
        programs = parameters.programs + projections.programs
        pointers = f"statistics table weight_grad bias_grad parameter_partials={source}"
        self.over_partials(merging.merge_gradient, programs, scalars, pointers)

    def softmax_forward(self) -> None:
        if not self.spec.stages & REDUCE:
            self.over_tiles(softmax.write_probabilities, "statistics weight grad out")
            return
        if not self.tile.one_pass:
            self.reduce_rows(softmax.sum_masses, "weight", softmax.merge_masses)
        if self.spec.stages & APPLY:
            self.over_tiles(softmax.softmax_forward, "out statistics=table")

    def softmax_backward(self) -> None:
        if not self.tile.one_pass:
            self.reduce_rows(softmax.softmax_backward, "grad", softmax.merge_sums)
        self.over_tiles(softmax.softmax_backward, "grad out statistics=table")

    def reduce_rows(self, of_tiles: JITFunction, pointers: str, of_partials: JITFunction) -> None:
        self.need_table(3)
        self.need_partials(4)
        self.over_tiles(of_tiles, f"{pointers} partials")
        merge = self.merge_of_statistics(self.config.parts)
        self.over_partials(of_partials, merge.programs, merge, "table")


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count
