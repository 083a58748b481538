"""Sizes while a graph is traced, when the lengths have no values.

Note [Right by construction]
In eager mode a rule may look at every sample's size. In a graph `Size.each` is an `Expression` in
the lengths, which cannot be iterated or indexed. Code can learn about it only by asking whether it
is true, or equal to another. The answer is a guess, from the example and some made-up lengths, and
is recorded as an *assumption*. No graph runs on lengths that break one of its assumptions.

Two sizes that are not found equal are treated as independent, which is right for any lengths.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor, fx

from .errors import refuse

Formula: TypeAlias = Callable[..., Any]  # of numbers, and in a graph of SymInts or `Expression`s
Number: TypeAlias = int | float
_Value = TypeVar("_Value")
_MADE_UP = 10  # how many lengths are made up, beside the example's


class Expression:
    """A number for each sample: one of the graph's lengths, a constant, or an operation on others.

    Attributes:
        guesses: Its values for the example's padded size, and then for the made-up lengths.
        number: Its index in `lengths.all`.
    """

    def __init__(
        self,
        lengths: "Lengths",
        guesses: tuple[Number, ...],
        operation: Formula | None = None,
        operands: tuple["Expression | Number", ...] = (),
    ) -> None:
        self.lengths, self.guesses = lengths, guesses
        self.operation, self.operands, self.number = operation, operands, len(lengths.all)
        lengths.all.append(self)

    def __len__(self) -> int:
        return self.lengths.count

    def __getitem__(self, n: int) -> NoReturn:
        refuse("it needs each sample's size as a number")

    def __hash__(self) -> int:
        return hash(self.guesses)

    def __eq__(self, other: object) -> bool:
        if type(other) is not Expression or other.guesses != self.guesses:
            return False
        return self is other or bool(self.lengths.applied(operator.eq, self, other))

    def __bool__(self) -> bool:
        truth = bool(self.guesses[0])
        if self.operation is not _constant:
            self.lengths.assumptions[id(self)] = self, truth
        return truth

    def constant(self) -> Number | None:
        """Its value if that does not depend on the lengths, and otherwise None."""
        return self.guesses[0] if self == self.lengths.constant(self.guesses[0]) else None

    def evaluated(self, known: dict[int, _Value], apply: Callable[..., _Value]) -> _Value:
        """`known` has the lengths' values, by id. `apply(operation, *values)` computes the rest."""
        if id(self) not in known:
            values = [
                x.evaluated(known, apply) if type(x) is Expression else x for x in self.operands
            ]
            known[id(self)] = apply(self.operation, *values)
        return known[id(self)]


class Lengths:
    """The expressions of one graph. The same operation on the same operands is the same object."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.all: list[Expression] = []
        self.variables: list[Expression] = []
        self.assumptions: dict[int, tuple[Expression, bool]] = {}
        self._made: dict[tuple[object, ...], Expression] = {}

    def variable(self, example: int) -> Expression:
        step = len(self.variables) + 1
        guesses = example, *[example + step * 3**i + 2**i for i in range(_MADE_UP)]
        self.variables.append(Expression(self, guesses))
        return self.variables[-1]

    def constant(self, value: Number) -> Expression:
        return self.applied(_constant, self.variables[0], value)

    def applied(self, operation: Formula, *operands: Expression | Number) -> Expression:
        if operation is operator.pow:
            base, exponent = operands
            if isinstance(exponent, Expression):
                refuse("it raises a number to the power of a size")
            operands = base, float(exponent) if exponent < 0 else exponent
        key = operation, *[id(x) if type(x) is Expression else (type(x), x) for x in operands]
        if key not in self._made:
            columns = [
                x.guesses if type(x) is Expression else [x] * (_MADE_UP + 1) for x in operands
            ]
            self._made[key] = Expression(self, tuple(map(operation, *columns)), operation, operands)
        return self._made[key]

    def computed(self, formula: Formula, *operands: Expression | Number) -> Expression:
        if any(isinstance(x, torch.SymInt) for x in operands):
            refuse("it combines a sample's size with a dynamic size of a plain tensor")
        values = [
            x.guesses[0] if type(x) is Expression and x.operation is _constant else x
            for x in operands
        ]
        if formula in _ON_TENSORS and Expression in map(type, values):
            return self.applied(formula, *values)
        result = formula(*values)
        return result if type(result) is Expression else self.constant(result)

    @functools.cached_property
    def evaluate(self) -> Callable[..., list[Number]]:
        """Once tracing is over: Python code that computes `all` from one sample's lengths."""
        graph = fx.Graph()
        nodes = {id(x): graph.placeholder(f"length{k}") for k, x in enumerate(self.variables)}
        graph.output(
            [x.evaluated(nodes, lambda f, *args: graph.call_function(f, args)) for x in self.all]
        )
        return fx.GraphModule({}, graph).forward


def _constant(length: object, value: Number) -> Number:
    """It takes a length only so that, on tensors, the result has an entry per sample."""
    return value


def least(a: Any, b: Any) -> Any:
    """`min`, for use in a formula."""
    if type(a) is type(b) is int:
        return min(a, b)
    if Expression in (type(a), type(b)):
        return (a if type(a) is Expression else b).lengths.applied(least, a, b)
    return torch.sym_min(a, b)


def most(a: Any, b: Any) -> Any:
    """`max`, for use in a formula."""
    return -least(-a, -b)


def _wide(x: Tensor | Number) -> Tensor | Number:
    return x.double() if isinstance(x, Tensor) else x


# The operations that a tensor spells in another way. Floats have 64 bits, as Python's do.
_ON_TENSORS: dict[Formula | None, Formula] = {
    _constant: lambda x, value: torch.full_like(x, value, dtype=torch.tensor(value).dtype),
    least: lambda a, b: a.clamp(max=b) if isinstance(a, Tensor) else b.clamp(max=a),
    math.ceil: lambda x: x.ceil().long(),
    math.floor: lambda x: x.floor().long(),
    math.trunc: Tensor.long,
    float: Tensor.double,
    operator.eq: operator.eq,
    operator.ne: operator.ne,
    operator.truediv: lambda a, b: _wide(a) / _wide(b),
}


def on_tensors(operation: Formula, *operands: Tensor | Number) -> Tensor:
    if float in map(type, operands) and operation is not _constant:
        operands = tuple(map(_wide, operands))
    return _ON_TENSORS.get(operation, operation)(*operands)


def _method(operation: Formula, is_reflected: bool) -> Formula:
    def method(self: Expression, *others: Expression | Number) -> Expression:
        operands = (*others, self) if is_reflected else (self, *others)
        return self.lengths.applied(operation, *operands)

    return method


BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
for _name in (*BINARY, "lt", "le", "gt", "ge", "neg", "pos", "abs"):
    setattr(Expression, f"__{_name}__", _method(getattr(operator, f"__{_name}__"), False))
for _name in BINARY:
    setattr(Expression, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), True))
