"""A rule for each kind of operation. Importing a module registers its rules.

A rule is called as `rule(function, *args, **kwargs)`, so its parameters have torch's names.
"""

from . import (
    along,
    attention,
    autograd,
    borders,
    elementwise,
    indexing,
    joining,
    losses,
    masked,
    metadata,
    norms,
    pooling,
    products,
    ranks,
    recurrent,
    reductions,
    reshape,
    views,
    windows,
    writing,
)

__all__ = [
    "along",
    "attention",
    "autograd",
    "borders",
    "elementwise",
    "indexing",
    "joining",
    "losses",
    "masked",
    "metadata",
    "norms",
    "pooling",
    "products",
    "ranks",
    "recurrent",
    "reductions",
    "reshape",
    "views",
    "windows",
    "writing",
]
