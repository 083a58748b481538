"""What the first method to run does with its arguments: make batches of them, or run as stock."""

import contextlib
from collections.abc import Iterator, MutableMapping, Sequence

import torch
from torch import Tensor

from isonorm._internals.autograd import in_backward
from isonorm._internals.modes import graph_being_recorded, is_tracing, overrides_ignored
from isonorm._internals.tensors import PLAIN, is_plain

from ..context import PlainCall, current
from ..errors import PaddingError, warn
from ..export import exported
from ..indices import unfollowed
from ..tensor import PaddedTensor
from .attempts import run_outermost
from .call import Call, Features, has_padded_tensor, has_padding
from .conventions import batches_for, mask_names, may_be_indices
from .masks import Key, Named, is_from_transformers, recognized
from .outputs import as_batches, as_plain

_NAME_IT = (
    "Only an inner module has been given a mask by a known name. Name the model's own mask "
    "argument, with exact(model, mask=...)."
)


def enter(call: Call) -> object:
    """Run a method while no `Run` is under way.

    That is the method that the user has called, or an inner one if no method around it was given a
    mask or a `PaddedTensor`. `current.plain_call` then describes the user's call.
    """
    module, settings, signature, _, args, kwargs = call
    if current.trace is None and graph_being_recorded():
        return exported(module, lambda: enter(call))
    outer = current.plain_call
    is_generating = outer is not None and outer.is_generating
    if is_generating and not signature.is_forward:
        return call.run()

    features = signature.features(settings.options, args, kwargs)
    has_mask = features is not None or signature.mask(settings.options, args, kwargs) is not None
    given = features.values() if features else call.arguments()
    makes_batches = has_mask and (is_generating or PaddedTensor not in map(type, given))
    if not makes_batches and has_padded_tensor(args, kwargs, deep=outer is None or is_generating):
        output = run_outermost(_with_masks_as_batches(call))
        # A checkpoint runs a part of the model again, which must see what it saw the first time.
        return output if not settings.is_root and in_backward() else as_batches(output)
    if signature.name == "__call__" and "forward" not in vars(module):
        return call.run()  # `forward` comes here next, so its hooks see the caller's tensors
    return _with_mask(call, features) if makes_batches else _without_mask(call)


def with_own_batches(call: Call) -> Call:
    """For a method that gets a plain mask during a `Run` on another batch, as a decoder does."""
    named = {key: unfollowed(x) for key, x in call.named().items()}
    if type(named.get("input_ids")) in PLAIN or PaddedTensor not in map(type, named.values()):
        with overrides_ignored():
            batches = batches_for(call.module, named, call.settings.options, is_direct=False)
        if batches and has_padding(batches.values()):
            return call.replaced(batches)
    return call


def _with_masks_as_batches(call: Call) -> Call:
    """Beside a batch, the caller may pass its mask or its lengths as plain tensors."""
    given = call.arguments()
    batches = [x._batch for x in given if type(x) is PaddedTensor and x._layout.axes == 1]
    if not batches:
        return call
    return call.with_arguments([recognized(x, batches) if type(x) is Tensor else x for x in given])


def _with_mask(call: Call, features: Features | None) -> object:
    outer, options = current.plain_call, call.settings.options
    named = call.named() if features is None else features
    tensors = [x for x in named.values() if is_plain(x)]
    if is_tracing():
        raise PaddingError(
            "torch.jit.trace would keep the example's padding. Use torch.export, or for the "
            "stock model's graph isonorm.revert(model)."
        )
    if any(x.is_meta for x in tensors):
        return as_stock(call)
    batches = batches_for(call.module, named, options, is_direct=outer is None)
    if batches is None:
        return _without_mask(call)

    is_padded = has_padding(batches.values())
    if outer is not None:
        # A model may make a mask of ones when it is given none. Only the user's says anything.
        masks = [] if is_padded else [named.get(name) for name in mask_names(options)]
        if not (is_padded or any(x is y for x in masks if x is not None for y in outer.arguments)):
            return _without_mask(call)
        outer.knows_padding = True
        if outer.keeps_batches and may_be_indices(_without_masks(outer.arguments), batches):
            raise PaddingError(
                "the padding is not on the right, and an argument may hold positions."
            )
    counts = [x._batch.count for x in batches.values() if type(x) is PaddedTensor]
    if not is_padded and max(counts, default=0) <= 1:
        return as_stock(call)

    if features is not None:
        with _holding(features, batches):
            output = run_outermost(call, tensors)
        return as_plain(output)
    if outer is not None and (outer.keeps_batches or call.module is outer.encoder):
        return as_batches(run_outermost(call.replaced(batches)))
    return as_plain(run_outermost(call.replaced(batches), tensors))


def _without_masks(arguments: Sequence[object]) -> dict[Key, Tensor]:
    """The plain tensors, but for masks and tokens of a mask's shape, as a second encoder takes."""
    tensors = [x for x in arguments if is_plain(x)]
    if current.trace is not None:
        return dict(enumerate(tensors))
    shapes = [x.shape for x in tensors if x.dim() == 2 and torch.equal(x, x.bool().to(x.dtype))]
    return dict(enumerate(x for x in tensors if x.shape not in shapes))


@contextlib.contextmanager
def _holding(features: Features, batches: Named) -> Iterator[None]:
    """Put the batches into the caller's own dict, since the model may add its results to it."""
    given = {id(batch): features[key] for key, batch in batches.items() if key in features}
    features.update({key: batch for key, batch in batches.items() if key in features})
    try:
        yield
    finally:
        for key, x in [*features.items()]:
            features[key] = given[id(x)] if id(x) in given else as_plain(x)


def _on_plain_tensors(call: Call) -> object:
    if current.compiler is not None:
        call = call._replace(function=current.compiler.as_stock(call.function))
    return call.run()


def as_stock(call: Call) -> object:
    """Run a method with the wrappers of all inner methods turned off."""
    current.wrappers_off = True
    try:
        return _on_plain_tensors(call)
    finally:
        current.wrappers_off = False


def _without_mask(call: Call) -> object:
    """Run a method on its plain tensors. An inner module may still be given a mask."""
    outer, signature = current.plain_call, call.signature
    if outer is not None and not outer.is_generating:
        return _on_plain_tensors(call)
    arguments = call.arguments()
    if outer is None and not (signature.is_forward or any(type(x) in PLAIN for x in arguments)):
        return call.run()
    is_users_call = outer is None and signature.takes_masks
    own = PlainCall(
        arguments, keeps_batches=is_users_call and not is_from_transformers(call.module)
    )
    with plain_call(own):
        try:
            output = _on_plain_tensors(call)
        except (RuntimeError, IndexError) as error:
            if own.keeps_batches and own.knows_padding:
                error.add_note(_NAME_IT)
            raise
    if is_users_call and not own.knows_padding:
        warn_if_batch(call)
    return as_plain(output) if own.keeps_batches and own.knows_padding else output


@contextlib.contextmanager
def plain_call(own: PlainCall) -> Iterator[None]:
    outer, current.plain_call = current.plain_call, own
    try:
        yield
    finally:
        current.plain_call = outer
        if outer is not None:
            outer.knows_padding |= own.knows_padding


def warn_if_batch(call: Call) -> None:
    """Warn once for each model, after a call in which nothing has said where the padding is."""
    settings, options = call.settings, call.settings.options
    is_checked = current.notes is not None  # `check` runs the stock batch on purpose
    if "no mask" in settings.warned or is_checked or not (settings.is_root and mask_names(options)):
        return
    arguments = [*call.named().values()]
    if arguments and isinstance(arguments[0], MutableMapping):
        arguments = [*arguments[0].values()]
    x = next((x for x in arguments if type(x) in PLAIN), None)
    batch_dim = int(0 in (options.dim or ()))
    if x is None or x.dim() < 2 or graph_being_recorded() or x.shape[batch_dim] < 2:
        return
    settings.warned.add("no mask")
    wanted = options.lengths or options.mask or "attention_mask"
    warn(
        f"{type(call.module).__name__} has run as stock on a batch of shape {tuple(x.shape)}, "
        f"because no argument, such as {wanted!r}, says where its padding is. Ask the processor "
        "for return_attention_mask=True, pass exact the whole pipeline, or name the argument with "
        "exact(model, lengths=...) or mask=. If nothing is padded, pass mask=False."
    )
