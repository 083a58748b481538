"""The GPU kernels, in Triton. Importing this package imports Triton.

`../geometry.py` views every input as *lines*: the rows of a row norm or softmax, or the channels of
each sample. A position along a line is a *column*. `tiling.py` then cuts that matrix up:

- A *block* is a few neighbouring lines.
- A *tile* is a few columns of a block. It is what a program loads at once.
- A *part* is the run of tiles that one program handles, if a block is too wide for one.

If whole statistics fit in a program's registers, one kernel reads the input and writes the output.
That is called *one pass*. Otherwise each program stores its sums in `partials`, a kernel of
`merging.py` merges those into a table of statistics, and a third kernel writes the output.

Take a group norm of a contiguous (2, 32, 16, 16) input in 8 groups. It has 64 lines of 256 columns.
A block is the 4 lines of a group, so 16 programs run `forward.normalize` in one pass. At 512 × 512
a block is one line of 256 tiles, and 8 tiles make a part. `plan.py` lists the launches for each.
"""

import torch

from .checks import checked_copy
from .plan import prepare
from .tiling import reads_lengths

TABLE_DTYPE = torch.float32  # of the statistics that these kernels save and take

__all__ = ["TABLE_DTYPE", "checked_copy", "prepare", "reads_lengths"]
