"""A call of a module's method."""

from typing import Any, NamedTuple

from torch import nn

from ..calls import Function


class Call(NamedTuple):
    module: nn.Module
    name: str
    function: Function  # of the module and the arguments
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(self.module, *self.args, **self.kwargs)

    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def values(self) -> list[Any]:
        return [self.module, *self.arguments()]

    def with_arguments(self, values: list[Any]) -> "Call":
        named = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
        return self._replace(args=tuple(values[: len(self.args)]), kwargs=named)
