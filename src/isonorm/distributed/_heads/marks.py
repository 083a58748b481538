"""A tensor subclass that tells a shard of a head's gradient from a whole gradient.

Nothing tells a module what becomes of its gradients. So they carry a mark, which passes on to what
is computed from them, and raises where one rank's classes would be taken for all. The mark is the
tensor's class: it is set and removed in place, and leaves the storage and autograd alone.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor, nn

from isonorm._core import collectives
from isonorm._core.errors import ArgumentError
from isonorm._internals.distributed import allow_foreach, group_of_collective
from isonorm._internals.modes import subclasses_ignored
from isonorm._internals.tensors import is_dtensor

# Reductions, each with the position of its `dim` argument.
_REDUCTIONS = {
    **dict.fromkeys(["sum", "nansum", "mean", "nanmean", "prod", "logsumexp", "median"], 1),
    **dict.fromkeys(["std", "var", "std_mean", "var_mean", "cumsum"], 1),
    **dict.fromkeys(["max", "min", "amax", "amin", "aminmax"], 1),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], 2),
    **dict.fromkeys(["normalize", "quantile", "cosine_similarity"], 2),
}
_OF_WHOLE_TENSORS = {
    *("dot", "vdot", "inner", "linalg_vecdot", "dist", "einsum", "tensordot"),
    *("mv", "addmv", "mm", "addmm", "bmm", "baddbmm", "matmul", "__matmul__", "__rmatmul__"),
    *("svd", "linalg_svd", "linalg_svdvals", "linalg_qr", "linalg_matrix_norm"),
}
# The collectives that would combine or overwrite different classes.
_MIXING = "all_reduce", "broadcast", "reduce", "reduce_scatter"


class Split(NamedTuple):
    """How a head's classes are split."""

    ranks: frozenset[int]  # the global ranks that hold different classes
    rows: int  # the number of this rank's classes

    def is_mixed_by(self, ranks: Iterable[int]) -> bool:
        """Whether these ranks hold different shards. Replicas of one shard may mix."""
        return len(self.ranks.intersection(ranks)) > 1

    def mark_incoming(self, grad: Tensor) -> None:
        """Mark a gradient before it is accumulated, for the user's hooks and `autograd.grad`."""
        mark(grad, self)

    def mark_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            mark(parameter.grad, self)


class HeadShard(Tensor):
    """The base of the marks. Each `Split` has one subclass for tensors and one for DTensors."""

    _split: Split
    _unmarked: type[Tensor]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
        return run(cls._split, func, args, kwargs or {})

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return unmarked(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return mark(copy.deepcopy(unmarked(self), memo), self._split)

    def __create_write_items__(self, name: str, tensor: Tensor) -> None:
        raise ArgumentError(
            f"torch.distributed.checkpoint would save one rank's {name} for all: got a shard of a "
            "head, which holds only this rank's classes. Save get_state(model, optimizer), with an "
            "optimizer whose state is elementwise."
        )


@functools.cache
def _marked_class(base: type[Tensor], split: Split) -> type[Tensor]:
    # A marked DTensor keeps its class's name, which is what `is_dtensor` goes by.
    name, bases = ("HeadShard", ()) if base is Tensor else (base.__name__, (base,))
    return allow_foreach(type(name, (HeadShard, *bases), {"_split": split, "_unmarked": base}))


def mark(tensor: Tensor, split: Split) -> Tensor:
    """In place. Parameters and other libraries' subclasses stay as they are."""
    is_bare = type(tensor) is Tensor or is_dtensor(tensor)
    if is_bare and not isinstance(tensor, (HeadShard, nn.Parameter)):
        tensor.__class__ = _marked_class(type(tensor), split)
    return tensor


def unmark(tensor: Tensor) -> Tensor:
    """In place."""
    if isinstance(tensor, HeadShard):
        tensor.__class__ = tensor._unmarked  # type: ignore[assignment]
    return tensor


def unmarked(tensor: Tensor) -> Tensor:
    """An unmarked tensor on the same storage."""
    with subclasses_ignored():
        return unmark(tensor.detach())


def _run(
    split: Split, func: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Check and run a call on marked tensors, and mark what it returns or writes."""
    name = func.__name__.partition(".")[0]  # without an operator's overload
    operation, given = name.removeprefix("_foreach_"), list(_tensors([*args, *kwargs.values()]))
    with subclasses_ignored():
        _check(split, operation.removesuffix("_"), args, kwargs)
        result = func(*args, **kwargs)
        if name.startswith("new_") or name.endswith("_like"):  # these read no values
            return result
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if writes else kwargs.get("out")
        if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
            # The lists hold other parameters' tensors too, each at its own index.
            lists = [each for each in args if isinstance(each, list | tuple)]
            columns = zip(*filter(None, lists), strict=False)
            outputs: Any = written or result or ()
            pairs = zip(outputs, columns, strict=False)
            made = [t for t, column in pairs if any(isinstance(c, HeadShard) for c in column)]
        else:
            new = (t for t in _tensors([result]) if not any(t is own for own in given))
            made = [*_tensors([written]), *new]
        for tensor in made:
            if tensor.is_floating_point() and tensor.dim() > 0:
                mark(tensor, split)
    return result


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _check(split: Split, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    if name.removesuffix("_coalesced").removesuffix("_tensor").removesuffix("_single") in _MIXING:
        if split.is_mixed_by(collectives.members(group_of_collective(args, kwargs))):
            raise ArgumentError(
                f"a head's gradient is complete, and has other classes on each rank: got {name} "
                "of it across those ranks. Leave out the head's parameters."
            )
    elif name in _OF_WHOLE_TENSORS or (
        name in _REDUCTIONS and _reduces_classes(split, _REDUCTIONS[name], args, kwargs)
    ):
        raise ArgumentError(
            f"{name} needs a head's whole gradient: got this rank's {split.rows} classes of it. "
            "Clip with isonorm.distributed.clip_grad_norm_(model, max_norm), and give the head an "
            "elementwise optimizer, such as SGD or AdamW. For a figure of this shard alone, use "
            "grad.as_subclass(torch.Tensor), or grad.to_local() if it is a DTensor."
        )


def _reduces_classes(
    split: Split, position: int, args: tuple[object, ...], kwargs: dict[str, object]
) -> bool:
    x: Any = args[0] if args else kwargs["input"]
    dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis"))
    if isinstance(dim, Tensor):  # the elementwise max or min of two
        return False
    dims = [dim] if type(dim) is int else dim if isinstance(dim, list | tuple) else []
    return not dims or x.shape[:1] != (split.rows,) or any(d % x.dim() == 0 for d in dims)
