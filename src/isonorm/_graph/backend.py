"""`torch.compile(model, backend="isonorm")`. torch finds it through the package's entry point."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from isonorm._core.errors import ArgumentError
from isonorm._internals.graphs import compiler_backend
from isonorm._internals.modes import lowering

from .call import fused_norm
from .dataflow import has_effect
from .own_calls import restore_own_calls
from .rewrite import fuse_norms


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    """Fuse the norms of a captured graph, and run it eagerly or through `options["backend"]`."""
    next_backend = _next_backend(dict(options or {}), mode)
    for part in _with_checkpointed(module):
        graph = part.graph
        restore_own_calls(graph)
        for node in reversed(graph.nodes):  # a use that leads nowhere would prevent a fusion
            if not node.users and not has_effect(node):
                graph.erase_node(node)
        fuse_norms(graph)
        for node in graph.nodes:
            if next_backend is not None and node.target is fused_norm:
                node.target = lowered_norm
        part.recompile()
    return module.forward if next_backend is None else next_backend(module, example_inputs)


def lowered_norm(*args: Any, **kwargs: Any) -> object:
    """`fused_norm` for the next backend to trace. It sees our registered op, not the reference."""
    previous, lowering.active = lowering.active, True
    try:
        return fused_norm(*args, **kwargs)
    finally:
        lowering.active = previous


def _next_backend(options: dict[str, object], mode: str | None) -> Callable[..., Any] | None:
    name = options.pop("backend", None)
    if mode is not None or options:
        raise ArgumentError(
            f'the isonorm backend has no mode, and no option but "backend": got '
            f"{mode or options!r}. Set Inductor's own in torch._inductor.config."
        )
    if name is None:
        return None
    others = [other for other in torch.compiler.list_backends(()) if other != "isonorm"]
    if not callable(name) and name not in others:
        raise ArgumentError(
            f'options["backend"] must be another backend of torch.compile: got {name!r}. '
            'Use "inductor", or leave it out to run the graph eagerly.'
        )
    return compiler_backend(name)


def _with_checkpointed(module: GraphModule) -> Iterator[GraphModule]:
    """The module and its checkpointed subgraphs. Others, such as a `Function`'s, stay unfused."""
    yield module
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            yield from _with_checkpointed(getattr(module, node.args[0].target))
