"""Run a stand-in for a layer on random numbers, rewrite its trace, and compare the two."""

import contextlib
import itertools
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.fx import Graph

from isonorm._ops.routing import use_backend

from .call import fused_norm
from .guards import Guards, Profile
from .norm import Norm
from .operations import ROW_NORMS, UNKNOWN, VIEWS, example, is_tensor, operation_of
from .rewrite import fuse_norms
from .stand_in import Refusal, Summary, from_key, stand_in, summary
from .tracing import Recorder

ANY_SIZE = -1  # in a shape: a size that makes no difference


class TensorArgument(NamedTuple):
    """A tensor that is passed to the layer. All have the same shape."""

    dtype: torch.dtype
    requires_grad: bool
    order: tuple[int, ...] | None = None  # its dimensions, outermost first, unless contiguous


class CallKey(NamedTuple):
    """All that decides a layer's operations, but for the shape of its arguments."""

    layer: Summary
    arguments: tuple[object, ...]  # each a `TensorArgument`, or a result of `to_key`
    keywords: tuple[str, ...]  # the names of the last of those
    device: torch.device
    autocast: torch.dtype | None
    grad_enabled: bool
    world_size: int  # a layer may sync its statistics if there are several ranks


class Program(NamedTuple):
    """A forward with its norm fused: `run(function, *tensor arguments, *layer's tensors)`.

    `function` stands in for `functional.batch_norm`, unless it is None.
    """

    run: Callable[..., object]
    source: str
    description: str  # as `survey` prints it
    uses_batch: bool  # it is a batch norm in training
    extra: str | None  # what it does besides the norm, if anything


class Finding(NamedTuple):
    """A program, or why there is none, or the dimensions whose sizes must be known first."""

    program: Program | None = None
    reason: str = ""
    needs: tuple[int, ...] = ()
    kinds: frozenset[str] = frozenset()  # of the operations that were traced
    guards: Guards | None = None  # the program is valid while they hold
    has_raised: bool = False


def examine(call: CallKey, shape: tuple[int, ...]) -> Finding:
    """Two probes, which differ in every size that is `ANY_SIZE`, must give one program."""
    programs, profile, guards, has_raised = [], Profile(), None, False
    free = (size for size in itertools.count(3) if size not in shape)
    spare = list(itertools.islice(free, len(shape) + 1))
    with (
        torch.set_grad_enabled(call.grad_enabled),
        torch.autocast(call.device.type, call.autocast, enabled=call.autocast is not None),
        use_backend("reference"),
    ):
        for attempt in 0, 1:
            sizes = [
                spare[d + attempt] if size == ANY_SIZE else size for d, size in enumerate(shape)
            ]
            recorder = Recorder()
            try:
                programs.append(_probe(call, sizes, recorder, profile, is_small=attempt == 1))
                if guards is not None and not guards.hold():
                    raise Refusal("it changes a variable outside itself")
                guards = Guards(profile, (call.layer, call.arguments))
                reason = "" if programs[0][1:] == programs[-1][1:] else "it depends on the shape"
            except Refusal as refusal:
                reason = str(refusal)
            except Exception as error:
                reason = f"it cannot be traced: {type(error).__name__}: {error}".splitlines()[0]
                has_raised = True
            # A size that was read may be that of a reshaped tensor, and so depend on any.
            read = recorder.read_sizes - {1, *shape}
            unknown = [d for d, size in enumerate(shape) if size == ANY_SIZE]
            needs = [d for d in unknown if sizes[d] in read or not read <= set(sizes)]
            if needs or reason:
                return Finding(
                    None, reason, tuple(needs), frozenset(recorder.kinds), None, has_raised
                )
    return Finding(programs[0], kinds=frozenset(recorder.kinds), guards=guards)


def _probe(
    call: CallKey, sizes: list[int], recorder: Recorder, profile: Profile, is_small: bool
) -> Program:
    """`is_small` asks for inputs so small that `eps` shows in the result."""
    layer, leaves, state = _drawn(call, sizes, is_small)
    inputs = [leaf.clone() for leaf in leaves]
    recorder.add_inputs(*inputs, *state)
    before = summary(layer, type(layer), [])
    with _random_state_kept(), recorder:
        result = _forward(layer, call, inputs, profile)
    if summary(layer, type(layer), []) != before:
        raise Refusal("it changes its own attributes")
    if not all(isinstance(part, Tensor) for part in _parts(result)):
        raise Refusal("it returns something other than tensors")
    nodes = tuple(map(recorder.node_of, _parts(result)))
    recorder.graph.output(nodes if type(result) is tuple else nodes[0])
    wanted = _observed(result, inputs, leaves, state)

    traced = [weakref.ref(t) for t, _ in recorder.tensors.values() if not _is_among(t, state)]
    del result, inputs
    recorder.tensors.clear()
    if any(reference() is not None for reference in traced):
        raise Refusal("it keeps a tensor for later")

    dtypes = {example(node).dtype for node in recorder.graph.nodes if is_tensor(node)}
    program = _rewritten(recorder.graph, sizes)
    _, leaves, state = _drawn(call, sizes, is_small)
    inputs = [leaf.clone() for leaf in leaves]
    found = _observed(program.run(None, *inputs, *state), inputs, leaves, state)
    if not _agree(found, wanted, max(torch.finfo(dtype).eps for dtype in dtypes)):
        raise Refusal("its numbers differ from those of the norm that it resembles")
    return program


def _drawn(
    call: CallKey, sizes: list[int], is_small: bool
) -> tuple[nn.Module, list[Tensor], list[Tensor]]:
    """The stand-in, its tensor arguments and its own tensors: the same numbers every time."""
    generator, leaves, state = torch.Generator().manual_seed(0), [], list[Tensor]()
    layer = stand_in(call.layer, generator, state)
    for dtype, requires_grad, order in (a for a in call.arguments if isinstance(a, TensorArgument)):
        values = 3 * torch.randn(sizes, generator=generator) + 1
        values *= 1e-3 if is_small and dtype.itemsize > 2 and call.autocast is None else 1
        order = order or tuple(range(len(sizes)))
        leaf = torch.empty_permuted(sizes, order, dtype=dtype, device=call.device)
        leaves.append(leaf.copy_(values).requires_grad_(requires_grad))
    return layer, leaves, state


def _forward(layer: nn.Module, call: CallKey, inputs: list[Tensor], profile: Profile) -> object:
    tensors = iter(inputs)
    values = [
        next(tensors) if isinstance(a, TensorArgument) else from_key(a) for a in call.arguments
    ]
    count = len(values) - len(call.keywords)
    keywords = dict(zip(call.keywords, values[count:], strict=True))
    with profile.active():
        return layer.forward(*values[:count], **keywords)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    """Undo and refuse draws from Python or NumPy. The recorder stops torch's beforehand."""
    python, arrays = random.getstate(), numpy.random.get_state()
    try:
        yield
    finally:
        is_numpy_unchanged = all(map(numpy.array_equal, numpy.random.get_state(), arrays))
        if random.getstate() != python or not is_numpy_unchanged:
            random.setstate(python)
            numpy.random.set_state(arrays)
            raise Refusal("it draws random numbers")


def _parts(result: object) -> tuple[Any, ...]:
    return result if type(result) is tuple else (result,)


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _observed(
    result: object, inputs: list[Tensor], leaves: list[Tensor], state: list[Tensor]
) -> list[Tensor]:
    """The outputs, the inputs and the layer's tensors after the call, and the gradients."""
    values = [t.detach() for t in (*_parts(result), *inputs, *state)]
    outputs = [part for part in _parts(result) if part.requires_grad]
    # In 16 bits, rounding takes too many values across the kink of an activation.
    if not outputs or any(t.is_floating_point() and t.itemsize == 2 for t in values):
        return values
    if not leaves[0].requires_grad:  # then torch's channels-last group norm crashes in backward
        return values
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    sources = [t for t in (*leaves, *state) if t.requires_grad]
    return [*values, *torch.autograd.grad(outputs, sources, upstream, materialize_grads=True)]


def _agree(found: list[Tensor], wanted: list[Tensor], rounding: float) -> bool:
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in wanted]:
        return False
    pairs = ((a.cpu().double(), b.cpu().double()) for a, b in zip(found, wanted, strict=True))
    return all((a - b).norm() <= rounding**0.5 * b.norm() for a, b in pairs)


def _rewritten(graph: Graph, sizes: list[int]) -> Program:
    norms = fuse_norms(graph)
    if len(norms) != 1:
        raise Refusal("it is more than one norm" if norms else "its formula is none of isonorm's")
    (norm,), extra = norms, _extra(graph, sizes)
    uses_batch = norm.kind == "batch_norm" and norm.settings["training"] is True
    with graph.inserting_before():
        function = graph.placeholder("function")
    if uses_batch:
        (node,) = graph.find_nodes(op="call_function", target=fused_norm)
        node.update_kwarg("function", function)
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(code.src, namespace)  # a GraphModule would keep its source until the process ends
    run = namespace.pop("forward").__get__(namespace)
    return Program(run, code.src, _description(norm), uses_batch, extra)


def _extra(graph: Graph, sizes: list[int]) -> str | None:
    """What the graph still does, besides views, casts, an activation and counting batches."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if is_tensor(node)]
    usual = {torch.float32, torch.float64, *(example(node).dtype for node in inputs)}
    outputs = graph.output_node().all_input_nodes
    is_activated = True  # until the norm, since an activation before it is more than a norm
    for node in graph.nodes:
        if (found := operation_of(node)) is UNKNOWN or found.kind == "element":
            continue
        if is_tensor(node) and example(node).dtype not in usual:
            return f"it also rounds to {example(node).dtype}"
        is_count = found.kind == "add" and not is_tensor(node) and node.target == "add_"
        if is_count and any(n.kwargs.get("training") for n in graph.nodes):
            continue
        if found.kind == "add" and node in outputs and fused_norm in [u.target for u in node.users]:
            continue  # a residual whose sum is returned, and so is not fused in training
        if found.kind.endswith("activation") and not is_activated:
            is_activated = True
        elif node.target is fused_norm:
            is_activated = "activation" in node.kwargs
        elif found.kind not in (*VIEWS, "permute"):
            return f"it does more than a norm: {getattr(node.target, '__name__', node.target)}"
    if any(list(example(node).shape) != sizes for node in outputs):
        return "it also changes the shape"
    return None


def _description(norm: Norm) -> str:
    is_frozen = norm.kind == "batch_norm" and not norm.settings["training"]
    words = [f"frozen {norm.kind}" if is_frozen else norm.kind]
    if norm.kind in ROW_NORMS and norm.dims[-1] != example(norm.input).dim() - 1:
        words.append(f"dim={norm.dims[0]}")
    if offset := norm.settings.get("weight_offset"):
        words.append(f"weight_offset={offset:g}")
    words += [name for name in ("residual", "scale", "shift", "gate") if name in norm.tensors()]
    if norm.activation is not None:
        words.append(norm.activation if isinstance(norm.activation, str) else norm.activation[0])
    return ", ".join(words)
