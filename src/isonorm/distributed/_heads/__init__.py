"""Classification heads whose classes are split across ranks, with logits computed in tiles."""
