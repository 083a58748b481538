"""Which nodes share a storage and which write to it, and so whether a call may be moved."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from torch import Tensor
from torch.fx import Graph
from torch.fx.node import Argument, Node

from isonorm._internals.graphs import ASKS_FOR_TRANSFORMS, HARMLESS_CALLS, operator_mutates
from isonorm._internals.tensors import is_plain_example

from .operations import (
    NORMS,
    PYTHON_MODULES,
    RUNNING,
    TRACKING_NORMS,
    UNKNOWN,
    VIEWS,
    Operation,
    example,
    is_in_place,
    is_tensor,
    name_of,
    operation_of,
)

# After one of these, a tensor's example no longer says what it was before.
_CHANGES_METADATA = (
    *("squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "detach_", "requires_grad_", "setattr"),
)
_QUERIES = ("getattr", "getitem", "size", "dim", "detach", ASKS_FOR_TRANSFORMS)
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# These write to an argument, although their names do not say so.
_WRITES_UNSEEN = ("batch_norm", "instance_norm", "fused_moving_avg")


class Dataflow:
    """The aliases and in-place writes of a graph. A storage is named by the node that made it.

    Building one makes every use of a tensor after an in-place call a use of that call. The graph
    computes the same, and a node then stands for one value.
    """

    def __init__(self, graph: Graph) -> None:
        self.position: dict[Node, float] = {node: at for at, node in enumerate(graph.nodes)}
        self.storage: dict[Node, Node] = {}
        self.writes: dict[Node, list[Node]] = {}  # by call, the storages that it writes to
        self.opaque: set[Node] = set()  # these may write anywhere, or switch autocast or grad mode
        self._aliases: dict[Node, list[Node]] = {}  # by storage, the nodes that share it
        self._storage_by_id: dict[int, Node] = {}
        self._stale: set[Node] = set()  # storages that went through one of `_CHANGES_METADATA`
        for node in graph.nodes:
            self._add(node)
        self._visible_writes = {node for node in self.writes if self._is_write_visible(node)}

    def operation(self, node: Argument) -> Operation:
        """What a node computes, if its only other effect is to update running statistics."""
        found = operation_of(node)
        if not isinstance(node, Node) or (node in self._visible_writes and found.kind not in NORMS):
            return UNKNOWN
        if any(self.storage[n] in self._stale for n in (node, *node.all_input_nodes)):
            return UNKNOWN
        return UNKNOWN if found.kind == "cast" and not _is_cast(node, found.args[0]) else found

    def can_move(self, nodes: Collection[Node], to: float) -> bool:
        """Whether these nodes compute the same if they all run at one position."""
        for node in nodes:
            start, stop = sorted((self.position[node], to))
            if any(start < self.position[other] < stop for other in self.opaque):
                return False
            read = [self.storage[source] for source in node.all_input_nodes]
            for written in self._written_between(start, stop, nodes):
                # Two inputs may share a storage in a later call, even if they did not in this one.
                if written in read or (self._is_input(written) and any(map(self._is_input, read))):
                    return False
            if node in self._visible_writes:
                users = self._users_of(self.writes[node])
                if any(start < self.position[user] < stop for user in users if user not in nodes):
                    return False
        return True

    def is_written_after(self, at: float, values: Iterable[Node], but: Collection[Node]) -> bool:
        written = set(self._written_between(at, float("inf"), but))
        return any(self.storage[value] in written for value in values)

    def escapes(self, value: Node) -> bool:
        """Whether code that the graph does not show may get the value, or a view of it."""
        users = self._users_of([self.storage[value]])
        return any(user.op == "output" or user in self.opaque for user in users)

    def needs_copy(self, value: Node) -> bool:
        """Whether code outside the graph may overwrite the value before backward.

        It may not if the graph already saves the value, since autograd would then raise.
        """
        storage = self.storage[value]
        saved = [arg for user in self._users_of([storage]) for arg in _saved_by(user)]
        is_saved = any(_share_storage(example(arg), example(value)) for arg in saved)
        return not is_saved and (self._is_input(storage) or self.escapes(value))

    def replace(self, old: Node, new: Node, at: float) -> None:
        """Let `new`, at this position, stand for the value of `old`."""
        new.meta.update(old.meta)
        old.replace_all_uses_with(new, lambda user: user is not new)
        self.position[new], self.storage[new] = at, self.storage[old]
        self._aliases[self.storage[new]].append(new)

    def insert(self, call: Node, at: float, nodes: Collection[Node]) -> None:
        """Add a fused call, which takes over the writes of `nodes` to running statistics."""
        self.position[call], self.storage[call], self._aliases[call] = at, call, [call]
        if written := [
            m for node in nodes if node in self._visible_writes for m in self.writes[node]
        ]:
            self.writes[call] = written

    def erase(self, node: Node) -> None:
        self.writes.pop(node, None)
        node.graph.erase_node(node)

    def _add(self, node: Node) -> None:
        first = next(iter(node.all_input_nodes), None)
        found, value = operation_of(node), example(node)
        # Whether these copy depends on strides, which an example may have wrong.
        may_alias = found.kind in VIEWS or is_in_place(node)
        is_part = first is not None and first in self.opaque
        storage = self.storage[first] if first is not None and (may_alias or is_part) else node
        if is_plain_example(value):
            storage = self._storage_by_id.setdefault(id(value.untyped_storage()), storage)
        self.storage[node] = storage
        self._aliases.setdefault(storage, []).append(node)

        if not node.op.startswith("call_"):
            return
        written = _written_by(node, found)
        if written is None:
            self.opaque.add(node)
        elif written:
            self.writes[node] = [self.storage[target] for target in written]
        if name_of(node) in _CHANGES_METADATA:
            self._stale.add(storage)
        # `1 += x` and `x @= y` only look as if they were in place.
        if first is not None and is_in_place(node) and _share_storage(value, example(first)):
            at = self.position[node]
            first.replace_all_uses_with(node, lambda user: self.position[user] > at)

    def _is_write_visible(self, node: Node) -> bool:
        """Whether anything but the node's own result could tell that it works in place."""
        storage, at = self.storage[node], self.position[node]
        if self.writes[node] != [storage] or self._is_input(storage):
            return True
        earlier = [alias for alias in self._aliases[storage] if self.position[alias] < at]
        users = [user for alias in earlier for user in alias.users]
        # An opaque call may have kept the tensor, and a list of views has no storage of its own.
        return any(self.position[user] > at or _may_keep(user, self.opaque) for user in users)

    def _is_input(self, storage: Node) -> bool:
        return not storage.op.startswith("call_") or storage in self.opaque

    def _users_of(self, storages: list[Node]) -> list[Node]:
        return [user for m in storages for alias in self._aliases[m] for user in alias.users]

    def _written_between(self, start: float, stop: float, but: Collection[Node]) -> Iterator[Node]:
        for node, written in self.writes.items():
            if start < self.position[node] < stop and node not in but:
                yield from written


def has_effect(node: Node) -> bool:
    """False only for the calls that are known to do nothing but give their result."""
    if not node.op.startswith("call_") or is_in_place(node):
        return True
    found = operation_of(node)
    return name_of(node) not in _QUERIES if found is UNKNOWN else found.kind in NORMS


def _is_cast(node: Node, source: Argument) -> bool:
    """`.to` and `.type` can also change the device, or give integers."""
    return is_tensor(node) and is_tensor(source) and example(node).device == example(source).device


def _share_storage(first: object, second: object) -> bool:
    if not (is_plain_example(first) and is_plain_example(second)):
        return False
    return first.untyped_storage() is second.untyped_storage()


def _saved_by(node: Node) -> Sequence[Argument]:
    """The arguments that autograd surely saves for a node's backward."""
    if not _requires_grad(node):
        return ()
    if name_of(node) in _CONVOLUTIONS:
        return node.args[:2]
    kind, args, options = operation_of(node)
    if kind in NORMS:
        unsaved = [*options.get("copied", ()), *["input"] * ("residual" in options)]
        return [options.get(n) for n in ("input", "weight", "scale", "gate") if n not in unsaved]
    if kind in ("mul", "div"):
        return [one for one, other in (args, args[::-1]) if _requires_grad(other)]
    is_smooth = kind == "activation" and args[1] in ("silu", "gelu", "gelu_tanh")
    return args[:1] if is_smooth or kind == "var" or (kind == "pow" and args[1] == 2) else ()


def _requires_grad(node: Argument) -> bool:
    return getattr(example(node), "requires_grad", False)


def _may_keep(user: Node, opaque: set[Node]) -> bool:
    value = example(user)
    is_list = isinstance(value, tuple | list) and any(isinstance(v, Tensor) for v in value)
    return user in opaque or is_list


def _written_by(node: Node, found: Operation) -> list[Node] | None:
    """The arguments that a call writes to. None if it could do anything."""
    name = name_of(node)
    if name is None:
        return [] if operator_mutates(node.target) is False else None
    if found.kind in TRACKING_NORMS:
        if found.options.get("training", found.options.get("use_input_stats")) is False:
            return []
        return list(filter(None, map(found.options.get, RUNNING)))
    if is_in_place(node) and not name.startswith("_"):
        return node.all_input_nodes[:1]
    is_python = getattr(node.target, "__module__", None) in PYTHON_MODULES
    if is_python or name in HARMLESS_CALLS:
        return []
    # With `max_norm`, its fourth argument, an embedding rescales its weight in place.
    has_max_norm = name.startswith("embedding") and any(
        isinstance(a, float) for a in node.args[3:4]
    )
    writes_unseen = has_max_norm or node.kwargs.get("max_norm") or node.kwargs.get("out")
    if writes_unseen or name.startswith("_") or any(part in name for part in _WRITES_UNSEEN):
        return None
    return None if example(node) is None else []
