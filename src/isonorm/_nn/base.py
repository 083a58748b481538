"""What every layer needs that torch's own get for free."""

from typing import Any, NoReturn

from torch import fx, nn

# Our own classes. A subclass may compute its parameters, as a parametrized layer does.
PLAIN_LAYERS: set[type] = set()


class Layer(nn.Module):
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

    def _record_as_leaf(self, input: fx.Proxy, *args: Any, **kwargs: Any) -> Any:
        """`torch.fx` keeps the layers of `torch.nn` whole. Ours must ask for that."""
        tracer: Any = input.tracer
        path = tracer.path_of_module(self)
        if not path:
            raise fx.proxy.TraceError(
                f"{type(self).__name__} is traced as a leaf, so it cannot be the root. "
                "Wrap it in nn.Sequential."
            )
        return tracer.create_proxy("call_module", path, (input, *args), kwargs)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile isonorm.{type(self).__name__}. Use torch.export or "
            "torch.jit.trace, or call isonorm.revert(model) first."
        )
