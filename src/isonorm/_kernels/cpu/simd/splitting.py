"""Compile each loop over spans twice: once for the whole spans, and once for the rest.

LLVM does not split a loop on a condition by itself. Left in, the careful paths cost the usual one
its registers and up to a fifth of its speed.
"""

import ast
import copy
import inspect
from types import CodeType, FunctionType
from typing import Any


class _Splitter(ast.NodeTransformer):
    def visit_For(self, loop: ast.For) -> Any:
        self.generic_visit(loop)
        match loop.iter:
            case ast.Call(func=ast.Name(id="spans")):
                loops: list[Any] = [copy.deepcopy(loop), loop]
                for part, whole in zip(loops, (True, False), strict=True):
                    part.iter.args.append(ast.copy_location(ast.Constant(whole), loop.iter))
                return loops
            case ast.Call(func=ast.Name(id="whole_spans")):
                loop.iter.args += [
                    ast.copy_location(ast.Constant(c), loop.iter) for c in (None, True)
                ]
        return loop


def split_loops(function: Any) -> Any:
    """A copy of a top-level function. Its loops over `spans` must not `break`."""
    code = function.__code__
    if {"spans", "whole_spans"} & set(code.co_names):
        lines, first = inspect.getsourcelines(function)
        tree = _Splitter().visit(ast.increment_lineno(ast.parse("".join(lines)), first - 1))
        module = compile(tree, code.co_filename, "exec")
        (code,) = (constant for constant in module.co_consts if isinstance(constant, CodeType))
    return FunctionType(code, function.__globals__)
