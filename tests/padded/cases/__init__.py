"""The table of operations. Each is ordinary model code, for a batch of any size.

`x` is (N, 4, T), (N, 4, H, W) or (N, 4, D, H, W), and `p(*shape)` is a parameter.
"""

from .grids import IMAGES, spatial
from .mixing import PRODUCTS, REDUCTIONS
from .positions import ELEMENTWISE, VIEWS

_GROUPS = {
    "elementwise": (1, ELEMENTWISE),
    "view": (1, VIEWS),
    "product": (1, PRODUCTS),
    "reduction": (1, REDUCTIONS),
    "image": (2, IMAGES),
    **{f"{k}d": (k, spatial(k)) for k in (1, 2, 3)},
}
CASES = {
    f"{group}: {name}": (k, case)
    for group, (k, cases) in _GROUPS.items()
    for name, case in cases.items()
}
