"""Before its first use on a GPU, a kernel runs a tiny case against the reference."""

import concurrent.futures
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core.devices import is_capturing
from isonorm._core.spec import CHANNEL, RECORD, ROW, SOFTMAX, Operands, Spec
from isonorm._kernels.plan import plan_for

_faults: dict[Hashable, str | None] = {}


def _fault_in(subject: str, check: Callable[[], None]) -> str | None:
    """What is wrong with `subject`, if its check raises."""

    def run() -> None:
        # The caller may be the device's autograd thread, which waits for this one.
        with torch.autograd.set_multithreading_enabled(False):
            check()

    # A new thread is free of whatever modes, hooks and transforms the caller is under.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(run).exception()
    if isinstance(error, torch.OutOfMemoryError):  # no fault of the kernel, so it is not cached
        raise error
    if isinstance(error, AssertionError):
        return f"{subject} differed from the reference: {error}"
    return None if error is None else f"{subject} failed: {error!r}"


def passes(subject: str, check: Callable[..., None], device: torch.device, *args: Hashable) -> bool:
    """Whether a fast path passes `check(device, *args)`, which runs once. If not, it warns."""
    key = check, device, *args
    if key not in _faults and not is_capturing(device):
        _faults[key] = _fault_in(f"its {subject}", functools.partial(check, device, *args))
        if _faults[key] is not None:
            message = f"isonorm takes a slower way on {device}, because {_faults[key]}"
            warnings.warn(message, stacklevel=2)
    return _faults.get(key) is None


def noise(*shape: int, phase: int = 0) -> Tensor:
    """Values in [-1, 1], without a draw from the user's random numbers."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return (steps.square() + phase).sin().float().view(shape)


def assert_near(found: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Within a few roundings of `dtype`: relative to the largest value, and to each value."""
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    for x, exact in zip(found, wanted, strict=True):
        x, exact = x.cpu().double(), exact.double()
        torch.testing.assert_close(x, exact, rtol=0, atol=tolerance * exact.abs().max().item())
        torch.testing.assert_close(x, exact, rtol=tolerance, atol=tolerance)


def fault_of(family: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a family's Triton kernels cannot be trusted on this device, if they cannot."""
    key = family, device, dtype
    if key not in _faults and not is_capturing(device):  # a CUDA graph's capture cannot sync
        _faults[key] = difference(*key, "triton")
    return _faults.get(key)


def difference(family: str, device: torch.device, dtype: torch.dtype, backend: str) -> str | None:
    """How a backend departs from the reference, forward or backward, if it does."""

    def check() -> None:
        for spec, operands in _cases(family, dtype):
            wanted = _wanted(spec, operands)
            for _ in range(2):  # only a plan's first call goes through Triton's own launcher
                assert_near(_on_kernels(spec, operands, device, backend), wanted, dtype)

    return _fault_in(f"its {family} kernels for {dtype}", check)


def _cases(family: str, dtype: torch.dtype) -> Iterator[tuple[Spec, Operands]]:
    x = (noise(2, 4, 24) + 3).to(dtype)
    mask = torch.arange(24, device="cpu") < torch.tensor([[[24]], [[13]]], device="cpu")
    if family == SOFTMAX:
        yield Spec(SOFTMAX, (2,)), Operands(x, mask)
    elif family == ROW:
        yield Spec(ROW, (2,), eps=0.1), Operands(x, None, None, *noise(2, 24, phase=1))
    else:
        for groups in None, 2:
            yield (
                Spec(CHANNEL, groups=groups, eps=0.1),
                Operands(x, mask, None, *noise(2, 4, phase=1)),
            )


def _wanted(spec: Spec, operands: Operands) -> list[Tensor]:
    names = ("x",) if operands.weight is None else ("x", "weight", "bias")
    leaves = {name: getattr(operands, name).double().requires_grad_() for name in names}
    y: Any = reference.compute(spec, operands._replace(**leaves)).out
    return [y.detach(), *torch.autograd.grad(y, list(leaves.values()), _grad(operands.x).double())]


def _grad(x: Tensor) -> Tensor:
    return noise(*x.shape, phase=2).to(x)


def _on_kernels(spec: Spec, operands: Operands, device: torch.device, backend: str) -> list[Tensor]:
    operands = Operands(*(None if t is None else t.to(device) for t in operands))  # type: ignore[arg-type]
    is_norm = spec.family != SOFTMAX
    forward = spec._replace(stages=spec.stages | RECORD * is_norm)
    y, table, *_ = plan_for(forward, operands, backend)(operands)
    spec = spec._replace(backward=True, parameter_grads=torch.float32 if is_norm else None)
    operands = operands._replace(
        x=operands.x if is_norm else y, bias=None, statistics=table, grad=_grad(y)
    )
    return [t for t in (y, *plan_for(spec, operands, backend)(operands)) if t is not None]
