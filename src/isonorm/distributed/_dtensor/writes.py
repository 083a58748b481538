"""Let autograd see that a DTensor was written in place after a kernel saved its shard.

Such a write raises only the DTensor's version, and not its shard's. Backward would silently read
the new values, whereas for a plain tensor it raises.
"""

import torch
from torch import Tensor

from isonorm._internals.tensors import version, version_holder


class Writes:
    """Watches the versions of the DTensors of one call."""

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, int, Tensor]] = []

    def watch(self, dtensor: Tensor, shard: Tensor) -> None:
        if _is_recording() and not dtensor.is_inference():
            self._watched.append((version_holder(dtensor), version(dtensor), version_holder(shard)))

    def check_before_backward(self, result: Tensor) -> None:
        """Before the backward of `result`, raise the version of each written DTensor's shard."""
        if _is_recording() and result.requires_grad:
            result.register_hook(self._invalidate_shards)

    def _invalidate_shards(self, grad: Tensor) -> None:
        for dtensor, before, shard in self._watched:
            if version(dtensor) != before:
                torch.autograd.graph.increment_version(shard)


def _is_recording() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()
