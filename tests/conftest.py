import gc
import importlib.util
import os
import sys
import zlib
from pathlib import Path

import pytest
import torch

import isonorm
from isonorm._kernels.cache import variants_of

pytest.register_assert_rewrite("tests.support")

# Here, `kernels` and `backend` take Triton and the fallback too. `--cuda` runs them on a GPU.
SHARED = {
    f"test_{name}.py"
    for name in [
        "accuracy",
        "derivatives",
        "fused_steps",
        "packed",
        "running_statistics",
        "moments",
        "causal",
        "huge",
        "layouts",
        "modules",
        "padding",
        "properties",
    ]
}
DEVICE_TESTS = Path(__file__).with_name("device")
HAS_TRITON = importlib.util.find_spec("triton") is not None

if importlib.util.find_spec("hypothesis"):  # `--cuda` runs in whatever environment it finds
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests past 2**31 elements")
    parser.addoption("--cuda", action="store_true", help="run the tests for a GPU, on one")
    parser.addoption("--stand-in", action="store_true", help="run tests/device, without a GPU")
    parser.addoption(
        "--thorough",
        action="store_true",
        help="also interpret Triton on large inputs, and compile more graphs and GPU variants",
    )


def pytest_configure(config):
    if config.getoption("--cuda"):
        if not (HAS_TRITON and torch.cuda.is_available()):
            raise pytest.UsageError("--cuda needs Triton, a CUDA build of torch, and a GPU.")
    elif HAS_TRITON:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, as it is imported


def pytest_ignore_collect(collection_path, config):
    cuda, stand_in = config.getoption("--cuda"), config.getoption("--stand-in")
    if collection_path.parent == DEVICE_TESTS:
        return not (cuda or stand_in) or None
    if (cuda or stand_in) and collection_path.suffix == ".py":
        is_for_cuda = collection_path.name in SHARED or collection_path.parent.name == "gpu"
        return not (cuda and is_for_cuda) or None
    return (collection_path.name in ("gpu", "triton") and not HAS_TRITON) or None


def pytest_generate_tests(metafunc):
    path = metafunc.definition.path
    names = ["cpu", "fallback", *["triton"] * HAS_TRITON] if path.name in SHARED else ["cpu"]
    if "kernels" in metafunc.fixturenames:
        names = ["triton"] if path.parent.name == "gpu" else names
        metafunc.parametrize("kernels", names, indirect=True)
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", [*names, "reference"], indirect=True)


def pytest_collection_modifyitems(config, items):
    cuda = config.getoption("--cuda")

    def is_wanted(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        name = parameters.get("kernels") or parameters.get("backend")
        is_float64 = item.get_closest_marker("float64") or parameters.get("dtype") is torch.float64
        if is_float64 and name in ("triton", "fallback"):
            return False
        if name == "fallback" and item.get_closest_marker("fused"):
            return False
        if name == "cpu" and item.get_closest_marker("compiles"):
            return config.getoption("--thorough")
        is_whole = cuda or config.getoption("--thorough") or name == "cpu"
        is_drawn = zlib.crc32(item.name.encode()) % (8 if name == "triton" else 4) == 0
        if item.get_closest_marker("sampled") and not (is_whole or is_drawn):
            return False
        if name != "triton":
            return not cuda or item.path.parent.name in ("gpu", "device")
        if item.get_closest_marker("huge"):
            return cuda
        return cuda or config.getoption("--thorough") or not item.get_closest_marker("large")

    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    """Compilers and Triton's interpreter allocate fast, and each collection would scan all this."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("runs only with --huge")
    is_thorough = item.config.getoption("--thorough") or item.config.getoption("--cuda")
    if item.get_closest_marker("slow") and not is_thorough:
        pytest.skip("runs only with --thorough")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux, for /proc and the GNU C library")
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs fork and mprotect, which Windows lacks")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _on_backend(request):
    with isonorm.use_backend(request.param):
        if request.param != "triton":
            yield request.param
            return
        from .support.interpreter import strict_interpreter

        with torch.device("cuda") if request.config.getoption("--cuda") else strict_interpreter():
            yield request.param


@pytest.fixture
def kernels(request):
    """Every call in the test runs on kernels, or raises."""
    yield from _on_backend(request)


@pytest.fixture
def backend(request):
    """As `kernels`, and once more on the reference."""
    yield from _on_backend(request)


@pytest.fixture
def tiny_cpu_cache(monkeypatch):
    """Every call counts as too large for the CPU's cache, and so stores past it."""
    monkeypatch.setattr("isonorm._kernels.cpu.plan._CACHE", 0)
    variants_of.cache_clear()
    yield
    variants_of.cache_clear()
