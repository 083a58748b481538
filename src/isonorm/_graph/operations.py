"""The operations that norms are written with, whichever way torch lets one spell them."""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.fx.node import Argument, Node

from isonorm import functional
from isonorm._internals.graphs import TORCH_MODULES, hint
from isonorm._internals.tensors import is_plain_example

from .call import fused_norm

PYTHON_MODULES = ("_operator", "builtins", "math")
_AUGMENTED_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift", "concat"),
)
_SYNONYMS = {
    **dict.fromkeys(["truediv", "true_divide", "divide"], "div"),
    "rtruediv": "rdiv",
    "radd": "add",
    "rmul": "mul",
    "multiply": "mul",
    "subtract": "sub",
}
_ACTIVATIONS = ("relu", "relu6", "silu", "hardswish", "sigmoid", "tanh")
VIEWS = ("cast", "reshape")  # the kinds of operation that may return an alias of their input
RUNNING = ("running_mean", "running_var")
TRACKING_NORMS = ("batch_norm", "instance_norm")  # these may update running statistics
ROW_NORMS = ("layer_norm", "rms_norm")
NORMS = (*TRACKING_NORMS, "group_norm", *ROW_NORMS)


class Operation(NamedTuple):
    """A call in one spelling. Its arguments are nodes or constants."""

    kind: str
    args: tuple[Any, ...] = ()  # in the order that `_PARSERS` gives
    options: Mapping[str, Any] = {}  # a norm has these instead, named as in `functional`


UNKNOWN = Operation("unknown")  # no norm is written with it
_Parsed: TypeAlias = tuple[str, *tuple[Argument, ...]] | None  # an operation's kind and args


def example(node: Argument) -> Any:
    """What a node computed while it was traced. A constant is its own example."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Argument) -> TypeGuard[Node]:
    """Whether it is a dense floating-point tensor, of no subclass."""
    value = example(node)
    return is_plain_example(value) and value.is_floating_point()


def is_number(node: Argument) -> bool:
    return isinstance(example(node), int | float | torch.SymInt | torch.SymFloat)


def constant(node: Argument) -> float | None:
    """A number's value, or None. Dynamo guards a symbolic float that is read here."""
    value = example(node)
    if isinstance(value, torch.SymFloat) and hint(value) is not None:
        return float(value)
    return value if isinstance(value, int | float) else None


def name_of(node: Node) -> str | None:
    """The name of the method or of torch's function that a node calls. `+=` is `add_`."""
    if node.op == "call_method":
        name = str(node.target)
    elif node.target is fused_norm:
        name = str(node.args[0])
    elif getattr(node.target, "__module__", None) in (*TORCH_MODULES, *PYTHON_MODULES):
        name = getattr(node.target, "__name__", "")
    else:
        return None
    if name.startswith("__") or node.target in (operator.and_, operator.or_, operator.not_):
        name = name.strip("_")
    return f"{name[1:]}_" if name.startswith("i") and name[1:] in _AUGMENTED_OPERATORS else name


def is_in_place(node: Node) -> bool:
    """Whether a call of torch's writes to its first argument."""
    name = name_of(node) or ""
    if name.endswith("_") or name in ("setitem", "delitem", "setattr"):
        return True
    arguments = dict(node.kwargs)
    if inspect.isfunction(node.target):
        arguments.update(zip(node.target.__code__.co_varnames, node.args, strict=False))
    return bool(arguments.get("inplace"))


def operation_of(node: Argument) -> Operation:
    """What a node computes, in place or not."""
    if not isinstance(node, Node) or not node.op.startswith("call_"):
        return UNKNOWN
    name = (name_of(node) or "").removesuffix("_")
    name = _SYNONYMS.get(name, name)
    kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(k, k): v for k, v in node.kwargs.items()}
    try:
        if name in NORMS:
            return _norm(name, node)
        parsed = _PARSERS[name](*node.args, **kwargs) if name in _PARSERS else None
    except TypeError:  # an argument that changes the meaning, such as `alpha` or `out`
        return UNKNOWN
    return Operation(parsed[0], parsed[1:]) if parsed else UNKNOWN


def _norm(name: str, node: Node) -> Operation:
    if node.target is fused_norm:
        return Operation(name, options=node.kwargs)
    if name in TRACKING_NORMS and node.target.__module__ != "torch.nn.functional":
        return UNKNOWN  # `torch.batch_norm` orders its arguments differently
    # Ours take torch's parameters first. `torch.layer_norm` and `group_norm` add a flag for cuDNN.
    parameters = inspect.signature(getattr(functional, name)).parameters.values()
    shared = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    kwargs = {key: value for key, value in node.kwargs.items() if key != "cudnn_enable"}
    bound = inspect.Signature(shared).bind(*node.args[: len(shared)], **kwargs)
    bound.apply_defaults()
    return Operation(name, options=bound.arguments)


def _reduction(
    kind: str, input: Node, dim: Argument, keepdim: bool = False, *, dtype: object = None
) -> _Parsed:
    return (kind, input, dim) if keepdim is True else None


def _variance(
    kind: str,
    input: Node,
    dim: Argument,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Argument = None,
) -> _Parsed:
    is_biased = constant(unbiased if correction is None else correction) == 0
    return (kind, input, dim) if keepdim is True and is_biased else None


def _activation(name: str, input: Node, inplace: bool = False) -> _Parsed:
    return "activation", input, name


def _leaky_relu(input: Node, negative_slope: Argument = 0.01, inplace: bool = False) -> _Parsed:
    slope = constant(negative_slope)
    return None if slope is None else ("activation", input, ("leaky_relu", float(slope)))


def _hardtanh(
    input: Node, min_val: Argument = -1.0, max_val: Argument = 1.0, inplace: bool = False
) -> _Parsed:
    is_relu6 = (constant(min_val), constant(max_val)) == (0, 6)
    return ("activation", input, "relu6") if is_relu6 else None


def _dropout(
    input: Node, p: Argument = 0.5, training: bool = True, inplace: bool = False
) -> _Parsed:
    return ("cast", input) if training is False or constant(p) == 0 else None


def _index(input: Node, index: Argument) -> _Parsed:
    if not isinstance(example(input), Tensor):
        return "element", input, index
    parts: tuple[object, ...] = index if isinstance(index, tuple) else (index,)
    adds_dims = all(part is None or part is Ellipsis or part == slice(None) for part in parts)
    return ("reshape", input) if adds_dims else None


def _reshape(input: Node, *sizes: Argument, **options: Argument) -> _Parsed:
    reinterprets = any(isinstance(example(s), torch.dtype) for s in (*sizes, *options.values()))
    return None if reinterprets else ("reshape", input)


# From a call's arguments to (kind, *args). A "cast" may also leave the dtype as it is.
_PARSERS: dict[str, Callable[..., _Parsed]] = {
    "add": lambda input, other: ("add", input, other),
    "sub": lambda input, other: ("sub", input, other),
    "rsub": lambda input, other: ("sub", other, input),
    "mul": lambda input, other: ("mul", input, other),
    "div": lambda input, other: ("div", input, other),
    "rdiv": lambda input, other: ("div", other, input),
    "pow": lambda input, exponent: ("pow", input, constant(exponent)),
    "square": lambda input: ("pow", input, 2),
    "sqrt": lambda input: ("pow", input, 0.5),
    "rsqrt": lambda input: ("pow", input, -0.5),
    "reciprocal": lambda input: ("pow", input, -1),
    **{name: partial(_reduction, name) for name in ("mean", "sum")},
    **{name: partial(_variance, name) for name in ("var", "var_mean")},
    **dict.fromkeys(
        ["to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"],
        lambda input, *args, **options: ("cast", input),
    ),
    **dict.fromkeys(["dropout", "dropout1d", "dropout2d", "dropout3d"], _dropout),
    **dict.fromkeys(["view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"], _reshape),
    **dict.fromkeys(["squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(
        ["permute", "transpose", "movedim", "moveaxis", "swapaxes"],
        lambda input, *args, **options: ("permute", input),
    ),
    "getitem": _index,
    **{name: partial(_activation, name) for name in _ACTIVATIONS},
    "gelu": lambda input, approximate="none": (
        ("activation", input, "gelu" if approximate == "none" else "gelu_tanh")
    ),
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    **dict.fromkeys(
        ["elu", "selu", "celu", "mish", "softplus", "hardsigmoid", "prelu"],
        lambda input, *args, **options: ("unfused activation", input),
    ),
}
