"""What `torch.compile` may trace, and symbolic sizes. None of this imports the compiler."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., object])
# Tell the compiler of a condition on sizes, which the graph then checks.
assume = torch._check


def evaluated_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the cost of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@evaluated_while_compiling
def exporting() -> bool:
    """`is_exporting`, hidden from Dynamo, which in torch 2.11 makes it True in compiled code."""
    return torch.compiler.is_exporting()


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without the cost of importing the compiler."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        is_traced = is_dynamo_compiling()
        return (torch.compiler.disable(function) if is_traced else function)(*args, **kwargs)

    return never_compiled_alone(call)  # type: ignore[return-value]


def never_compiled_alone(function: _Function) -> _Function:
    """The compiler may inline it. After a graph break it runs eagerly, with all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def example_size(size: int | torch.SymInt) -> int:
    """What a symbolic size is in the example, without fixing it to that."""
    return (size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)


def is_fixed(size: int | torch.SymInt) -> bool:
    """Whether a size is a plain number, or a symbol that a trace has fixed to one."""
    return not isinstance(size, torch.SymInt) or size.node.expr.is_number
