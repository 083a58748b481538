"""What every layer needs that torch's own get for free."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch import fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from isonorm._ops.steps import check_activation

_Function = TypeVar("_Function", bound=Callable[..., None])
_STEPS = "residual", "return_residual", "scale", "shift", "gate"

# Our own classes, whose parameters can be read directly. A subclass may compute its parameters, as
# a parametrized layer does.
PLAIN_LAYERS: set[type[nn.Module]] = set()


def extending(torchs: Callable[..., None]) -> Callable[[_Function], _Function]:
    """Show torch's arguments in the signature of a constructor that passes them on."""

    def sign(own: Any) -> Any:
        signature, added = inspect.signature(torchs), inspect.signature(own).parameters.values()
        parameters = [
            *signature.parameters.values(),
            *(p for p in added if p.kind is p.KEYWORD_ONLY),
        ]
        own.__signature__ = signature.replace(parameters=parameters)
        return own

    return sign


class Layer(nn.Module):
    # The options that the class knows, and those that this layer has, each as an attribute.
    _known_options: tuple[str, ...] = ()
    _option_names: tuple[str, ...] = ()
    _is_converted = False  # from torch's layer, whose strides it then returns

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._known_options and self._is_option(name, value):
            self._take_options(**{name: value})
        else:
            super().__setattr__(name, value)

    def _is_option(self, name: str, value: object) -> bool:
        """A subclass may have its own `dim`, or apply its own `activation` in its forward.

        Hooks often store a layer's output as its `activation`.
        """
        if name == "activation" and not (isinstance(value, str) or callable(value)):
            return False
        cls: Any = type_before_parametrizations(self)
        has_our_forward = any(cls.forward is ours.forward for ours in PLAIN_LAYERS)
        return value is not None and (cls in PLAIN_LAYERS if name == "dim" else has_our_forward)

    @property
    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def _option(self, name: str, default: Any = None) -> Any:
        return getattr(self, name) if name in self._option_names else default

    def _take_options(self, **options: Any) -> None:
        """Keep those that are not None as attributes."""
        check_activation(options.get("activation"))
        for name, value in options.items():
            if value is not None:
                if not isinstance(value, nn.Module):  # which torch lets no other value replace
                    self._modules.pop(name, None)
                super().__setattr__(name, value)
                self._option_names += (name,) * (name not in self._option_names)

    def _with_options(self, description: str) -> str:
        """An activation that is a module is printed as a child."""
        options = {name: v for name, v in self._options.items() if not isinstance(v, nn.Module)}
        return ", ".join([description, *(f"{name}={value!r}" for name, value in options.items())])

    def _affine(self) -> tuple[Any, Any]:
        """`self.weight` and `self.bias`. torch's lookup would take a sixth of a small call."""
        own, get = self._parameters, self.__dict__.get
        if type(self) in PLAIN_LAYERS and "weight" in own and "bias" in own:
            return get("weight", own["weight"]), get("bias", own["bias"])
        return self.weight, self.bias

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("isonorm._nn."):
            PLAIN_LAYERS.add(cls)

    def _record_as_leaf(self, input: fx.Proxy, mask: Any, *steps: Any, **kwargs: Any) -> Any:
        """`torch.fx` keeps the layers of `torch.nn` whole. Ours must ask for that."""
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
