"""A call of a module's method, and the search for masks and batches among its arguments."""

import inspect
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from isonorm._internals.tensors import PLAIN

from ..calls import Function
from ..containers import reachable
from ..tensor import PaddedTensor
from .conventions import mask_names, says_padding
from .masks import Key, Named
from .settings import Options, Settings

# A dict that holds the inputs with their mask, as sentence-transformers passes one.
Features: TypeAlias = MutableMapping[Any, object]
ATOMS = frozenset({Tensor, nn.Parameter, int, float, bool, str, type(None)})  # they hold no batch
# Their methods give each device its part of the arguments, or take a mask but run no layer on it.
_PASS_ON = ("torch.nn.parallel", "transformers.generation", "transformers.modeling_utils")


class Signature:
    """The parameters of a class's method. Dynamo traces the search, so it reads no tensor's values.

    Attributes:
        positional: Their names, in order, without `self`.
        declared: Those, and the ones that can only be given by name.
        takes_masks: Whether a mask makes a batch of the method's arguments.
    """

    def __init__(self, cls: type[nn.Module], name: str) -> None:
        self.name, self.is_forward = name, name in ("__call__", "forward")
        function = getattr(cls, "forward" if self.is_forward else name)
        parameters = [*inspect.signature(function).parameters.values()][1:]
        self.positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self.declared = [p.name for p in parameters]
        is_public = self.is_forward or name[0] != "_"
        self.takes_masks = is_public and not str(function.__module__).startswith(_PASS_ON)

    def mask(
        self, options: Options, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """The first argument that may say where the padding is, or None."""
        for name in mask_names(options) if self.takes_masks and (kwargs or args[1:]) else ():
            value = kwargs.get(name) if self.is_forward or name in self.declared else None
            if name in self.positional[: len(args)]:
                value = args[self.positional.index(name)]
            if value is not None and says_padding(name, value, options):
                return value
        return None

    def features(
        self, options: Options, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Features | None:
        """The first argument, if it is a dict with a mask in it."""
        first = args[0] if args else next(iter(kwargs.values()), None)
        if type(first) in PLAIN or not (self.is_forward and self.takes_masks):
            return None
        if isinstance(first, MutableMapping) and self.mask(options, (), first) is not None:
            return first
        return None


class Call(NamedTuple):
    """`function(module, *args, **kwargs)`, where `function` is the method of the user's class."""

    module: nn.Module
    settings: Settings
    signature: Signature
    function: Function
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def run(self) -> object:
        return self.function(self.module, *self.args, **self.kwargs)

    def arguments(self) -> list[object]:
        return [*self.args, *self.kwargs.values()]

    def with_arguments(self, values: list[object]) -> "Call":
        named = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
        return self._replace(args=tuple(values[: len(self.args)]), kwargs=named)

    def _keys(self) -> list[Key]:
        names, count = self.signature.positional, len(self.args)
        return [*names[:count], *range(len(names), count), *self.kwargs]

    def named(self) -> dict[Key, Any]:
        """The arguments, in the order of the parameters."""
        named = dict(zip(self._keys(), self.arguments(), strict=True))
        return {key: named[key] for key in self.signature.positional if key in named} | named

    def replaced(self, values: Named) -> "Call":
        """With these arguments. One that the call lacks is added only if the method declares it."""
        keys = self._keys()
        call = self.with_arguments(list(map(values.get, keys, self.arguments())))
        added = {k: values[k] for k in self.signature.declared if k in values and k not in keys}
        return call._replace(kwargs=call.kwargs | added) if added else call


def has_padded_tensor(args: Iterable[object], kwargs: Mapping[str, object], deep: bool) -> bool:
    """Whether an argument is or holds a batch. With `deep`, also inside an object, as a cache."""
    others = []
    for x in (*args, *kwargs.values()):
        if type(x) is PaddedTensor:
            return True
        if isinstance(x, tuple | list | dict) and not deep:
            if has_padded_tensor(x.values() if isinstance(x, dict) else x, {}, deep):
                return True
        elif type(x) not in ATOMS and not isinstance(x, nn.Module):
            others.append(x)
    return deep and bool(others) and bool(reachable(others).batches)


def has_padding(arguments: Iterable[object]) -> bool:
    return any(type(x) is PaddedTensor and x._layout.axes for x in arguments)
