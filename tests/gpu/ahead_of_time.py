"""Compile the kernels for a GPU that is not there: `python -m tests.gpu.ahead_of_time 90`.

The primitives run on meta tensors, through Triton's own dispatch, with a driver that only names
the target. So each variant is exactly what a launch would compile. Prints a line of JSON for each.
"""

import argparse
import contextlib
import inspect
import itertools
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from isonorm._core.statistics import L2_ADD, L2_CLAMP, LAYER, RMS, Running
from isonorm._kernels.triton import channel, row, softmax, tiles

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
MASKS = "none", "coarse", "fine"


def empty(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


def problem(shape, dim, strided, dtype, mask):
    """A 3D input in which `dim` is contiguous, or else the other of its last two dimensions."""
    fastest = 3 - dim if strided else dim
    x = empty(*shape, dtype=dtype).movedim(fastest, 2).contiguous().movedim(2, fastest)
    sizes = [1 if (d == fastest and mask == "coarse") else n for d, n in enumerate(shape)]
    return x, None if mask == "none" else empty(*sizes, dtype=torch.bool)


def widths(strided, dtype, mask, aligned, shrink):
    """The longest statistics that stay on chip, forward and backward, and one that does not."""
    lines = 32 // dtype.itemsize if strided else 1
    forward = 16384 // lines // shrink // (2 if not aligned or (strided and mask == "fine") else 1)
    return [max(width, 16) - (not aligned) for width in (forward, forward // 2, 40_000)]


def run_channel(strided, dtype, mask, aligned, shrink, affine):
    size = 16 - (not aligned)
    forward, backward, split = widths(strided, dtype, mask, aligned, shrink)
    grouped = widths(
        strided, dtype, mask, aligned, shrink * (dtype.itemsize // 2 if strided else 16)
    )
    weight = empty(3 * size) if affine else None
    for width, groups, is_forward in [
        (split, None, True),
        (split, None, False),
        (forward, 3 * size, True),
        (backward, 3 * size, False),
        (grouped[0], 3, True),
        (grouped[1], 3, False),
    ]:
        x, flags = problem((5, 3 * size, width), 2, strided, dtype, mask)
        if is_forward:
            channel.normalize(x, flags, weight, weight, groups, 1e-5)
        else:
            rows = (3 * size,) if groups is None else (5, groups)
            channel.gradients(x, x, flags, empty(*rows, 4, dtype=torch.float64), weight)


def run_row(strided, dtype, mask, aligned, shrink, affine):
    forward, backward, split = widths(strided, dtype, mask, aligned, shrink)
    if mask == "fine" and not strided:
        backward = (backward + 1) // 2 - (not aligned)
    for rule in LAYER, RMS, L2_CLAMP, L2_ADD:
        for width in (forward, backward, split) if rule in (LAYER, RMS) else (forward, backward):
            x, flags = problem((5, 64 - (not aligned), width), 2, strided, dtype, mask)
            weight = empty(width, dtype=dtype) if affine and rule in (LAYER, RMS) else None
            if width != backward:
                row.normalize(x, flags, weight, weight if rule == LAYER else None, (2,), rule, 1e-5)
            if width != forward:
                row.gradients(x, x, flags, weight, (2,), rule, 1e-5, True, weight is not None)


def run_softmax(strided, dtype, mask, aligned, shrink, affine):
    forward, backward, split = widths(strided, dtype, mask, aligned, shrink)
    for width, log in itertools.product((forward, backward, split), (False, True)):
        x, flags = problem((5, 64 - (not aligned), width), 2, strided, dtype, mask)
        if width != backward:
            softmax.normalize(x, flags, 2, log)
        if width != forward:
            softmax.gradient(x, x, flags, 2, log)
    rows, weight = empty(*x.shape[:2], 1), empty(split) if affine else None
    softmax.reduce(x, flags, 2, weight, True)
    softmax.subtract(x, flags, 2, rows, rows)
    softmax.distribute(x, flags, 2, rows, rows, rows, weight, x)


def run_the_rest():
    """Running statistics, each shape of a merge, common rows, and line numbers of 64 bits."""
    for dtype, width in (F32, 4096), (BF16, 4096), (BF16, 2048), (BF16, 768):
        x = empty(8, width, dtype=dtype)
        row.normalize(x, None, x[0], x[0], (1,), LAYER, 1e-5)
        row.gradients(x, x, None, x[0], (1,), LAYER, 1e-5, True, True)
    for dtype, momentum in (F32, 0.1), (BF16, None), (torch.float64, 0.1):
        running = Running(*empty(2, 8, dtype=dtype), momentum, empty(dtype=torch.int64))
        channel.track(empty(8, 4, dtype=torch.float64), running)
    for channels in 8, 2048, 16384:
        x = empty(8, channels, 64)
        channel.grad_sums(x, x, None, channel.moments(x, None, None, 1e-5), None)
        softmax.reduce(empty(channels, 40_000), None, 1, None, True)
    x = empty(2**31, 128, dtype=BF16)
    row.gradients(x, x, empty(2**31, 1, dtype=torch.bool), x[0], (1,), LAYER, 1e-5, True, True)


def settings(target, thorough):
    """(dtype, mask, aligned, by how much the tiles are smaller than the largest, affine)."""
    if thorough:
        yield from itertools.product((F32, BF16, F16), MASKS, (True, False), (1,), (True,))
        yield from itertools.product((BF16,), MASKS, (True,), (2, 16), (True,))
        yield from itertools.product((F32,), MASKS, (False,), (64,), (False,))
        return
    if target != "80":  # sm_80 and sm_90 share these four, which halves the suite's longest test
        yield F16, "coarse", True, 4, True
        yield BF16, "fine", True, 1, True
    if target != "90":
        yield F32, "none", True, 1, True
        yield BF16, "coarse", False, 1, False


def data_loads(assembly):
    """The instructions that load tiles, found by the source line that each is labelled with."""
    lines, first = inspect.getsourcelines(tiles.read.fn)
    files = re.findall(r'\.file\s+(\d+)\s.*tiles\.py"', assembly)
    loads, reading, inline = set(), False, False
    for line in assembly.splitlines():
        if "inline asm" in line:  # inside it, Triton 3.8 counts on from the source line
            inline = "begin" in line
        elif not inline and (place := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line)):
            reading = place[1] in files and first <= int(place[2]) < first + len(lines)
        elif reading and (load := re.search(r"ld\.global\S*|(global|buffer)_load\S*", line)):
            loads.add(load[0])
    return sorted(loads)


def describe(compiled, arguments):
    facts = {"kernel": compiled.name, "shared": compiled.metadata.shared}
    facts["atomics"] = "tt.atomic" in compiled.asm["ttir"]
    if view := next((a for a in arguments if isinstance(a, tiles.View)), None):
        facts["view"] = {name: getattr(view, name).value for name in view._fields if name.isupper()}
        facts["float64"] = bool(re.search(r"[<x ]f64\b", compiled.asm["ttir"]))
        facts["loads"] = data_loads(compiled.asm.get("ptx") or compiled.asm["amdgcn"])
    if "cubin" not in compiled.asm:
        facts["spills"] = int(re.search(r"vgpr_spill_count:\s+(\d+)", compiled.asm["amdgcn"])[1])
        return facts
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    facts["spills"] = int(re.search(r"STACK:(\d+)", usage)[1])
    facts["registers"] = int(re.search(r"REG:(\d+)", usage)[1])
    return facts


@contextlib.contextmanager
def compiling_for(name, report):
    """Launches compile their kernel and run nothing. `report` gets the facts of each new one."""
    target = GPUTarget("cuda", int(name), 32) if name.isdigit() else GPUTarget("hip", name, 64)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    seen = set()

    def launcher(function, grid):
        def launch(*arguments, **options):
            compiled = function.warmup(*arguments, grid=grid, **options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                report(describe(compiled, arguments))

        return launch

    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.runtime.jit.JITFunction, "__getitem__", launcher),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        mock.patch.object(torch.version, "hip", None if name.isdigit() else "any"),
    ):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="80, 90, 100, gfx942, ...")
    parser.add_argument("--thorough", action="store_true")
    options, case = parser.parse_args(), {}
    with compiling_for(options.target, lambda facts: print(json.dumps(case | facts), flush=True)):
        run_the_rest()
        chosen = settings(options.target, options.thorough)
        for setting, strided in itertools.product(chosen, (False, True)):
            case.update(case=repr(setting), aligned=setting[2])
            for family in run_channel, run_row, run_softmax:
                family(strided, *setting)

        case.update(case="other sizes", aligned=True)
        for index, shape in enumerate([(16, 64, 4000), (1, 48, 2064), (7, 1, 3000)]):
            case.update(recompiled=index > 0)
            x, flags = problem(shape, 2, False, F16, "fine")
            channel.normalize(x, flags, None, None, shape[1], 1e-5)


if __name__ == "__main__":
    main()
