"""Numba pipelines that leave out what these kernels do not need, to shorten the first call.

Numba optimizes every function twice and turns it into machine code, and does so again in each
caller. Here a helper is only ever linked into a kernel, which is optimized once.
"""

from types import SimpleNamespace
from typing import Any

from numba.core import codegen, compiler, types

# These serve arrays, closures and `with` blocks.
_NEEDLESS_PASSES = {"inline_closure_likes", "inline_overloads", "nopython_rewrites", "with_lifting"}


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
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


class KernelPipeline(compiler.Compiler):
    library_type: type = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        library = self.library_type(self.state.targetctx.codegen(), function.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [p for p in pipeline.passes if p[0].name() not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]


class HelperPipeline(KernelPipeline):
    library_type = _HelperLibrary


def ignore_literals(dispatcher: Any) -> Any:
    """Numba would compile a helper again for each constant that it is called with."""
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(types.unliteral, args)), kws)
    return dispatcher
