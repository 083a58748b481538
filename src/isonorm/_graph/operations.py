"""The operations that norms are written with, whichever way torch lets one spell them."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from isonorm._internals.graphs import TORCH_MODULES, hint
from isonorm._internals.tensors import is_plain_example

from .call import fused_norm

PYTHON_MODULES = ("_operator", "builtins", "math")
_UPDATES = (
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
NORMS = ("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm")


class Operation(NamedTuple):
    """A call in one spelling. `args` are nodes or constants, in the order of `_PARSERS`."""

    kind: str
    args: tuple[Any, ...]


def example(node: Any) -> Any:
    """What a node computed while it was traced. A constant is its own example."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    """Whether it is a dense floating-point tensor, of no subclass."""
    value = example(node)
    return is_plain_example(value) and value.is_floating_point()


def is_number(node: Any) -> bool:
    return isinstance(example(node), int | float | torch.SymInt | torch.SymFloat)


def constant(node: Any) -> Any:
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
    return f"{name[1:]}_" if name.startswith("i") and name[1:] in _UPDATES else name


def is_in_place(node: Node) -> bool:
    """Whether a call of torch's writes to its first argument."""
    name = name_of(node) or ""
    if name.endswith("_") or name in ("setitem", "delitem", "setattr"):
        return True
    arguments = dict(node.kwargs)
    if inspect.isfunction(node.target):
        arguments.update(zip(node.target.__code__.co_varnames, node.args, strict=False))
    return bool(arguments.get("inplace"))


def operation_of(node: Any) -> Operation | None:
    """What a node computes, in place or not. None if no norm is written with it."""
    if not isinstance(node, Node) or not node.op.startswith("call_"):
        return None
    if node.target is fused_norm:
        return _own_call(node)
    name = (name_of(node) or "").removesuffix("_")
    name = _SYNONYMS.get(name, name)
    if name in NORMS[:2] and node.target.__module__ != "torch.nn.functional":
        return None  # `torch.batch_norm` orders its arguments differently
    kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(k, k): v for k, v in node.kwargs.items()}
    try:
        found = _PARSERS[name](*node.args, **kwargs) if name in _PARSERS else None
    except TypeError:  # an argument that changes the meaning, such as `alpha` or `out`
        return None
    return found and Operation(found[0], found[1:])


def _own_call(node: Node) -> Operation:
    """With the arguments that tell what it writes to. `matching` reads the others."""
    get = node.kwargs.get
    first = map(get, ("input", "weight", "bias", "eps", "running_mean", "running_var"))
    return Operation(str(node.args[0]), (*first, get("training", True), get("momentum")))


def is_cast(node: Node, source: Any) -> bool:
    """Whether `node`, made by a "cast" of `source`, keeps it floating and on its device."""
    if not (is_tensor(node) and is_tensor(source)):
        return False
    return bool(example(node).device == example(source).device)


def _reduction(kind: str) -> Callable[..., Any]:
    def parse(input: Any, dim: Any, keepdim: Any = False, *, dtype: Any = None) -> Any:
        return (kind, input, dim) if keepdim is True else None

    return parse


def _variance(kind: str) -> Callable[..., Any]:
    def parse(
        input: Any, dim: Any, unbiased: Any = True, keepdim: Any = False, *, correction: Any = None
    ) -> Any:
        is_biased = constant(unbiased if correction is None else correction) == 0
        return (kind, input, dim) if keepdim is True and is_biased else None

    return parse


def _activation(name: str) -> Callable[..., Any]:
    return lambda input, inplace=False: ("activation", input, name)


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    slope = constant(negative_slope)
    return None if slope is None else ("activation", input, ("leaky_relu", float(slope)))


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Any:
    is_relu6 = (constant(min_val), constant(max_val)) == (0, 6)
    return ("activation", input, "relu6") if is_relu6 else None


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Any:
    return ("cast", input) if training is False or constant(p) == 0 else None


def _index(input: Any, index: Any) -> Any:
    if not isinstance(example(input), Tensor):
        return "element", input, index
    parts = index if isinstance(index, tuple) else (index,)
    adds_dims = all(part is None or part is Ellipsis or part == slice(None) for part in parts)
    return ("reshape", input) if adds_dims else None


def _reshape(input: Any, *sizes: Any, **options: Any) -> Any:
    reinterprets = any(isinstance(example(s), torch.dtype) for s in (*sizes, *options.values()))
    return None if reinterprets else ("reshape", input)


def _channel_norm(kind: str, uses_input: bool) -> Callable[..., Any]:
    def parse(
        input: Any,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Any = None,
        bias: Any = None,
        training: Any = uses_input,
        momentum: Any = 0.1,
        eps: Any = 1e-5,
        *,
        use_input_stats: Any = None,
    ) -> Any:
        training = training if use_input_stats is None else use_input_stats
        return kind, input, weight, bias, eps, running_mean, running_var, training, momentum

    return parse


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, _: Any = 0
) -> Any:
    return "group_norm", input, weight, bias, eps, num_groups


def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return "layer_norm", input, weight, bias, eps, normalized_shape


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return "rms_norm", input, weight, None, eps, normalized_shape


# From a call's arguments to (kind, *args). A "cast" may also leave the dtype as it is.
_PARSERS: dict[str, Callable[..., Any]] = {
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
    **{name: _reduction(name) for name in ("mean", "sum")},
    **{name: _variance(name) for name in ("var", "var_mean")},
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
    **{n: _activation(n) for n in ("relu", "relu6", "silu", "hardswish", "sigmoid", "tanh")},
    "gelu": lambda input, approximate="none": (
        ("activation", input, "gelu" if approximate == "none" else "gelu_tanh")
    ),
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    **dict.fromkeys(
        ["elu", "selu", "celu", "mish", "softplus", "hardsigmoid", "prelu"],
        lambda input, *args, **options: ("unfused activation", input),
    ),
    "batch_norm": _channel_norm("batch_norm", False),
    "instance_norm": _channel_norm("instance_norm", True),
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
