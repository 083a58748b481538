"""What every layer needs that torch's own get for free."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch import fx, nn

from isonorm._ops.steps import check_activation

_Function = TypeVar("_Function", bound=Callable[..., None])
_STEPS = "residual", "return_residual", "scale", "shift", "gate"

# Our own classes, whose parameters can be read directly. A subclass may compute its parameters, as
# a parametrized layer does.
PLAIN_LAYERS: set[type] = set()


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
    # The options that this layer was built with, each of which is an attribute. No other attribute
    # is taken for one, so a subclass may have an `activation` or a `dim` of its own.
    _option_names: tuple[str, ...] = ()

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
                setattr(self, name, value)
                self._option_names += (name,)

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

    def _running(self) -> tuple[Any, Any]:
        own, get = self._buffers, self.__dict__.get
        if type(self) in PLAIN_LAYERS and "running_mean" in own and "running_var" in own:
            return get("running_mean", own["running_mean"]), get("running_var", own["running_var"])
        return self.running_mean, self.running_var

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
