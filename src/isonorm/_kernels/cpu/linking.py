"""A Numba pipeline for helpers, which are only ever linked into a kernel.

Numba optimizes every function and turns it into machine code, and does so again in each caller.
Leaving both to the kernel shortens the first call by most of a second.
"""

from types import SimpleNamespace
from typing import Any

from numba.core import codegen, compiler, types


class _Library(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        """Numba would register an environment with the machine code, of which there is none."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class LinkOnly(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def ignore_literals(dispatcher: Any) -> Any:
    """Numba would compile a helper again for each constant that it is called with."""
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(types.unliteral, args)), kws)
    return dispatcher
