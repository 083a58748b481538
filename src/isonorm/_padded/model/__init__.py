"""`exact`: where a method needs one number from a batch, it runs once for each sample."""

from .modules import exact, undo_exact, without_exact

__all__ = ["exact", "undo_exact", "without_exact"]
