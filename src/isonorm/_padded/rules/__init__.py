"""The rules, by kind of operation. Their import fills the table. `plans.py` says what a rule is."""

from . import (  # noqa: F401
    along,
    attention,
    autograd,
    elementwise,
    factories,
    indexing,
    joining,
    losses,
    metadata,
    norms,
    packed_sequences,
    products,
    recurrent,
    reductions,
    reshape,
    windows,
)
