"""What every layer needs that torch's own get for free."""

from typing import Any, NoReturn

from torch import fx, nn


class Layer(nn.Module):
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
