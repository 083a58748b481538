"""These tests run on a GPU with `--cuda`, and on the stand-in with `--stand-in`."""

import contextlib
import warnings
from pathlib import Path

import pytest
import torch

# Collecting its doctests would import it, and it would then take CUDA's place as the accelerator.
collect_ignore = ["stand_in.py"]


def stand_in_of(config):
    """The module, if the tests run on its device."""
    if not config.getoption("--stand-in"):
        return None
    from . import stand_in

    return stand_in


@pytest.fixture(autouse=True)
def device(request):
    stand_in = stand_in_of(request.config)
    if stand_in is None:
        assert torch.accelerator.current_accelerator().type == "cuda"
        with warnings.catch_warnings():  # a failed self-check must not pass as a slower way
            warnings.filterwarnings("error", "isonorm (runs|takes)")
            yield torch.device("cuda", torch.cuda.current_device())
        return
    stand_in.failed_assertions.value = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "isonorm takes")
        warnings.filterwarnings("ignore", "isonorm runs")
        yield torch.device(stand_in.NAME, 0)
    assert not stand_in.failed_assertions.value, "on CUDA, this would have ended the process"


@pytest.fixture
def stand_in(request):
    """For what only the stand-in can show."""
    return stand_in_of(request.config) or pytest.skip("runs only on the stand-in")


@pytest.fixture
def mps(stand_in, device):
    with stand_in.as_mps():
        yield device


@contextlib.contextmanager
def counting_cuda_waits():
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found = [w for w in caught if "called a synchronizing" in str(w.message)]
    waits += [f"{Path(w.filename).name}:{w.lineno}" for w in found]


@pytest.fixture
def waits_in(request):
    """`waits_in(run)` lists where the host waits for the device in `run()`."""
    stand_in = stand_in_of(request.config)

    def waits_in(run):
        with stand_in.counting_waits() if stand_in else counting_cuda_waits() as waits:
            run()
        return waits

    return waits_in
