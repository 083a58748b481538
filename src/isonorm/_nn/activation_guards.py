"""Stop torch's tools that rebuild a batch norm from its attributes, and so drop its activation."""

from typing import NoReturn, Self

from isonorm._core.errors import ArgumentError

from .base import Layer


class _Eps(float):
    """The `eps` of a layer with an activation. Adding it to the variance folds that layer."""

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise ArgumentError(
            "a batch norm with an activation cannot be folded into a convolution, which would drop "
            "the activation. Fold after export, or use float(layer.eps) and apply it yourself."
        )


class _QConfig:
    """`convert_sync_batchnorm` reads this from each layer that it rebuilds. It can still be set."""

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Self:
        if layer is None:
            return self
        if layer._option("activation") is None:
            raise AttributeError("qconfig")
        raise ArgumentError(
            "torch cannot rebuild a batch norm with an activation, since it would drop "
            f"{layer._option('activation')!r}. In place of convert_sync_batchnorm, call "
            "isonorm.convert(model, sync=True). To quantize around it, set layer.qconfig = None."
        )


class GuardsActivation(Layer):
    qconfig = _QConfig()

    @property
    def eps(self) -> float:
        eps = self.__dict__["eps"]
        return eps if self._option("activation") is None else _Eps(eps)

    @eps.setter
    def eps(self, eps: float) -> None:
        self.__dict__["eps"] = float(eps) if isinstance(eps, _Eps) else eps
