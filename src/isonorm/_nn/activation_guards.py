"""Stop torch's tools that rebuild a batch norm from its attributes, and so drop its activation."""

import weakref
from typing import NoReturn

import torch

from isonorm._core.errors import ArgumentError

from .base import Layer


class _Eps(float):
    """The `eps` of a layer with an activation. Folding adds it to a tensor, which raises."""

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise ArgumentError(
            "a batch norm with an activation cannot be folded into a convolution, which would drop "
            "the activation. Fold after export, or use float(layer.eps) and apply it yourself."
        )


# By `id(layer)`, the `_Eps` that the layer returned last, while anything still refers to it.
_eps_in_use: "weakref.WeakValueDictionary[int, _Eps]" = weakref.WeakValueDictionary()


class GuardsActivation(Layer):
    @property
    def eps(self) -> float:
        # In torch 2.11, Dynamo takes `self.__dict__["eps"]` for this property, and would recurse.
        eps = super().__getattribute__("__dict__")["eps"]
        if self._option("activation") is not None and not torch.compiler.is_dynamo_compiling():
            eps = _eps_in_use[id(self)] = _Eps(eps)
        return eps

    @eps.setter
    def eps(self, eps: float) -> None:
        self.__dict__["eps"] = float(eps) if isinstance(eps, _Eps) else eps

    @property
    def qconfig(self) -> object:
        """`convert_sync_batchnorm` asks for this after it has built a new layer with our `eps`."""
        if id(self) in _eps_in_use and self._option("activation") is not None:
            raise ArgumentError(
                "another layer has taken the eps of a batch norm with an activation, and would "
                f"drop {self._option('activation')!r}. In place of convert_sync_batchnorm, call "
                "isonorm.convert(model, sync=True). To keep only the number, use float(layer.eps)."
            )
        if "qconfig" not in self.__dict__:
            raise AttributeError("qconfig")
        return self.__dict__["qconfig"]

    @qconfig.setter
    def qconfig(self, qconfig: object) -> None:
        self.__dict__["qconfig"] = qconfig

    @qconfig.deleter
    def qconfig(self) -> None:
        del self.__dict__["qconfig"]

    def __dir__(self) -> list[str]:
        """Hide `qconfig`, or tools that read every attribute, like `getmembers`, would raise."""
        return [name for name in super().__dir__() if name != "qconfig"]
