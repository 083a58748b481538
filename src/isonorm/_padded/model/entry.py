"""What a method of an exact model does with its arguments: make batches, or run as stock."""

import contextlib
import inspect
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isonorm._internals.autograd import in_backward
from isonorm._internals.modes import graph_being_recorded, is_tracing, overrides_ignored
from isonorm._internals.tensors import PLAIN

from ..context import PlainCall, Run, current
from ..errors import PaddingError, warn
from ..export import exported
from ..indices import unfollowed
from ..tensor import PaddedTensor
from .attempts import run_inner, run_outermost
from .boundary import admitted, batches_in, has_padding
from .call import Call
from .conventions import batches_for, may_be_indices, names_in, says_padding
from .outputs import as_plain, returned
from .settings import Options, Settings

# They hand each device its part of the arguments, or take a mask without running the model on it.
_PASS_ON = ("torch.nn.parallel", "transformers.generation", "transformers.modeling_utils")
_NAME_IT = (
    "Only an inner module has been given a mask by a known name. Name the model's own mask "
    "argument, with exact(model, mask=...)."
)


class Signature:
    """Where a method may be given a mask.

    Attributes:
        positional: The names of its parameters, in order, without `self`.
        declared: Those, and the ones that can only be given by name.
        takes_masks: Whether a mask makes a batch of its arguments.
    """

    def __init__(self, cls: type[nn.Module], name: str) -> None:
        self.is_call, self.is_forward = name == "__call__", name in ("__call__", "forward")
        function = getattr(cls, "forward" if self.is_call else name)
        parameters = [*inspect.signature(function).parameters.values()][1:]
        self.positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self.declared = [p.name for p in parameters]
        is_public = self.is_forward or name[0] != "_"
        self.takes_masks = is_public and not str(function.__module__).startswith(_PASS_ON)

    def named(self, args: Any, kwargs: dict[str, Any]) -> dict[Any, Any]:
        """In the order of the parameters."""
        named = dict(zip(self._keys(args), args, strict=True)) | kwargs
        return {key: named[key] for key in self.positional if key in named} | named

    def _keys(self, args: Any) -> list[Any]:
        return [*self.positional[: len(args)], *range(len(self.positional), len(args))]

    def replaced(self, call: Call, values: dict[Any, Any]) -> Call:
        keys = [*self._keys(call.args), *call.kwargs]
        call = call.with_arguments(list(map(values.get, keys, call.arguments())))
        added = {key: x for key, x in values.items() if key not in keys and key in self.declared}
        return call._replace(kwargs=call.kwargs | added) if added else call

    def mask(self, options: Options, args: Any, kwargs: dict[str, Any]) -> Any:
        """An argument that may say where the padding is. It reads no tensor's values."""
        for name in names_in(options) if self.takes_masks and (kwargs or args[1:]) else ():
            value = kwargs.get(name) if self.is_forward or name in self.declared else None
            if name in self.positional[: len(args)]:
                value = args[self.positional.index(name)]
            if value is not None and says_padding(name, value, options):
                return value
        return None

    def has_mask(self, options: Options, args: Any, kwargs: dict[str, Any]) -> bool:
        return self.mask(options, args, kwargs) is not None

    def says(self, options: Options, args: Any, kwargs: dict[str, Any]) -> bool:
        return self.has_mask(options, args, kwargs) or bool(self.features(options, args, kwargs))

    def features(self, options: Options, args: Any, kwargs: dict[str, Any]) -> Any:
        """A dict that holds the inputs with their mask, as sentence-transformers passes one."""
        first = args[0] if args else next(iter(kwargs.values()), None)
        if type(first) in PLAIN or not (self.is_forward and self.takes_masks):
            return None
        if isinstance(first, MutableMapping) and self.has_mask(options, (), first):  # type: ignore[arg-type]
            return first
        return None


def enter(call: Call, signature: Signature, settings: Settings) -> Any:
    """The first method of the model that runs, or any while none has been given a batch."""
    outer, options, arguments = current.plain, settings.options, call.arguments()
    if current.trace is None and graph_being_recorded():
        return exported(call.module, lambda: enter(call, signature, settings))
    if outer is not None and outer.is_generating and not signature.is_forward:
        return call.run()
    features = signature.features(options, call.args, call.kwargs)
    has_mask = features is not None or signature.has_mask(options, call.args, call.kwargs)
    has_batch = PaddedTensor in map(type, features.values() if features else arguments)
    if has_mask and (not has_batch or (outer is not None and outer.is_generating)):
        if signature.is_call and "forward" not in vars(call.module):
            return call.run()  # so that the module's own hooks see the caller's tensors
        return _with_mask(call, signature, settings, features)
    if batches_in(call.args, call.kwargs, deep=outer is None or outer.is_generating):
        output = run_outermost(admitted(call), settings)
        # A checkpoint runs a part of the model again, which must see what it saw the first time.
        return output if not settings.is_root and in_backward() else returned(output)
    if signature.is_call and "forward" not in vars(call.module):
        return call.run()
    return _without_batch(call, signature, settings)


def enter_inner(run: Run, call: Call, signature: Signature, settings: Settings) -> Any:
    """A method with a plain mask, while the model runs on another batch, as a decoder has one."""
    named = {key: unfollowed(x) for key, x in signature.named(call.args, call.kwargs).items()}
    if type(named.get("input_ids")) in PLAIN or PaddedTensor not in map(type, named.values()):
        with overrides_ignored():
            batches = batches_for(call.module, named, settings.options, is_direct=False)
        if batches and has_padding(batches.values()):
            call = signature.replaced(call, batches)
    return run_inner(run, *call)


def _with_mask(call: Call, signature: Signature, settings: Settings, features: Any) -> Any:
    outer, options = current.plain, settings.options
    named = signature.named(call.args, call.kwargs) if features is None else features
    tensors = [x for x in named.values() if type(x) in PLAIN]
    if is_tracing():
        raise PaddingError(
            "torch.jit.trace would keep the example's padding. Use torch.export, or for the "
            "stock model's graph isonorm.revert(model)."
        )
    if any(x.is_meta for x in tensors):
        return as_stock(call)
    batches = batches_for(call.module, named, options, is_direct=outer is None)
    is_padded = batches is not None and has_padding(batches.values())
    if outer is not None and batches is not None and not is_padded:
        # A model may make a mask of ones when it is given none.
        masks = [named.get(name) for name in names_in(options)]
        if not any(x is y for x in masks if x is not None for y in outer.arguments):
            batches = None
    if batches is None:
        return _without_batch(call, signature, settings)
    if outer is not None:
        outer.is_told = True
        if outer.keeps_batches and may_be_indices(_unmasked(outer.arguments), batches):
            raise PaddingError(
                "the padding is not on the right, and an argument may hold positions."
            )
    counts = [x._batch.count for x in batches.values() if type(x) is PaddedTensor]
    if not is_padded and max(counts, default=0) <= 1:
        return as_stock(call)
    if (
        outer is not None
        and features is None
        and (outer.keeps_batches or call.module is outer.encoder)
    ):
        return returned(run_outermost(signature.replaced(call, batches), settings))
    if features is None:
        return as_plain(run_outermost(signature.replaced(call, batches), settings, tensors))
    with _holding(features, batches):
        output = run_outermost(call, settings, tensors)
    return as_plain(output)


def _unmasked(arguments: Sequence[Any]) -> dict[int, Tensor]:
    """The tensors, without masks and the tokens that go with them, as a second tower has."""
    tensors = [x for x in arguments if type(x) in PLAIN]
    if current.trace is not None:
        return dict(enumerate(tensors))
    shapes = [x.shape for x in tensors if x.dim() == 2 and torch.equal(x, x.bool().to(x.dtype))]
    return dict(enumerate(x for x in tensors if x.shape not in shapes))


@contextlib.contextmanager
def _holding(features: MutableMapping[Any, Any], batches: dict[Any, Any]) -> Iterator[None]:
    """The caller's own dict gets the batches, since the model may add its results to it."""
    given = {id(batch): features[key] for key, batch in batches.items() if key in features}
    features.update({key: batch for key, batch in batches.items() if key in features})
    try:
        yield
    finally:
        for key, x in [*features.items()]:
            features[key] = given[id(x)] if id(x) in given else as_plain(x)


def _on_plain_tensors(call: Call) -> Any:
    compiler = current.compiler
    return (
        call if compiler is None else call._replace(function=compiler.as_stock(call.function))
    ).run()


def as_stock(call: Call) -> Any:
    current.is_stock = True
    try:
        return _on_plain_tensors(call)
    finally:
        current.is_stock = False


def _without_batch(call: Call, signature: Signature, settings: Settings) -> Any:
    outer = current.plain
    if outer is not None and not outer.is_generating:
        return _on_plain_tensors(call)
    arguments = call.arguments()
    if outer is None and not (signature.is_forward or any(type(x) in PLAIN for x in arguments)):
        return call.run()
    is_users = signature.takes_masks and not type(call.module).__module__.startswith(
        "transformers."
    )
    with plain_call(PlainCall(arguments, keeps_batches=outer is None and is_users)) as own:
        try:
            output = _on_plain_tensors(call)
        except (RuntimeError, IndexError) as error:
            if own.keeps_batches and own.is_told:
                error.add_note(_NAME_IT)
            raise
    if outer is None and signature.takes_masks and not own.is_told:
        warn_if_batch(call, [*signature.named(call.args, call.kwargs).values()], settings)
    return as_plain(output) if own.keeps_batches and own.is_told else output


@contextlib.contextmanager
def plain_call(own: PlainCall) -> Iterator[PlainCall]:
    outer, current.plain = current.plain, own
    try:
        yield own
    finally:
        current.plain = outer
        if outer is not None:
            outer.is_told |= own.is_told


def warn_if_batch(call: Call, arguments: list[Any], settings: Settings) -> None:
    """Once for each model, after a call in which nothing has said where the padding is."""
    options = settings.options
    is_checked = current.notes is not None  # `check` runs the stock batch on purpose
    if "" in settings.warned or is_checked or not settings.is_root or not names_in(options):
        return
    if arguments and isinstance(arguments[0], MutableMapping):
        arguments = [*arguments[0].values()]
    x = next((x for x in arguments if type(x) in PLAIN), None)
    batch_dim = int(0 in (options.dim or ()))
    if x is None or x.dim() < 2 or graph_being_recorded() or x.shape[batch_dim] < 2:
        return
    settings.warned.add("")
    wanted = options.lengths or options.mask or "attention_mask"
    warn(
        f"{type(call.module).__name__} has run as stock on a batch of shape {tuple(x.shape)}, "
        f"because no argument, such as {wanted!r}, says where its padding is. Ask the processor "
        "for return_attention_mask=True, pass exact the whole pipeline, or name the argument with "
        "exact(model, lengths=...) or mask=. If nothing is padded, pass mask=False."
    )
