"""`exact`: a model runs on a batch, and each sample gets what it would get alone.

While it runs, every value stands for one value per sample, and is one of:

- a `PaddedTensor`, which here is tracked even if it has a batch dimension and no padding;
- a `PerSample`, which has no batch dimension, as `arange(T)` or `x.max()` has none;
- a `Size` or a `Ratio`, a Python number that differs between the samples;
- a plain value, the same for all, unless it comes from an argument that may have a row per sample.

`dispatch.py` keeps that true through each torch call, and `attempts.py` through each module.
"""

from .modules import exact, undo_exact

__all__ = ["exact", "undo_exact"]
