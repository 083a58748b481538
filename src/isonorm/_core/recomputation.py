"""How compiled code learns that an eager checkpoint is running it a second time."""

import torch
from torch import Tensor

from isonorm._internals.autograd import in_backward
from isonorm._internals.compiler import exporting
from isonorm._internals.modes import lowering

# `custom_op` would cost several times as much per call. A CUDA graph would replay one answer, so
# the tag keeps the op out. It takes no tensor, so Inductor can call it once, before that graph.
_NAME = "isonorm::is_first_forward"
torch.library.define(_NAME, "(Device device) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
torch.library.impl(
    _NAME, "default", lambda device: torch.full((), not in_backward(), device=device)
)
torch.library.register_fake(_NAME, lambda device: torch.empty((), dtype=torch.bool, device=device))


def is_first_forward(device: torch.device) -> Tensor | None:
    """While compiling, a flag that the graph sets each time it runs. Eager code gets None."""
    is_compiled = lowering.active or (torch.compiler.is_dynamo_compiling() and not exporting())
    return torch.ops.isonorm.is_first_forward.default(device) if is_compiled else None
