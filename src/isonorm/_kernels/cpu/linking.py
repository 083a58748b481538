"""A Numba pipeline that stops at LLVM's unoptimized code, to shorten the first call.

Numba optimizes every function twice and turns it into machine code, and does so again in each
caller. `compiler` does that once, for a whole kernel. These overrides are private to Numba. Where
one no longer applies, Numba does its usual work, and the kernel is the same.
"""

import contextlib
from types import FunctionType, SimpleNamespace

from numba.core import codegen, compiler
from numba.core.compiler_machinery import PassManager

# These serve arrays, closures, `with` blocks and other things that no kernel has.
_NEEDLESS_PASSES = {
    *("dead_branch_prune", "inline_closure_likes", "inline_overloads", "ir_legalization"),
    *("LiteralPropagation", "nopython_rewrites", "with_lifting"),
}


class _Library(getattr(codegen, "JITCodeLibrary", object)):  # type: ignore[misc]
    def _optimize_functions(self, module: object) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> SimpleNamespace:
        """Numba would register an environment with the machine code, of which there is none."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class Pipeline(compiler.Compiler):
    def compile_extra(self, function: FunctionType) -> compiler.CompileResult:
        with contextlib.suppress(AttributeError, TypeError):
            self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)

    def define_pipelines(self) -> list[PassManager]:
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            with contextlib.suppress(AttributeError, TypeError):
                kept = [step for step in pipeline.passes if step[0].name() not in _NEEDLESS_PASSES]
                pipeline.passes = kept
            pipeline.finalize()
        return pipelines
