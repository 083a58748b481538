"""Turn our registered op in a captured graph back into the call that it came from.

That call can take further steps, is cheaper to launch, and updates its own running statistics.
"""

import operator
from typing import Any

from torch.fx import Graph
from torch.fx.node import Argument, Node

from isonorm._core.spec import APPLY, CHANNEL, REDUCE, ROW, TRACK, Operands, Results, Spec
from isonorm._core.statistics import CENTRED, RMS
from isonorm._internals.graphs import operator_name
from isonorm._ops.registered import unpacked
from isonorm._ops.routing import chosen

from .call import fused_norm
from .norm import TENSORS
from .operations import RUNNING, constant, example, is_in_place

_OUT, _TABLE, _STREAM = map(Results._fields.index, ("out", "table", "stream"))
_ACCEPTED_OPERANDS = {"x", *RUNNING, *TENSORS}
_OTHER_SETTINGS = set(Spec._fields) - {
    *("family", "dims", "groups", "rule", "eps", "stages", "frozen", "momentum"),
    *("weight_offset", "activation", "negative_slope", "returns_stream"),
}


def restore_own_calls(graph: Graph) -> None:
    """Calls with padding, and the stages of synced norms, stay as they are."""
    for node in [n for n in graph.nodes if operator_name(n.target) == "isonorm::forward"]:
        spec, operands, backend = unpacked(node.args)
        given = {name: t for name, t in operands._asdict().items() if t is not None}
        is_default = backend == (
            chosen.backend or ("cpu" if example(operands.x).is_cpu else "triton")
        )
        if (
            is_default
            and given.keys() <= _ACCEPTED_OPERANDS
            and (call := _described(spec, operands))
        ):
            kind, dims, settings = call
            _restore(node, spec, kind, dims, {"input": given.pop("x"), **given, **settings})


def _described(
    spec: Spec, operands: Operands
) -> tuple[str, tuple[int, ...], dict[str, Argument]] | None:
    """The function's name, the dimensions of its weight, and its settings."""
    if not spec.stages & APPLY or not (spec.frozen or spec.stages & REDUCE):
        return None
    if any(getattr(spec, name) != Spec._field_defaults[name] for name in _OTHER_SETTINGS):
        return None
    settings: dict[str, Argument] = {"eps": spec.eps}
    if spec.activation == "leaky_relu":
        if (slope := constant(spec.negative_slope)) is None:
            return None
        settings["activation"] = spec.activation, float(slope)
    elif spec.activation is not None:
        settings["activation"] = spec.activation
    if spec.family == ROW and spec.rule in (CENTRED, RMS):
        settings["weight_offset"] = spec.weight_offset
        return "layer_norm" if spec.rule == CENTRED else "rms_norm", spec.dims, settings
    tracks = spec.stages & TRACK
    if spec.family != CHANNEL or spec.rule != CENTRED or (tracks and spec.momentum is None):
        return None
    if spec.groups is not None and not tracks:
        return "group_norm", (1,), {**settings, "num_groups": spec.groups}
    settings.update(running_mean=operands.running_mean, running_var=operands.running_var)
    settings["momentum"] = spec.momentum if tracks else 0.0
    if spec.groups is None:
        return "batch_norm", (1,), {**settings, "training": not spec.frozen}
    return "instance_norm", (1,), {**settings, "use_input_stats": True}


def _restore(
    op: Node, spec: Spec, kind: str, dims: tuple[int, ...], options: dict[str, Any]
) -> None:
    """Put `fused_norm` in the op's place, unless the graph needs a result that it lacks."""
    graph, results = op.graph, example(op)
    if any(user.target is not operator.getitem for user in op.users):
        return
    parts = [(user.args[1], user) for user in op.users if user.users]
    if any(index not in (_OUT, _TABLE, _STREAM) for index, _ in parts):
        return
    # All that the table may be used for is to update the two running statistics.
    tracking = _descendants([part for index, part in parts if index == _TABLE])
    ends = [node for node in tracking if is_in_place(node) or node.op == "output"]
    if [node.target for node in ends] != ["copy_"] * (2 if spec.stages & TRACK else 0):
        return
    if ends:
        options.update(running_mean=ends[0].args[0], running_var=ends[1].args[0])
        if any(node.users for node in ends) or any(options[name] > op for name in RUNNING):
            return
    returns_sum = any(index == _STREAM for index, _ in parts)
    if returns_sum:
        options["return_residual"] = True

    with graph.inserting_before(op):
        call = graph.call_function(fused_norm, (kind, dims, results[_OUT].dtype), options)
        pair = results[_OUT], results[_STREAM]
        call.meta.update(op.meta, example_value=pair if returns_sum else pair[0])
        for index, part in parts:
            if index != _TABLE and returns_sum:
                part.args = call, int(index == _STREAM)
            elif index == _OUT:
                part.replace_all_uses_with(call)
    for node in reversed(_descendants([op])):
        graph.erase_node(node)


def _descendants(nodes: list[Node]) -> list[Node]:
    """These nodes and all that use them, in the graph's order."""
    found, pending = set(nodes), list(nodes)
    while pending:
        users = [user for user in pending.pop().users if user not in found]
        found.update(users)
        pending += users
    return sorted(found)
