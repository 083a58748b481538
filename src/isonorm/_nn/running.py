"""Running statistics, which stay in float32 when a layer is cast to 16 bits.

In bfloat16 a mean of 4 no longer moves at a momentum of 0.01, and float16 ends at 65,504.
"""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from .base import PLAIN_LAYERS, Layer


class LayerWithRunningStats(Layer):
    running_mean: Tensor | None
    running_var: Tensor | None

    def _running(self) -> tuple[Tensor | None, Tensor | None]:
        own, get = self._buffers, self.__dict__.get
        if type(self) in PLAIN_LAYERS and "running_mean" in own and "running_var" in own:
            return get("running_mean", own["running_mean"]), get("running_var", own["running_var"])
        return self.running_mean, self.running_var

    def _running_to_update(self) -> tuple[Tensor | None, Tensor | None]:
        """A loader may have assigned 16-bit tensors, as `load_state_dict(assign=True)` does."""
        running = self._running()
        if running[0] is not None and running[0].element_size() == 2:
            self._widen_running()
        return running

    def _widen_running(self) -> None:
        for buffer in self._running():
            if buffer is not None and buffer.element_size() == 2:
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data = buffer.float()

    def _narrow_running(self) -> None:
        """torch's layers need them in the dtype of the weight."""
        weight = self._affine()[0]
        for buffer in self._running():
            if buffer is not None and weight is not None and weight.element_size() == 2:
                buffer.data = buffer.to(weight.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        running = self._running()

        def keeping_width(old: Tensor) -> Tensor:
            new = fn(old)
            if new.element_size() == 2 < old.element_size() and any(old is x for x in running):
                return old.to(new.device, torch.float32)
            return new

        return super()._apply(keeping_width, recurse)
