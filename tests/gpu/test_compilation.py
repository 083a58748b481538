"""Every kernel compiles for real GPUs, and what comes out is fit to run on them."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import isonorm

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("config.getoption('--cuda')", reason="the GPU compiles for itself"),
]


@functools.cache
def compiled_for(target, *options):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", target]
    command += options or ["--thorough"] * (target == "90")
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(params=["80", "90", "100", "gfx942"])
def variants(request):
    return compiled_for(request.param)


def test_no_kernel_is_left_out(variants):
    sources = "".join(
        path.read_text("utf-8") for path in Path(isonorm.__file__).parent.rglob("*.py")
    )
    names = {source.partition("(")[0] for source in sources.split("\n@kernel\ndef ")[1:]}
    assert {variant["kernel"] for variant in variants} == names


@pytest.mark.xfail(torch.__version__ < "2.12", reason="Triton 3.6 spills in a fused row backward")
def test_no_register_spills(variants):
    assert [variant for variant in variants if variant["spills"]] == []


def test_shared_memory_fits_any_gpu(variants):
    assert max(variant["shared"] for variant in variants) <= 48 * 1024


def test_aligned_data_is_loaded_16_bytes_at_a_time(variants):
    aligned = [variant for variant in variants if "config" in variant and variant.get("aligned")]
    assert aligned
    for variant in aligned:
        assert variant["loads"], variant
        assert all(load.endswith((".v4.b32", "dwordx4")) for load in variant["loads"]), variant


def test_no_atomics_and_no_float64_near_the_data(variants):
    assert [variant for variant in variants if variant["atomics"] or variant.get("float64")] == []


@pytest.mark.parametrize("width", [768, 4096])
def test_layer_norm_takes_few_instructions_per_element(width):
    variants = compiled_for("90")
    forward, backward = (
        variant["per element"]
        for variant in variants
        if variant["case"] == f"layer norm {width}" and "per element" in variant
    )
    assert forward <= 22
    assert backward <= 32


def test_the_smoke_test_reaches_everything_with_few_variants():
    """A variant compiles in about half a second of one core."""

    def reached(variants):
        return {fact for v in variants for fact in (v["kernel"], *v["flags"], *v["pointers"])}

    smoke = compiled_for("90", "--smoke")
    assert reached(compiled_for("90")) - reached(smoke) == set()
    assert len(smoke) <= 300


def test_sequences_of_any_length_compile_few_variants(variants):
    assert 0 < sum(variant["case"] == "sequences" for variant in variants) <= 12


def test_other_sizes_of_one_tile_do_not_recompile(variants):
    assert [variant for variant in variants if variant.get("recompiled")] == []
