"""Run a test on every rank of a real gloo group. The processes are started once and reused."""

import atexit
import contextlib
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import filelock
import pytest
import torch
import torch.distributed as dist

from isonorm._kernels.cpu import disk

_INTERFACE = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)  # Windows has no fixed name
LOOPBACK = {"GLOO_SOCKET_IFNAME": _INTERFACE} if _INTERFACE else {}
EXACT = {"rtol": 1e-9, "atol": 1e-9}  # for float64
_TIMEOUT = 300  # only a hang takes this long


def _serve(connection, store, rank, size):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    gc.set_threshold(100_000)
    # The ranks share few cores and want a new kernel at once, so one compiles it and the rest load.
    disk.cached = filelock.FileLock(f"{store}.lock")(disk.cached)
    dist.init_process_group("gloo", init_method=Path(store).as_uri(), rank=rank, world_size=size)
    while True:
        module, name, parameters = connection.recv()
        torch.manual_seed(0)
        try:
            inspect.unwrap(getattr(importlib.import_module(module), name))(rank, size, **parameters)
            connection.send(None)
        except BaseException:  # pytest's own failures are no Exception
            connection.send(f"rank {rank} of {size}:\n{traceback.format_exc()}")


class _Pool:
    def __init__(self, size):
        context, self.folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, f"{self.folder.name}/store", rank, size)
            )
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def run(self, job, survivors):
        for connection in self.connections:
            connection.send(job)
        waiting = self.connections[:survivors]
        while waiting:
            ready = wait(waiting, _TIMEOUT)
            assert ready, "a rank hangs"
            if failure := ready[0].recv():
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_pools = {}


def run_on_ranks(size, body, last_rank_dies=False, **parameters):
    """Run the top-level function `body(rank, size, **parameters)`."""
    pool = _pools.pop(size, None) or _Pool(size)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(pool.close)  # after a failure, some ranks may still be waiting
        pool.run((body.__module__, body.__name__, parameters), size - last_rank_dies)
        if not last_rank_dies:
            _pools[size] = pool
            cleanup.pop_all()


def on_ranks(*sizes, last_rank_dies=False):
    """Decorate `test(rank, size, **parameters)`. Every rank starts from the same seed.

    Of a test that runs on two ranks, the cases on one rank and on three are sampled.
    """
    sampled = (1, 3) if 2 in sizes else ()
    cases = [pytest.param(n, marks=pytest.mark.sampled) if n in sampled else n for n in sizes]

    def decorate(body):
        @functools.wraps(body)
        def test(size, **parameters):
            run_on_ranks(size, body, last_rank_dies, **parameters)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return pytest.mark.parametrize("size", cases)(test)

    return decorate


@contextlib.contextmanager
def expect_collectives(count):
    """By the backend's own counter, so however they were issued. One rank sends nothing."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    yield
    issued = dist.group.WORLD._get_sequence_number_for_group() - before
    assert issued == (count if dist.get_world_size() > 1 else 0), f"{issued} collectives"


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def raises_alike(call, message):
    """With the same words on every rank."""
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert len(set(from_all(str(caught.value)))) == 1


def summed(tensor):
    return sum(from_all(tensor.detach()))


def uneven(total, size, empty=False):
    """Sizes that add up to `total`. With `empty`, rank 0 of several gets nothing."""
    sizes = [0 if empty else 1, total // 3][: size - 1]
    return [*sizes, total - sum(sizes)]


def leaf(tensor, dtype=None):
    return tensor.detach().to(dtype or tensor.dtype, copy=True).requires_grad_()


def assert_near(got, wanted, dtype=torch.float64):
    """Against one float64 process, to a few ulps of the largest value."""
    finite = wanted[wanted.isfinite()]
    scale = finite.abs().max().item() if len(finite) else 0.0
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-9) * max(scale, 1e-3)
    torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=tolerance)
