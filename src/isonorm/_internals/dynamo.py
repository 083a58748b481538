"""The private hooks of torch's compiler. They are slow to import, so only compiled code does."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch._dynamo import exc
from torch._dynamo.source import GetItemSource, LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import TrackedFake  # type: ignore[attr-defined]
from torch.fx import GraphModule
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic
from torch.utils._sympy.printers import PythonPrinter

Backend: TypeAlias = Callable[[GraphModule, list[Any]], Callable[..., Any]]
_MOST_GRAPHS = 32  # for one class, whose layers may differ in their shapes
COMPILE_ERRORS = exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def current_backend() -> Backend:
    """What the user has passed to the `torch.compile` that is tracing, with its options."""
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # DDP's
    return getattr(backend, "_torchdynamo_orig_backend", backend)


def is_fullgraph() -> bool:
    return InstructionTranslator.current_tx().one_graph


@contextlib.contextmanager
def every_size_dynamic() -> Iterator[None]:
    """With `dynamic=True`: one graph, whose only symbols are sizes, each its own and maybe 1."""
    with (
        fx_config.patch(backed_size_oblivious=True, use_duck_shape=False),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(
            specialize_int=True,
            specialize_float=True,
            allow_rnn=True,
            optimize_ddp=False,
            recompile_limit=max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS),
            skip_nnmodule_hook_guards=False,
        ),
    ):
        yield


def compiled_by(backend: Backend, module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """Run the backend. With gradients, it may assume that sizes are not 1.

    Otherwise Inductor's backward would expect the example's strides.
    """
    needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in examples)
    with fx_config.patch(backed_size_oblivious=not needs_grad):  # type: ignore[attr-defined]
        return backend(module, examples)


def reason_for(error: BaseException) -> str:
    """The first line of a compiler's error, and the line of the model that it is about."""
    reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
    frames = getattr(error, "real_stack", None)
    return f"{reason} ({frames[-1].filename}:{frames[-1].lineno})" if frames else reason


def symbol_of(size: object) -> str:
    """The name of the symbol that a size is, or "" if it is a constant or a formula."""
    return str(size.node.expr) if type(size) is torch.SymInt and size.node.expr.is_Symbol else ""


def has_example(size: Any) -> bool:
    return size.node.hint is not None


def guards_on(
    sizes: Sequence[Any],
) -> tuple[Callable[[Mapping[str, int]], bool], set[str]]:
    """What the trace so far has assumed about these symbols, and all symbols that this involves."""
    env, symbols = sizes[0].node.shape_env, {size.node.expr for size in sizes}
    guards = [env.replace(guard.expr) for guard in env.guards]
    for symbol in symbols:
        bounds = env.var_to_range[symbol]
        guards += [symbol >= bounds.lower] * bounds.lower.is_Integer
        guards += [symbol <= bounds.upper] * bounds.upper.is_Integer
    guards = [guard for guard in guards if guard.free_symbols & symbols]
    source = " and ".join(["True", *[f"({PythonPrinter().doprint(guard)})" for guard in guards]])
    code, names = compile(source, "<guards>", "eval"), dict(SYMPY_INTERP)
    involved = {str(symbol) for guard in guards for symbol in guard.free_symbols}
    return lambda values: eval(code, names, values), involved


def examples_of(module: GraphModule) -> list[Any]:
    """The fake tensors and the symbols that a captured graph takes."""
    return [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]


def retraced(function: Callable[..., object], module: GraphModule) -> GraphModule:
    """The graph of a function of `module`'s inputs, for a backend to take in its place."""
    examples = examples_of(module)
    with next(x.fake_mode for x in examples if hasattr(x, "fake_mode")):
        result = make_fx(function, pre_dispatch=True)(*examples)
    result.graph.eliminate_dead_code()
    for node in result.graph.nodes:
        node.meta["example_value"] = node.meta.get("val")
    inputs = [own.graph.find_nodes(op="placeholder") for own in (module, result)]
    for old, new in zip(*inputs, strict=True):  # they tell parameters from other inputs
        new.meta = copy.copy(old.meta)
    result.recompile()
    return result


def as_input(module: GraphModule, size: Any, example: int, local: str, key: int) -> torch.SymInt:
    """Make a size that `module` reads from a tensor its last input, and return the symbol for it.

    Inductor often fails on sizes that have no example. Dynamo's guards find this one's value as
    `local[key]`, in the frame that it compiles.
    """
    graph, env, source = module.graph, size.node.shape_env, GetItemSource(LocalSource(local), key)
    symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC)
    value = env.create_symintnode(symbol, hint=example, source=source)
    InstructionTranslator.current_tx().output.tracked_fakes.append(TrackedFake(value, source, None))
    torch._check(value >= 2)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        new = graph.placeholder(f"{local}_{key}")
    new.meta["example_value"] = value
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.item.default):
        if symbol_of(node.meta["val"]) == symbol_of(size):
            node.replace_all_uses_with(new)
            graph.erase_node(node)
    graph.eliminate_dead_code()
    module.recompile()
    return value
