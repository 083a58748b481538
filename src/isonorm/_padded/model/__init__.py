"""`exact`: make batches of a call's plain tensors, and split the methods that cannot run on them.

Note [A call of an exact model]
`model(input_ids, attention_mask=mask)` takes these steps:

1. `modules.py` has wrapped the modules' methods, and each wrapper hands its `Call` to
   `entry.enter`. For `__call__`, that only runs the hooks, which so see the caller's tensors.
2. For `forward`, it has `conventions.py` replace the mask and `input_ids` with `PaddedTensor`s.
3. `attempts.run_outermost` takes a `Snapshot` of the model, and starts a `Run`.
4. `attempts.run_inner` calls the model's own `forward`. While the `Run` lasts, the wrappers of the
   submodules go straight to `run_inner` too. Simple layers, such as `nn.Linear`, are not wrapped.
   Every torch call goes to `dispatch.py`.
5. If a method needs a padded size as one number, `run_inner` restores the snapshot, and
   `split.py` runs that method once for each sample.
6. `outputs.as_plain` turns the results back into plain tensors.

A call on `PaddedTensor`s skips step 2, and gets batches back. A *plain* tensor is one that is no
`PaddedTensor`, and the *stock* model is the model without `exact`.
"""

from .modules import exact, undo_exact, without_exact
from .pipelines import is_pipeline

__all__ = ["exact", "is_pipeline", "undo_exact", "without_exact"]
