"""What is done to a kernel's source before Numba sees it.

- `a.flag` becomes its value, so Python drops the dead branches and Numba never compiles them.
- A loop over `fast_spans` becomes two: one for the whole spans, and one for the tail. LLVM does not
  split a loop by itself, and the tests for the tail would cost the loop a fifth of its speed.
- `range`, `//`, `%`, `min` and `max` become those of `integers`.
"""

import ast
import copy
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType

from . import integers, spans

# The globals that rewritten code gains.
_ADDED = {
    "_range": integers.between,
    "_min": integers.smaller,
    "_max": integers.larger,
    "_FloorDiv": integers.quotient,
    "_Mod": integers.remainder,
    "_whole_spans": spans.whole_spans,
    "_tail_span": spans.tail_span,
}


class _Rewriter(ast.NodeTransformer):
    def __init__(self, flags: dict[str, bool | str]) -> None:
        self.flags = flags

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        match node:
            case ast.Attribute(value=ast.Name(id="a"), attr=name) if name in self.flags:
                return ast.copy_location(ast.Constant(self.flags[name]), node)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """Python does not fold `"relu" == "gelu"` by itself."""
        match self.generic_visit(node):
            case ast.Compare(ast.Constant(left), [ast.Eq()], [ast.Constant(right)]):
                return ast.copy_location(ast.Constant(left == right), node)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in ("range", "min", "max"):
            node.id = f"_{node.id}"
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.FloorDiv | ast.Mod):
            return node
        function = ast.Name(f"_{type(node.op).__name__}", ast.Load())
        return ast.copy_location(ast.Call(function, [node.left, node.right], []), node)

    def visit_For(self, loop: ast.For) -> ast.AST | list[ast.For]:
        self.generic_visit(loop)
        match loop.iter:
            case ast.Call(func=ast.Name(id="fast_spans") as function):
                function.id = "_whole_spans"
                whole = copy.deepcopy(loop)
                function.id = "_tail_span"
                return [whole, loop]
        return loop


def rewritten(function: Callable[..., object], flags: dict[str, bool | str]) -> FunctionType:
    """A copy of a top-level function. Its loops over `fast_spans` must not `break`."""
    lines, first = inspect.getsourcelines(function)
    tree = _Rewriter(flags).visit(ast.increment_lineno(ast.parse("".join(lines)), first - 1))
    module = compile(ast.fix_missing_locations(tree), function.__code__.co_filename, "exec")
    (code,) = (constant for constant in module.co_consts if isinstance(constant, CodeType))
    return FunctionType(code, function.__globals__ | _ADDED)
