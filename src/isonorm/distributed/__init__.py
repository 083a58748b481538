"""The same answer on any number of ranks, however the samples, positions or classes are split.

Every function takes a `process_group`. None is the world, or a single rank if torch.distributed is
not initialized. All ranks of the group must make the same calls, forward and backward.
"""

from . import _dtensor  # noqa: F401  (it registers the overrides for DTensor)
from ._heads.checkpoints import get_state, set_state
from ._heads.modules import ShardedLinearHead, ShardedMarginHead
from ._heads.training import clip_grad_norm_, exclude_from_ddp
from ._joining import all_cat, all_sum, sync_moments
from ._losses import sharded_cross_entropy, sharded_nll_loss
from ._norms import sync_batch_norm, sync_group_norm, sync_layer_norm, sync_rms_norm
from ._ranking import sharded_accuracy, sharded_topk
from ._shards import class_range
from ._softmax import sharded_entropy, sharded_log_softmax

__all__ = [
    "ShardedLinearHead",
    "ShardedMarginHead",
    "all_cat",
    "all_sum",
    "class_range",
    "clip_grad_norm_",
    "exclude_from_ddp",
    "get_state",
    "set_state",
    "sharded_accuracy",
    "sharded_cross_entropy",
    "sharded_entropy",
    "sharded_log_softmax",
    "sharded_nll_loss",
    "sharded_topk",
    "sync_batch_norm",
    "sync_group_norm",
    "sync_layer_norm",
    "sync_moments",
    "sync_rms_norm",
]
