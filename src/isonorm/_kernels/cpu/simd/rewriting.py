"""What is done to a kernel's source before Numba sees it.

- `a.flag` becomes its value, so Python drops the dead branches and Numba never compiles them.
- A loop over `fast_spans` becomes two: one for the whole spans, and one for the tail. LLVM does not
  split a loop by itself, and the careful paths would cost the usual one a fifth of its speed.
- `range`, `//`, `%`, `min` and `max` become those of `integers`.
"""

import ast
import copy
import inspect
from types import CodeType, FunctionType
from typing import Any

from . import integers
from .lanes import ALL, TAIL, WHOLE

_REPLACED = {
    "range": "between",
    "min": "smaller",
    "max": "larger",
    ast.FloorDiv: "quotient",
    ast.Mod: "remainder",
}
_INTEGERS = {f"_{name}": getattr(integers, name) for name in _REPLACED.values()}


class _Rewriter(ast.NodeTransformer):
    def __init__(self, flags: dict[str, Any]) -> None:
        self.flags = flags

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        match node:
            case ast.Attribute(value=ast.Name(id="a"), attr=name) if name in self.flags:
                return ast.copy_location(ast.Constant(self.flags[name]), node)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        match self.generic_visit(node):
            case ast.Compare(ast.Constant(left), [ast.Eq()], [ast.Constant(right)]):
                return ast.copy_location(ast.Constant(left == right), node)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        return _call(node, type(node.op), [node.left, node.right])

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        name = getattr(node.func, "id", None)
        start = [ast.Constant(0)] if name == "range" and len(node.args) == 1 else []
        return _call(node, name, [*start, *node.args])

    def visit_For(self, loop: ast.For) -> Any:
        self.generic_visit(loop)
        match loop.iter:
            case ast.Call(func=ast.Name(id="fast_spans")):
                return [_with_arguments(copy.deepcopy(loop), WHOLE), _with_arguments(loop, TAIL)]
            case ast.Call(func=ast.Name(id="spans")):
                return _with_arguments(loop, ALL)
            case ast.Call(func=ast.Name(id="whole_spans")):
                return _with_arguments(loop, None, WHOLE)
        return loop


def _call(node: ast.expr, replaced: Any, args: list[Any]) -> ast.expr:
    if replaced not in _REPLACED:
        return node
    name = ast.Name(f"_{_REPLACED[replaced]}", ast.Load())
    return ast.copy_location(ast.Call(name, args, []), node)


def _with_arguments(loop: Any, *constants: Any) -> Any:
    loop.iter.args += map(ast.Constant, constants)
    return loop


def rewritten(function: Any, flags: dict[str, Any]) -> Any:
    """A copy of a top-level function. Its loops over `fast_spans` must not `break`."""
    lines, first = inspect.getsourcelines(function)
    tree = _Rewriter(flags).visit(ast.increment_lineno(ast.parse("".join(lines)), first - 1))
    module = compile(ast.fix_missing_locations(tree), function.__code__.co_filename, "exec")
    (code,) = (constant for constant in module.co_consts if isinstance(constant, CodeType))
    return FunctionType(code, function.__globals__ | _INTEGERS)
