"""The kernel cache, processes and threads, and hosts without vector extensions."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import isonorm
from isonorm import functional as F
from isonorm._kernels.cpu import disk

from .support.inputs import threads
from .support.layers import KINDS, step

SOFTMAX = """
import sys, torch, isonorm
torch.set_num_threads(2)
x = torch.randn(300, 301).to(getattr(torch, sys.argv[1]))
with isonorm.use_backend("cpu"):
    torch.testing.assert_close(isonorm.functional.softmax(x, 1), x.softmax(1))
"""


def start(program, *arguments, **variables):
    environment = (
        os.environ | {"NUMBA_DEBUG_CACHE": "1"} | {k: str(v) for k, v in variables.items()}
    )
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


@pytest.mark.slow
def test_processes_fill_one_cache_at_once_and_later_ones_load_it(tmp_path):
    for verb, dtypes in (
        ("saved", ["float32", "float64", "float32"]),
        ("loaded", ["float32", "float64"]),
    ):
        outputs = list(map(finish, [start(SOFTMAX, d, NUMBA_CACHE_DIR=tmp_path) for d in dtypes]))
        assert f"data {verb}" in outputs[1]
    assert not any("saved" in output for output in outputs)


def test_import_compiles_nothing_and_stays_light(tmp_path):
    program = """
import sys, numba.core.event as event
with event.install_recorder("numba:run_pass") as recorder:
    import isonorm
assert not recorder.buffer and "torch._dynamo" not in sys.modules
"""
    finish(start(program, NUMBA_CACHE_DIR=tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, without its cache."""
    source = Path(isonorm.__file__).parent
    return shutil.copytree(
        source, tmp_path / "isonorm", ignore=shutil.ignore_patterns("__pycache__")
    )


@pytest.mark.slow
def test_an_edit_recompiles_the_kernels_that_are_made_from_it(installed):
    variables = {"PYTHONPATH": installed.parent, "NUMBA_CACHE_DIR": installed.parent / "cache"}
    finish(start(SOFTMAX, "float32", **variables))
    for names, event in [
        (["_kernels/cpu/simd/vectors.py"], "data saved"),
        (["_kernels/cpu/tasks.py"], "data saved"),
        (["_kernels/cpu/norm_contiguous.py", "_kernels/cpu/softmax_strided.py"], "data loaded"),
    ]:
        for name in names:
            with (installed / name).open("a") as source:
                source.write("# edited\n")
        assert event in finish(start(SOFTMAX, "float32", **variables))
    assert len(list(variables["NUMBA_CACHE_DIR"].rglob("*.nbc"))) == 1


def test_constants_that_a_kernel_imports_count_as_its_source(monkeypatch):
    read, kernel = Path.read_text, "isonorm._kernels.cpu.norm_contiguous"
    before = disk.sources_of.__wrapped__(kernel)
    monkeypatch.setattr(
        Path,
        "read_text",
        lambda path, **kw: read(path, **kw) + "#" * (path.name == "statistics.py"),
    )
    assert disk.sources_of.__wrapped__(kernel) != before


@pytest.mark.slow
def test_a_damaged_cache_is_compiled_again(tmp_path):
    finish(start(SOFTMAX, "float32", NUMBA_CACHE_DIR=tmp_path / "good"))
    (good,) = (tmp_path / "good").rglob("*.nbc")
    code, processes = good.read_bytes(), []
    for name, content in ("cut", code[:-100]), ("zeros", code[:200].ljust(len(code), b"\0")):
        shutil.copytree(tmp_path / "good", tmp_path / name)
        (tmp_path / name / good.relative_to(tmp_path / "good")).write_bytes(content)
        processes.append(start(SOFTMAX, "float32", NUMBA_CACHE_DIR=tmp_path / name))
    assert all("data saved" in finish(process) for process in processes)


def test_the_reference_runs_where_numba_is_switched_off():
    program = """
import pytest, torch, isonorm
x = torch.randn(3, 8)
torch.testing.assert_close(isonorm.LayerNorm(8)(x), torch.layer_norm(x, [8]))
with isonorm.use_backend("cpu"), pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
    isonorm.LayerNorm(8)(x)
"""
    finish(start(program, NUMBA_DISABLE_JIT=1))


WITHOUT_HOOKS = """
import mmap, os, sys, torch, numba.core.codegen
vars(mmap).pop("MADV_HUGEPAGE", None), vars(os).pop("register_at_fork", None)
sys.modules.update(fcntl=None, resource=None)
del numba.core.codegen.JITCodeLibrary
import isonorm
for x in 2 * [torch.randn(1100, 1000), torch.randn(1000, 1100).T]:
    with isonorm.use_backend("cpu"):
        y = isonorm.functional.softmax(x.requires_grad_(), x.stride().index(1))
    wanted, grad = x.softmax(x.stride().index(1)), torch.randn_like(x)
    grads = (torch.autograd.grad(t, x, grad) for t in (y, wanted))
    torch.testing.assert_close(y, wanted), torch.testing.assert_close(*grads)
"""


def test_kernels_run_without_unix_calls_and_numbas_private_hooks(tmp_path):
    assert "data saved" in finish(start(WITHOUT_HOOKS, NUMBA_CACHE_DIR=tmp_path))


@pytest.mark.slow
def test_kernels_run_where_no_cache_can_be_written(installed):
    # A file in each directory's place stops root too, which permissions would not.
    for folder in [path.parent for path in installed.rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    nowhere = installed / "py.typed" / "cache"
    places = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], nowhere)
    assert "[cache]" not in finish(start(SOFTMAX, "float32", PYTHONPATH=installed.parent, **places))


@pytest.mark.slow
def test_one_thread_and_one_warning_without_torchs_pool():
    program = SOFTMAX.replace("x = ", "torch.__file__ = '/nowhere/torch/__init__.py'\nx = ")
    assert (
        finish(start(program + "isonorm.functional.softmax(x, 1)", "float32")).count(
            "on one thread"
        )
        == 1
    )


ROUNDING = """
import torch, isonorm
for dtype in torch.float16, torch.bfloat16:
    every = torch.arange(-2**15, 2**15).short().view(dtype)
    ties = every.float() * (1 + torch.finfo(dtype).eps / 2)
    bits = torch.randint(-2**31, 2**31, (2**16 + 3,)).int()
    bits[:2] = torch.tensor([-1, 2**31 - 1])  # NaN with a full payload
    wide = torch.cat([every.float(), ties, ties.nextafter(ties * 2), bits.view(torch.float32)])
    for x, bias in (every, torch.zeros(len(every))), (torch.zeros(len(wide), dtype=dtype), wide):
        with isonorm.use_backend("cpu"):
            mean, var = torch.zeros_like(bias), torch.ones_like(bias)
            y = isonorm.functional.batch_norm(x[None], mean, var, None, bias, eps=0.0)[0]
        torch.testing.assert_close(y, (x + bias).to(dtype), rtol=0, atol=0, equal_nan=True)
"""


@pytest.mark.parametrize(
    "variables",
    [{}, pytest.param({"NUMBA_CPU_NAME": "generic"}, marks=pytest.mark.slow)],
    ids=["host", "generic"],
)
def test_every_16_bit_value_converts_as_in_torch(variables):
    finish(start(ROUNDING, **variables))


def normalized(samples):
    with isonorm.use_backend("cpu"):
        return F.instance_norm(torch.stack(samples), lengths=[9000, 4000])


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers():
    clips = list(torch.randn(4, 8, 9000))
    with threads(2):  # so that the parent has used the thread pool
        wanted = [normalized(clips[:2]), normalized(clips[2:])]
        loader = DataLoader(
            clips, 2, num_workers=2, collate_fn=normalized, multiprocessing_context="fork"
        )
        torch.testing.assert_close(list(loader), wanted)


def test_python_threads_share_the_kernels():
    jobs = [(spec, spec.inputs(shape=(3000, 4, 7))) for spec in KINDS for _ in range(4)]

    def work(job):
        return step(job[0].build(), *job[1])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, jobs)), list(map(work, jobs)))


def test_a_cpu_without_lane_masks_sums_whole_vectors(tmp_path):
    """Before AVX-512, which lanes count is found in another way."""
    program = """
import torch, isonorm.distributed
x = torch.randn(1, 4, 20)
torch.testing.assert_close(isonorm.distributed.sharded_log_softmax(x, 1), x.log_softmax(1))
"""
    variables = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)
