"""Choose the Triton kernels for a call, their grids and their scratch memory."""

import functools
from typing import Any

import torch
import triton.language as tl

from isonorm._core.spec import APPLY, CHANNEL, MERGE, REDUCE, ROW, RUNNING, SOFTMAX, TRACK
from isonorm._core.statistics import CENTRED

from ..problem import Launch, Problem
from . import backward, forward, merging, running, softmax
from .arguments import disguised
from .launch import Round, launcher
from .merging import GradientMerge, Merge, MomentsMerge, merge_of
from .running import Tracking, update_of
from .slices import slices_of
from .tiling import MOST_TILES, tiling_of

_RUNNING, _AFTER = "running_mean running_var", "weight bias scale shift gate"
_WRITING, _WRITING_DX = f"residual {_AFTER} stream out", "stream_grad stream out"


def prepare(problem: Problem) -> Launch:
    program, spec = _Program(problem), problem.spec
    if spec.family == RUNNING:
        program.track("x")
    elif spec.family == MERGE:
        program.merge_moments(problem.geometry.shape[0], "partials=x")
    elif spec.family == SOFTMAX:
        (program.softmax_backward if spec.backward else program.softmax_forward)()
    else:
        (program.norm_backward if spec.backward else program.norm_forward)()
    names, geometry = list(problem.forms), problem.geometry
    indices = ["slices", "firsts"] * geometry.packed
    launch = launcher(names + indices, program.scratch, program.rounds, problem.forms["x"].device)
    if not geometry.packed:
        return launch
    place, rows = names.index("offsets"), program.tiling.view.BLOCK.value
    return lambda tensors: launch(tensors + slices_of(tensors[place], geometry.width, rows))


class _Program:
    """The launches of a call, and the memory that they point to, while those are put together.

    Each launch lists its pointers, as in `Round`.
    """

    def __init__(self, problem: Problem) -> None:
        self.spec, self.geometry, _, self.forms = problem
        self.tiling = tiling_of(problem)
        self.scratch: dict[str, int] = {}
        self.rounds: list[Round] = []
        self.update = update_of(self.spec.momentum, "batches" in self.forms)
        self.sums_bias = self.spec.rule == CENTRED or "bias" in self.forms

    def over_tiles(self, kernel: Any, pointers: str, chunks: int | None = None) -> None:
        """A program for each part of each block, or of each of so many chunks of blocks."""
        tiling, chunks = self.tiling, chunks or self.tiling.blocks
        view, programs = tiling.view._replace(chunks=disguised(chunks)), chunks * tiling.parts
        pointers = f"x mask lengths slices {pointers}"
        self.rounds.append(Round(kernel, programs, tiling.warps, view, pointers, tiling.registers))

    def merge(self, kernel: Any, programs: int, sizes: Any, pointers: str) -> None:
        self.rounds.append(
            Round(kernel, programs, merging.WARPS, sizes, f"partials firsts {pointers}")
        )

    def merge_of_statistics(self, runs: int, wanted: bool = True) -> tuple[Merge, int]:
        """Each statistic's entries in so many runs of partials, or in those of its slices."""
        geometry, groups = self.geometry, 0
        if geometry.packed:
            runs, groups = (
                self.tiling.lines // geometry.inner,
                geometry.inner // geometry.group_size,
            )
        size = geometry.group_size
        return merge_of(geometry.statistics * wanted, runs * size, size, groups)

    def need_table(self, rows: int) -> None:
        if "table" not in self.forms:
            self.scratch["table"] = rows * self.geometry.statistics

    def need_partials(self, tables: int) -> None:
        self.scratch["partials"] = tables * self.tiling.parts * self.tiling.lines

    def norm_forward(self) -> None:
        spec, tiling = self.spec, self.tiling
        if not spec.stages & REDUCE:
            self.over_tiles(forward.write_output, f"{_WRITING} {_RUNNING} statistics table")
            return
        if spec.stages & TRACK or not tiling.whole:
            self.need_table(5)
        if tiling.whole:
            self.over_tiles(forward.normalize, f"{_WRITING} table")
        else:
            self.need_partials(5)
            self.over_tiles(forward.sum_moments, "residual partials")
            self.merge_moments(tiling.parts, f"{_RUNNING} batches" * (spec.groups is None))
            if spec.stages & APPLY:
                self.over_tiles(forward.write_output, f"{_WRITING} batches statistics=table")
        if spec.groups is not None and "running_mean" in self.forms:
            self.track("table")

    def merge_moments(self, runs: int, pointers: str) -> None:
        (merge, programs), view = self.merge_of_statistics(runs), self.tiling.view
        sizes = MomentsMerge(merge, self.update, view.floor, view.TRACKS, view.RULE)
        self.merge(merging.merge_moments, programs, sizes, f"table {pointers}")

    def track(self, table: str) -> None:
        channels = self.geometry.channels or 1
        samples = self.geometry.statistics // channels
        sizes = Tracking(disguised(samples), disguised(channels), self.update)
        pointers = f"{_RUNNING} batches statistics={table}"
        self.rounds.append(Round(running.track, 1, running.WARPS, sizes, pointers))

    def norm_backward(self) -> None:
        spec, tiling, inputs = self.spec, self.tiling, f"grad statistics {_AFTER}"
        if spec.stages & REDUCE:
            projects = "table" in self.forms or not (tiling.whole or spec.frozen)
            summing = self.sum_rows if spec.family == ROW else self.sum_channels
            results = "partials scale_grad shift_grad gate_grad"
            count, runs, source = summing(f"{inputs} {results} {_WRITING_DX * tiling.whole}")
            if projects:
                self.need_table(2)
            is_channel = spec.family == CHANNEL
            parameters, first = merge_of(count * ("weight_grad" in self.forms), runs)
            lines, others = self.merge_of_statistics(tiling.parts, projects)
            flags = map(tl.constexpr, (2 * is_channel, self.sums_bias))
            pointers = f"statistics table weight_grad bias_grad parameter_partials={source}"
            sizes = GradientMerge(parameters, lines, *flags)
            self.merge(merging.merge_gradient, first + others, sizes, pointers)
        if spec.stages & APPLY and not tiling.whole:
            found = "" if spec.frozen else "table"
            source = "projections" if "projections" in self.forms else found
            self.over_tiles(backward.write_gradient, f"{inputs} {_WRITING_DX} projections={source}")

    def sum_channels(self, pointers: str) -> tuple[int, int, str]:
        """The number of parameters, the sums that each has to merge, and where those are."""
        tiling, channels = self.tiling, self.geometry.parameters
        if "weight_grad" in self.forms or not tiling.whole:
            self.need_partials(2 if tiling.whole else 4)
        self.over_tiles(backward.channel_backward, pointers)
        return channels, tiling.parts * tiling.lines // channels, "partials"

    def sum_rows(self, pointers: str) -> tuple[int, int, str]:
        """As `sum_channels`. Each chunk writes a row of sums, so the chunks only fill the GPU."""
        tiling, width, chunks = self.tiling, self.geometry.width, self.tiling.blocks
        sets = self.geometry.sets
        if "weight_grad" in self.forms:
            warps = 16 * 128 // tiling.registers * _multiprocessors(self.forms["x"].device)
            chunks = min(
                max(warps // tiling.warps // tiling.parts, -(-chunks // MOST_TILES)), chunks
            )
            chunks += -chunks % sets
            self.scratch["parameter_partials"] = (1 + self.sums_bias) * chunks * width
        if not tiling.whole:
            self.need_partials(2)
        self.over_tiles(backward.row_backward, f"{pointers} parameter_partials", chunks=chunks)
        return sets * width, chunks // sets, "parameter_partials"

    def softmax_forward(self) -> None:
        if not self.spec.stages & REDUCE:
            self.over_tiles(softmax.write_shares, "statistics weight grad out")
            return
        if not self.tiling.whole:
            self.reduce_rows(softmax.sum_masses, "weight", softmax.merge_masses)
        if self.spec.stages & APPLY:
            self.over_tiles(softmax.softmax_forward, "out statistics=table")

    def softmax_backward(self) -> None:
        if not self.tiling.whole:
            self.reduce_rows(softmax.softmax_backward, "grad", softmax.merge_sums)
        self.over_tiles(softmax.softmax_backward, "grad out statistics=table")

    def reduce_rows(self, of_tiles: Any, pointers: str, of_partials: Any) -> None:
        self.need_table(3)
        self.need_partials(4)
        self.over_tiles(of_tiles, f"{pointers} partials")
        merge, programs = self.merge_of_statistics(self.tiling.parts)
        self.merge(of_partials, programs, merge, "table")


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count
