"""Batch, instance and group norm."""

from .calls import batch_norm, check_groups, group_norm, instance_norm

__all__ = ["batch_norm", "check_groups", "group_norm", "instance_norm"]
