"""Compile the kernels for a GPU that is not there: `python -m tests.gpu.ahead_of_time 90`.

The calls run on meta tensors, through Triton's own dispatch, with a driver that only names
the target. So each variant is exactly what a launch would compile. Prints a line of JSON for each.
"""

import argparse
import contextlib
import inspect
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from isonorm._core.statistics import CENTRED
from isonorm._kernels.triton import tiles

from .calls import run_all, run_smoke

SIZES = {"LINES", "COLUMNS", "ALIGN", "GROUP_SIZE", "ENTRIES", "RESULTS", "NEGATIVE_SLOPE"}


def data_loads(assembly):
    """The instructions that load tiles, found by the source line that each is labelled with."""
    lines, first = inspect.getsourcelines(tiles.load_tile.fn)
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


def flags_in(sizes):
    """The compile-time settings that choose code. The others are the sizes of tiles."""
    for name, value in sizes._asdict().items():
        if hasattr(value, "_asdict"):
            yield from flags_in(value)
        elif isinstance(value, tl.constexpr) and name not in SIZES:
            yield f"{name} {value.value}"


def describe(compiled, arguments):
    facts = {"kernel": compiled.name, "shared": compiled.metadata.shared}
    sizes, data = arguments[1:3]
    facts["flags"] = sorted(flags_in(sizes))
    facts["pointers"] = [f"{k} {x.dtype}" for k, x in data._asdict().items() if x is not None]
    facts["atomics"] = "tt.atomic" in compiled.asm["ttir"]
    if config := next((a for a in arguments if isinstance(a, tiles.Config)), None):
        facts["config"] = {
            name: str(getattr(config, name)) for name in config._fields if name.isupper()
        }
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
        if config and config.FULL and config.RULE == CENTRED:  # straight code, which runs once
            code = subprocess.check_output([command[0], "-sass", cubin.name], text=True)
            instructions = len(re.findall(r"/\*[0-9a-f]{4}\*/\s+(?!NOP)\S", code))
            elements = config.LINES.value * config.COLUMNS.value * len(config.PIECES)
            facts["per element"] = instructions * 32 * compiled.metadata.num_warps / elements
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
    parser.add_argument("--smoke", action="store_true", help="only what make gpu-smoke compiles")
    options, case = parser.parse_args(), {}
    with compiling_for(options.target, lambda facts: print(json.dumps(case | facts), flush=True)):
        if options.smoke:
            run_smoke()
        else:
            run_all(options.target, options.thorough, case)


if __name__ == "__main__":
    main()
