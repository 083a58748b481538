"""Batch, instance and group norm."""

from .calls import (
    batch_norm,
    check_groups,
    checked_batch_norm,
    checked_group_norm,
    group_norm,
    instance_norm,
    too_few,
)
from .function import track

__all__ = [
    "batch_norm",
    "check_groups",
    "checked_batch_norm",
    "checked_group_norm",
    "group_norm",
    "instance_norm",
    "too_few",
    "track",
]
