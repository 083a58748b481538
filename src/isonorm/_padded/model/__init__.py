"""`exact`: where a method needs one number from a batch, it runs once for each sample."""

from .modules import exact, undo_exact, without_exact
from .pipelines import is_pipeline

__all__ = ["exact", "is_pipeline", "undo_exact", "without_exact"]
