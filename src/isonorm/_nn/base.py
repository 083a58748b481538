"""The base class of isonorm's layers: options that torch's layers lack, and `torch.fx` tracing."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch import fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from isonorm._ops.steps import check_activation

_Class = TypeVar("_Class", bound=type[nn.Module])
_STEPS = "residual", "return_residual", "scale", "shift", "gate"

# The classes of this package, whose parameters can be read directly. A user's subclass may compute
# its parameters, as a parametrized layer does.
OWN_CLASSES: set[type[nn.Module]] = set()


def with_arguments_of(torch_class: type[nn.Module]) -> Callable[[_Class], _Class]:
    """Make a constructor's signature show torch's arguments in place of `*args` and `**kwargs`."""

    def decorate(cls: Any) -> Any:
        constructor, signature = cls.__init__, inspect.signature(torch_class.__init__)
        own = inspect.signature(constructor).parameters.values()
        parameters = [*signature.parameters.values(), *(p for p in own if p.kind is p.KEYWORD_ONLY)]

        @functools.wraps(constructor)  # a new function, since other classes inherit this one too
        def initialize(*args: object, **kwargs: object) -> None:
            constructor(*args, **kwargs)

        cls.__init__ = initialize
        cls.__init__.__signature__ = signature.replace(parameters=parameters)
        return cls

    return decorate


class Layer(nn.Module):
    """An *option* is a setting that torch's layer lacks. It is an attribute only once it is set."""

    _known_options: tuple[str, ...] = ()  # that the class accepts
    _option_names: tuple[str, ...] = ()  # that are set on this layer
    _is_converted = False  # `convert` made it from torch's layer, so it returns torch's strides

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._known_options and self._is_option(name, value):
            self._set_options(**{name: value})
        else:
            super().__setattr__(name, value)

    def _is_option(self, name: str, value: object) -> bool:
        """False if the assignment only shares its name with an option.

        A subclass may have its own `dim`, or apply its own `activation` in its forward. And hooks
        often store a layer's output as its `activation`.
        """
        if name == "activation" and not (isinstance(value, str) or callable(value)):
            return False
        cls: Any = type_before_parametrizations(self)
        has_our_forward = any(cls.forward is ours.forward for ours in OWN_CLASSES)
        return value is not None and (cls in OWN_CLASSES if name == "dim" else has_our_forward)

    def _option(self, name: str, default: object = None) -> Any:
        return getattr(self, name) if name in self._option_names else default

    def _set_options(self, **options: Any) -> None:
        """Store each option that is not None as an attribute."""
        check_activation(options.get("activation"))
        for name, value in options.items():
            if value is not None:
                if not isinstance(value, nn.Module):  # torch won't replace a child with it
                    self._modules.pop(name, None)
                super().__setattr__(name, value)
                self._option_names += (name,) * (name not in self._option_names)

    def extra_repr(self) -> str:
        description = super().extra_repr()
        for name in self._option_names:
            if not isinstance(value := getattr(self, name), nn.Module):  # printed as a child
                description += f", {name}={value!r}"
        return description

    def _affine(self) -> tuple[Any, Any]:
        """`self.weight` and `self.bias`. torch's lookup would take a sixth of a small call."""
        own, get = self._parameters, self.__dict__.get
        if type(self) in OWN_CLASSES and "weight" in own and "bias" in own:
            return get("weight", own["weight"]), get("bias", own["bias"])
        return self.weight, self.bias

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("isonorm._nn."):
            OWN_CLASSES.add(cls)

    def _record_as_leaf(
        self, input: fx.Proxy, mask: object, *steps: object, **kwargs: object
    ) -> Any:
        """Add one `call_module` node, as `torch.fx` does by itself for layers of `torch.nn`."""
        tracer: Any = input.tracer
        path = tracer.path_of_module(self)
        if not path:
            raise fx.proxy.TraceError(
                f"{type(self).__name__} is traced as a leaf, so it cannot be the root. "
                "Wrap it in nn.Sequential."
            )
        given = zip(_STEPS, steps, strict=False)
        kwargs = {k: v for k, v in (*kwargs.items(), *given) if v is not None and v is not False}
        return tracer.create_proxy("call_module", path, (input, mask), kwargs)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile isonorm.{type(self).__name__}. Use torch.export or "
            "torch.jit.trace, or call isonorm.revert(model) first."
        )
