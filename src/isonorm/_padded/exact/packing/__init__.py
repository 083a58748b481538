"""Under `exact`, work is done on the valid positions alone.

A packed batch is its samples joined end to end, as one long sample: (N, T, C) is stored as
(1, total, C), and (N, C, H, W) as (1, C, total, 1). A call that keeps positions apart is then the
same call on that tensor. The model holds a `PackedTensor`, which stands for the padded batch.

A call with no packed form *unpacks* its operands: each becomes, in place and with all its views,
the `PaddedTensor` that it stood for, and the call takes its rule. So does whatever is still alive
when the model returns. So no call ever reads a stale copy.
"""
