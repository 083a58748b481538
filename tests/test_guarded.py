"""Random calls give no wrong value, and touch no byte outside their buffers.

`make test-long` draws many more. A stray access ends the process, in the test that names its seed.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import isonorm
from isonorm import distributed, functional

from .support.guards import SIDES, guarded
from .support.inputs import threads
from .support.norms import BY_NAME, NORMS, each
from .support.oracle import BOUNDS, assert_within, check
from .support.packing import mask_for, packed
from .support.random_cases import Case
from .support.ranks import leaf, on_ranks
from .support.steps import CALLS, check_steps, operands_for

pytestmark = pytest.mark.posix
QUICK, SEEDS = (int(os.environ.get("SEEDS", default)) for default in (5, 16))
each_seed = pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(SEEDS)]
)

SHARDED_LOG_SOFTMAX = BY_NAME["log-softmax"]._replace(
    name="sharded-log-softmax",
    call=lambda x, w, b, m: distributed.sharded_log_softmax(x, 1, mask=m),
    rows=BY_NAME["l2"].rows,
)
SYNCED = {
    "batch": lambda x, w, b, m: distributed.sync_batch_norm(x, None, None, w, b, True, mask=m),
    "instance": lambda x, w, b, m: distributed.sync_group_norm(x, x.shape[1], w, b, mask=m),
    "group": lambda x, w, b, m: distributed.sync_group_norm(x, 2, w, b, mask=m),
}


def run_guarded(case, function, *args, **kwargs):
    with isonorm.use_backend("cpu"), threads(case.threads), guarded(case.random.sample(SIDES, 2)):
        return function(*args, **kwargs)


def check_random_call(norm, seed):
    case = Case(norm.name, seed)
    shape = case.shape(norm.rows)
    x, grad, mask = case.input(shape), case.values(shape), case.mask(shape)
    if mask is not None:
        grad.masked_fill_(~mask, torch.nan)
    run_guarded(case, check, norm, x, mask, grad=grad, parameters=case.parameters(norm, x))


@each([*NORMS, SHARDED_LOG_SOFTMAX])
@each_seed
def test_norms(norm, seed):
    check_random_call(norm, seed)


@pytest.mark.parametrize("name", ["instance", "group", "softmax", "log-softmax"])
@each_seed
def test_packed_batches(name, seed):
    case = Case(name, seed)
    channels = case.pick([2, 6, 16, 34, 130])
    longest = int(case.elements) // channels + 1
    lengths = [
        case.pick([0, 1, 3, case.random.randint(0, longest)]) for _ in range(case.pick([1, 4, 9]))
    ]
    if not any(lengths):  # no kernel would run
        lengths[-1] = longest
    mask, norm = mask_for(lengths), packed(BY_NAME[name], lengths, case.pick([0, 1, 40]))
    run_guarded(case, check, norm, torch.randn(len(lengths), channels, mask.shape[-1]) + 50, mask)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@each_seed
def test_fused_steps(name, seed):
    case = Case(name, seed)
    shape = case.shape(BY_NAME[name.removeprefix("eval-")].rows)
    shape = tuple(max(size, 4) for size in shape)  # a gradient through two values is all rounding
    extents = {step: case.pick(["whole", "sample"]) for step in ("scale", "shift")}
    extents |= {"residual": "whole", "gate": "whole"}
    operands = operands_for(name, torch.randn(shape), extents)
    operands = {key: case.stored(t) for key, t in operands.items()}
    options = {"activation": "silu", "return_residual": case.pick([True, False])}
    run_guarded(case, check_steps, name, operands, case.mask(shape), **options)


@on_ranks(2)
@each_seed
def test_synced_norms(rank, size, seed):
    """Both ranks draw the same data, so its statistics are those of either half."""
    name = list(SYNCED)[seed % len(SYNCED)]
    check_random_call(BY_NAME[name]._replace(call=SYNCED[name]), seed)


@each_seed
def test_sharded_cross_entropy(seed):
    case = Case("cross entropy", seed)
    shape = case.shape(SHARDED_LOG_SOFTMAX.rows)
    x, rows = case.input(shape).requires_grad_(), (shape[0], *shape[2:])
    target = case.stored(torch.randint(shape[1], rows).masked_fill(torch.rand(rows) < 0.2, -100))
    weight = case.stored(case.pick([None, torch.rand(shape[1]) / 2 + 0.5]))
    options = dict(reduction="none", label_smoothing=case.pick([0.0, 0.1]))
    grad, wide = case.values(rows), leaf(x.contiguous(), torch.float64)

    def step(function, x, weight):
        losses = function(x, target, weight=weight, **options)
        return losses.detach(), *torch.autograd.grad(losses, x, grad.to(x.dtype))

    losses, dx = run_guarded(case, step, distributed.sharded_cross_entropy, x, weight)
    wanted, wanted_dx = step(F.cross_entropy, wide, None if weight is None else weight.double())
    assert_within("a loss", losses, wanted, wanted.abs().clamp_min(1), BOUNDS[x.dtype][0])
    assert_within("the gradient", dx, wanted_dx, grad.double().abs()[:, None], BOUNDS[x.dtype][1])


@each_seed
def test_running_statistics_and_eval_mode(seed):
    case = Case("running statistics", seed)
    norm = case.pick([BY_NAME["batch"], BY_NAME["instance"]])
    function, shape = getattr(functional, f"{norm.name}_norm"), case.shape(norm.rows)
    x, grad, mask = case.values(shape, mean=2.0), case.values(shape), case.mask(shape)
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, var, weight, bias = (case.stored(torch.rand(shape[1], dtype=dtype) + 1) for _ in range(4))
    wide = [t.to(torch.float64, copy=True) for t in (x, grad, mean, var, weight, bias)]

    def train_then_evaluate(x, grad, mean, var, weight, bias):
        function(x, mean, var, weight, bias, True, 0.5, mask=mask)
        y = function(x.requires_grad_(), mean, var, weight, bias, False, mask=mask)
        return mean, var, y.detach(), *torch.autograd.grad(y, x, grad)

    results = run_guarded(case, train_then_evaluate, x, grad, mean, var, weight, bias)
    with isonorm.use_backend("reference"):
        references = train_then_evaluate(*wide)
    for name, got, wanted in zip(["mean", "var", "y", "dx"], results, references, strict=True):
        assert_within(name, got, wanted, wanted.abs().clamp_min(1), BOUNDS[got.dtype][0])


OVERRUNS = """
import os, resource, torch, isonorm
from tests.support import guards

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
launcher, x = guards.launcher, torch.randn(3, 37)
isonorm.functional.softmax(x, 1)

def run(side, shift):
    def moved(t):
        return t.as_strided(t.shape, t.stride(), t.storage_offset() + shift)

    def shifted(*program):
        launch = launcher(*program)
        return lambda tensors: launch([moved(t) if t.shape == x.shape else t for t in tensors])

    if not os.fork():
        with guards.guarded([side]):
            guards.launcher = shifted
            isonorm.functional.softmax(x, 1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])

print(run("before", -1), run("after", 1), run("before", 1), run("after", -1))
"""


def test_the_guards_catch_a_kernel_that_is_off_by_one_element():
    result = subprocess.run(
        [sys.executable, "-c", OVERRUNS], cwd=Path(__file__).parents[1], capture_output=True
    )
    codes = list(map(int, result.stdout.split()))
    assert codes == [-signal.SIGSEGV, -signal.SIGSEGV, 0, 0], result.stderr
