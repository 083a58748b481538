"""Let autograd see that a DTensor was written in place after a kernel saved its shard.

Such a write counts against the DTensor's version alone. Backward would read the new values from the
shard, where for a plain tensor it raises.
"""

import torch
from torch import Tensor

from isonorm._internals.tensors import version, version_holder


class Writes:
    """The writes to the DTensors of one call."""

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, int, Tensor]] = []

    def watch(self, dtensor: Tensor, shard: Tensor) -> None:
        if _is_recording() and not dtensor.is_inference():
            self._watched.append((version_holder(dtensor), version(dtensor), version_holder(shard)))

    def pass_on_before(self, result: Tensor) -> None:
        """Before the backward of `result`, count them against the shards too."""
        if _is_recording() and result.requires_grad:
            result.register_hook(self._pass_on)

    def _pass_on(self, grad: Tensor) -> None:
        for dtensor, before, shard in self._watched:
            if version(dtensor) != before:
                torch.autograd.graph.increment_version(shard)


def _is_recording() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()
