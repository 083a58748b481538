"""Before their first use on a GPU, a family's kernels run a tiny case against the reference."""

import concurrent.futures
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core.spec import CHANNEL, RECORD, ROW, SOFTMAX, Operands, Spec
from isonorm._kernels.plan import plan_for


def fault_of(family: str, device: torch.device) -> str | None:
    """Why a family's Triton kernels cannot be trusted on this device, if they cannot."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return _faults.get((family, device))  # a graph must hold neither the check nor its wait
    if (family, device) not in _faults:
        # A new thread is free of whatever modes, hooks and transforms the caller is under.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            _faults[family, device] = pool.submit(difference, family, device, "triton").result()
    return _faults[family, device]


_faults: dict[tuple[str, torch.device], str | None] = {}


def difference(family: str, device: torch.device, backend: str) -> str | None:
    """How a backend departs from the reference, forward or backward, if it does."""
    try:
        for spec, operands in _cases(family):
            found = _on_kernels(spec, operands, device, backend)
            torch.testing.assert_close(found, _wanted(spec, operands), rtol=1e-4, atol=1e-4)
    except AssertionError as error:
        return f"its {family} kernels differ from the reference: {error}"
    except Exception as error:
        return f"its {family} kernels failed: {error!r}"
    return None


def _cases(family: str) -> Iterator[tuple[Spec, Operands]]:
    numbers = functools.partial(torch.arange, dtype=torch.float32)
    x = (numbers(2 * 4 * 24).view(2, 4, 24) ** 2).sin() + 3
    mask = numbers(24) < torch.tensor([24, 13]).view(2, 1, 1)
    if family == SOFTMAX:
        yield Spec(SOFTMAX, (2,)), Operands(x, mask)
    elif family == ROW:
        yield Spec(ROW, (2,), eps=0.1), Operands(x, None, None, numbers(24).cos(), numbers(24))
    else:
        for groups in None, 2:
            operands = Operands(x, mask, None, numbers(4).cos(), numbers(4))
            yield Spec(CHANNEL, groups=groups, eps=0.1), operands


def _wanted(spec: Spec, operands: Operands) -> list[Any]:
    leaves = {name: t.clone().requires_grad_() for name, t in _differentiable(operands).items()}
    y: Any = reference.compute(spec, operands._replace(**leaves)).out
    return [y.detach(), *torch.autograd.grad(y, list(leaves.values()), operands.x.cos())]


def _differentiable(operands: Operands) -> dict[str, Any]:
    names = ("x",) if operands.weight is None else ("x", "weight", "bias")
    return {name: getattr(operands, name) for name in names}


def _on_kernels(spec: Spec, operands: Operands, device: torch.device, backend: str) -> list[Tensor]:
    operands = Operands(*(None if t is None else t.to(device) for t in operands))  # type: ignore[arg-type]
    is_norm, grad = spec.family != SOFTMAX, operands.x.cos()
    forward = spec._replace(stages=spec.stages | RECORD * is_norm)
    y, table, *_ = plan_for(forward, operands, backend)(operands)
    spec = spec._replace(backward=True, parameter_grads=torch.float32 if is_norm else None)
    operands = operands._replace(
        x=operands.x if is_norm else y, bias=None, statistics=table, grad=grad
    )
    return [t.cpu() for t in (y, *plan_for(spec, operands, backend)(operands)) if t is not None]
