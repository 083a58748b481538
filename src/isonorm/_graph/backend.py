"""`torch.compile(model, backend="isonorm")`. torch finds it through the package's entry point."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from isonorm._core.errors import ArgumentError

from .dataflow import has_effect
from .own_calls import restore_own_calls
from .rewrite import fuse_norms


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Fuse the norms of a captured graph, and run it eagerly or through `options["backend"]`.

    The other options are that backend's.
    """
    others = dict(options or {})
    backend = others.pop("backend", None)
    if mode is not None or (others and backend is None):
        raise ArgumentError(
            f"the isonorm backend has no mode, and no option but the backend to run after it: got "
            f'{mode or others!r}. Pass options={{"backend": "inductor", ...}} for Inductor\'s.'
        )
    if backend == "isonorm":
        raise ArgumentError("the backend after isonorm must be another: got 'isonorm'. Omit it.")
    for part in _with_checkpointed(module):
        restore_own_calls(part.graph)
        for node in reversed(part.graph.nodes):  # a use that leads nowhere would prevent a fusion
            if not node.users and not has_effect(node):
                part.graph.erase_node(node)
        fuse_norms(part.graph)
        part.recompile()
    if backend is None:
        return module.forward
    # Dynamo captures the graph again, because it alone sees our calls as registered ops.
    return torch.compile(module.forward, backend=backend, options=others or None)


def _with_checkpointed(module: GraphModule) -> Iterator[GraphModule]:
    """Other subgraphs run under rules of their own, as the two of an `autograd.Function` do."""
    yield module
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            yield from _with_checkpointed(getattr(module, node.args[0].target))
