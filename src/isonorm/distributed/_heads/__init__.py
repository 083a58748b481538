"""Classification heads whose classes are split across ranks, and whose logits are never held."""
