"""Running statistics, which stay in float32 when a layer is cast to 16 bits.

In bfloat16 a mean of 4 no longer moves at a momentum of 0.01, and float16 ends at 65,504.
"""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from isonorm._ops.steps import Activation

from .base import OWN_CLASSES, Layer


class LayerWithRunningStats(Layer):
    running_mean: Tensor | None
    running_var: Tensor | None
    _known_options = ("activation",)

    def __init__(self, *args: object, activation: Activation = None, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._widen_running()
        self._set_options(activation=activation)

    def _running(self) -> tuple[Tensor | None, Tensor | None]:
        own, get = self._buffers, self.__dict__.get
        if type(self) in OWN_CLASSES and "running_mean" in own and "running_var" in own:
            return get("running_mean", own["running_mean"]), get("running_var", own["running_var"])
        return self.running_mean, self.running_var

    def _widen_running(self) -> None:
        if self._is_converted and not self.training:
            return  # nothing updates them, so they keep the dtype that the model was run with
        for buffer in self._running():
            if buffer is not None and buffer.element_size() == 2:
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data = buffer.float()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._widen_running()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if mode and not torch.compiler.is_compiling():
            self._widen_running()
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: object) -> None:
        """Widen 16-bit values first, since `assign=True` would make them the buffers."""
        for name in "running_mean", "running_var":
            value, own = state.get(prefix + name), self._buffers.get(name)
            if isinstance(value, Tensor) and own is not None and value.element_size() == 2:
                state[prefix + name] = value if own.element_size() == 2 else value.float()
        super()._load_from_state_dict(state, prefix, *args)

    def _narrow_running(self) -> None:
        """torch's layers need the running statistics in the dtype of the weight."""
        weight = self._affine()[0]
        for buffer in self._running():
            if buffer is not None and weight is not None and weight.element_size() == 2:
                buffer.data = buffer.to(weight.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        running = self._running()

        def without_narrowing(old: Tensor) -> Tensor:
            new = fn(old)
            if new.element_size() == 2 < old.element_size() and any(old is x for x in running):
                return old.to(new.device, torch.float32)
            return new

        return super()._apply(without_narrowing, recurse)
