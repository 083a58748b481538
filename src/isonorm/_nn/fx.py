"""`torch.fx` keeps torch's own layers whole, and ours must ask for that."""

from typing import Any

from torch import fx, nn


def record_as_leaf(module: nn.Module, input: fx.Proxy, *args: Any, **kwargs: Any) -> Any:
    tracer: Any = input.tracer
    path = tracer.path_of_module(module)
    if not path:
        raise fx.proxy.TraceError(
            f"{type(module).__name__} is traced as a leaf, so it cannot be the root. "
            "Wrap it in nn.Sequential."
        )
    return tracer.create_proxy("call_module", path, (input, *args), kwargs)
