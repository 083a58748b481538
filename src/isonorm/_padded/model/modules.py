"""`exact`, and the subclass that it gives each module, whose methods can be split.

A wrapper on the instance would be bound to it: a copy would call the original, and the two would
keep each other alive.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from isonorm._core.errors import ArgumentError
from isonorm._internals.compiler import evaluated_while_compiling

from ..calls import Function
from ..context import current
from ..export import refuse_strict_export
from .attempts import run_inner
from .call import Call, Signature, has_padded_tensor
from .conventions import mask_names
from .entry import enter, with_own_batches
from .generation import METHODS as GENERATION
from .masks import is_from_transformers
from .pipelines import model_of, set_collating
from .settings import ATTRIBUTE, Options, Settings, settings_of

_Module = TypeVar("_Module", bound=nn.Module)
_Model = TypeVar("_Model")

# Their forward is one call of torch's, and so never has to be split.
_LAYERS = "activation batchnorm conv dropout instancenorm linear normalization sparse"
_NEVER_WRAPPED = ("isonorm.", *[f"torch.nn.modules.{name}" for name in _LAYERS.split()])


def exact(
    model: _Model,
    *,
    mask: str | Literal[False] | None = None,
    lengths: str | None = None,
    dim: int | Sequence[int] | None = None,
    strict: bool = False,
) -> _Model:
    """Make a model give every sample of a padded batch what it gives that sample alone.

    A call says where its padding is by an `attention_mask`, `pixel_mask`, `padding_mask` or
    `src_key_padding_mask`, by `position_ids` that restart, or by the argument that `mask` or
    `lengths` names. It then returns plain tensors of the usual shapes, with 0 in the padding. A
    call on a `PaddedTensor` returns such batches.

    Where Python needs one number, as in `range(x.shape[1])`, the innermost method around that code
    is *split*: it runs once for each sample, and a warning says so. State dicts stay as they are,
    and `revert` undoes it.

    Args:
        model: Any module, or a transformers `Pipeline`. It is changed in place, and returned.
        mask: The name of an argument that is true or 1 at the valid positions of the first tensor
            argument. With False, no mask is looked for.
        lengths: The name of an argument that holds the lengths of the first tensor argument.
        dim: The padded dimension of that tensor, or a tuple of them. The default is 1. The batch is
            the first of the other dimensions.
        strict: Raise `PaddingError` where a method would be split.

    >>> class Mean(nn.Module):
    ...     def forward(self, x, lengths):
    ...         return x.sum(1) / x.shape[1]
    >>> x = torch.tensor([[1.0, 2.0, 2.0, 2.0], [5.0, 7.0, 99.0, 99.0]])
    >>> exact(Mean(), lengths="lengths")(x, torch.tensor([4, 2]))
    tensor([1.7500, 6.0000])
    """
    root = model_of(model)
    if not isinstance(root, nn.Module):
        raise TypeError(f"model must be an nn.Module: got {type(root).__name__}. Wrap it in one.")
    if isinstance(root, torch.jit.ScriptModule):
        raise TypeError("exact cannot see inside TorchScript. Wrap the module in an nn.Sequential.")
    modules = [module for module in root.modules() if module is root or _may_be_split(module)]
    options = _checked(modules, mask, lengths, dim, strict)
    for module in modules:
        vars(module)[ATTRIBUTE] = Settings(options, module is root)
        make_exact(module)
    if root is not model:
        set_collating(model, makes_batches=mask is not False)
    return model


def _checked(
    modules: list[nn.Module], mask: object, lengths: object, dim: Any, strict: bool
) -> Options:
    if not (isinstance(mask, str | None) or mask is False) or not isinstance(lengths, str | None):
        got = mask if isinstance(lengths, str | None) else lengths
        raise TypeError(
            f"mask and lengths take the name of one of the model's arguments: got "
            f"{type(got).__name__}. Pass the values when you call the model."
        )
    if mask and lengths:
        raise ArgumentError(f"give one of mask and lengths: got {mask!r} and {lengths!r}.")
    dims = None if dim is None else tuple(dim) if isinstance(dim, Sequence) else (dim,)
    if dims is not None and not (dims and all(type(d) is int for d in dims)):
        raise TypeError(f"dim must name dimensions by integers: got {dim!r}.")
    name = lengths if lengths is not None else mask
    if isinstance(name, str):
        classes = dict.fromkeys(map(type, modules))
        signatures = (Signature(cls, method) for cls in classes for method in _methods_of(cls))
        if not any(x.takes_masks and name in x.declared for x in signatures):
            raise ArgumentError(
                f"{'mask' if lengths is None else 'lengths'}={name!r} names no argument of the "
                f"model, whose forward takes {Signature(type(modules[0]), 'forward').declared}."
            )
    return Options(mask, lengths, dims, bool(strict))


def undo_exact(model: object) -> None:
    """Take away all that `exact` has added to a model or a pipeline."""
    root = model_of(model)
    if root is not model:
        set_collating(model, makes_batches=False)
    for module in root.modules() if isinstance(root, nn.Module) else ():
        vars(module).pop(ATTRIBUTE, None)  # that also turns off any class derived from ours
        if Exact in type(module).__bases__:
            module.__class__ = type(module).__bases__[0]


@contextlib.contextmanager
def without_exact(model: nn.Module) -> Iterator[None]:
    """Give the modules their own classes for a while, for code that reads or replaces those."""
    settings = {module: own for module in model.modules() if (own := settings_of(module))}
    undo_exact(model)
    try:
        yield
    finally:
        for module, own in settings.items():
            if own.is_root or _may_be_split(module):
                vars(module)[ATTRIBUTE] = Settings(own.options, own.is_root)
                make_exact(module)


def _may_be_split(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    forward, home = type(module).forward, type(module).__module__
    if "forward" in vars(module):
        return True
    if forward is nn.Module.forward:
        return not home.startswith("torch.")
    return not (
        home.startswith("isonorm.")
        or str(getattr(forward, "__module__", "")).startswith(_NEVER_WRAPPED)
    )


class Exact:
    """The second base of each subclass that `exact` makes, which marks it.

    Python lets `__class__` change only if the first base stays, so this one can override nothing.
    """

    __slots__ = ()


def _overrides(cls: Any) -> list[Function]:
    """The subclass's methods that tell snapshots of new attributes, and that serve pickle."""

    def __setattr__(self: nn.Module, name: str, value: object) -> None:
        _before_setattr(self)
        cls.__setattr__(self, name, value)

    def register_buffer(self: nn.Module, *args: object, **kwargs: object) -> None:
        _before_setattr(self)
        cls.register_buffer(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[object, ...]:
        """Pickle cannot find the subclass by its name."""
        rebuild, args, *state = cls.__reduce_ex__(self, protocol)
        own = [x.__bases__[0] if isinstance(x, type) and Exact in x.__bases__ else x for x in args]
        return _rebuilt, (rebuild, *own), *state

    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        for name, method in list(state.items()):
            if hasattr(type(method), "stored_with_format_2"):  # see `exact/modules.py`
                state[ATTRIBUTE], state[name] = Settings(), method.own
                if method.own is None:
                    del state[name]
        cls.__setstate__(self, state)
        make_exact(self)

    register_buffer = functools.wraps(cls.register_buffer)(register_buffer)
    return [__setattr__, register_buffer, __reduce_ex__, __setstate__]


def _before_setattr(module: nn.Module) -> None:
    if not is_dynamo_compiling() and current.run is not None:
        for save in current.run.before_setattr:
            save(module)


def _rebuilt(rebuild: Function, *args: object) -> nn.Module:
    """Pickles name this function, so it must stay here."""
    return make_exact(rebuild(*args))


def make_exact(module: _Module) -> _Module:
    """Give a module the subclass. `__call__` is wrapped only where needed, since every call pays.

    The root needs it so that, in a call on `PaddedTensor`s, its hooks are part of the run. So does
    any module with a `forward` on the instance, which hides the subclass's.
    """
    cls, settings = type(module), settings_of(module)
    wraps_call = "forward" in vars(module) or (settings is not None and settings.is_root)
    if Exact in cls.__bases__ or not isinstance(module, Exact):
        cls = cls.__bases__[0] if Exact in cls.__bases__ else cls
        module.__class__ = _exact_class(cls, wraps_call)
    return module


def _exact_class(cls: type[nn.Module], wraps_call: bool) -> type:
    """It has the names of `cls`, by which libraries choose what to initialize, record or shard."""
    for subclass in type.__subclasses__(cls):
        if subclass.__bases__ == (cls, Exact) and ("__call__" in vars(subclass)) == wraps_call:
            return subclass
    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {method.__name__: method for method in _overrides(cls)}
    names = [*_methods_of(cls), *["__call__"] * wraps_call]
    members |= {name: _wrapper(cls, name) for name in names}
    return types.new_class(cls.__name__, (cls, Exact), {}, lambda body: body.update(members))


def _methods_of(cls: type[nn.Module]) -> Iterator[str]:
    for name in dir(cls):
        function = inspect.getattr_static(cls, name, None)
        is_own = name == "forward" or not (name[:2] == "__" or hasattr(nn.Module, name))
        if is_own and inspect.isfunction(function) and not inspect.isgeneratorfunction(function):
            yield name


def _passes_masks(root: nn.Module) -> bool:
    """Whether a model of the user's may give a submodule a mask, and go on with its batches."""
    if is_from_transformers(root):
        return False
    inner = [type(module) for module in root.modules() if module is not root]
    return _takes_any(tuple(mask_names(root.__dict__[ATTRIBUTE].options)), *inner)


@evaluated_while_compiling
def _takes_any(names: tuple[str, ...], *classes: type[nn.Module]) -> bool:
    return any({*names} & {*Signature(cls, "forward").declared} for cls in {*classes})


def _wrapper(cls: type[nn.Module], name: str) -> Function:
    """What takes the place of a method. See Note [A call of an exact model]."""
    is_call, signature, special = name == "__call__", Signature(cls, name), GENERATION.get(name)

    def method(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        function = getattr(cls, name)
        if current.wrappers_off or ATTRIBUTE not in self.__dict__:
            return function(self, *args, **kwargs)
        settings = self.__dict__[ATTRIBUTE]
        options = settings.options

        if is_dynamo_compiling():  # see Note [Compiling]
            from ..compiled import capture

            if capture.is_capturing():
                mask = signature.mask(options, args, kwargs)
                return capture.inner(function, self, mask, args, kwargs)
            if (
                has_padded_tensor(args, kwargs, deep=False)
                or signature.mask(options, args, kwargs) is not None
                or signature.features(options, args, kwargs) is not None
                or (settings.is_root and _passes_masks(self) and not capture.is_fullgraph())
            ):
                refuse_strict_export()
                return capture.compiling(capture.compiler_number(), method, (self, *args), kwargs)
            return function(self, *args, **kwargs)

        run = current.run
        # `__call__` is split only if the instance has its own `forward`, which has no wrapper.
        if run is not None and (run.alone or (is_call and "forward" not in self.__dict__)):
            return function(self, *args, **kwargs)
        call = Call(self, settings, signature, function, args, kwargs)
        if special is not None:
            return special(call)
        if run is None:
            return enter(call)
        if signature.mask(options, args, kwargs) is not None:
            call = with_own_batches(call)
        return run_inner(run, call)

    method.__code__ = method.__code__.replace()  # Dynamo limits the graphs for each code object
    return functools.wraps(getattr(cls, name))(method)
