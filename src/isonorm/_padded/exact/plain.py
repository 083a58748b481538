"""Plain arguments that may have a row per sample, such as labels, and all that comes from them.

Every other plain tensor in a model under `exact` is the same for each sample. These are not known
to be, so they line up with the batch position by position, and are never cut.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from isonorm._core import torch_internals

from .calls import Call, names
from .per_sample import TRACKED
from .sizes import NUMBERS, PlainSize, padded_value, refuse
from .trees import leaves

UNCUT = (
    "a plain tensor that may have a row per sample, and there is no telling which part of it is "
    "whose"
)
_TO_PYTHON = names("tolist numpy __array__ __iter__ unbind")
_FOR_A_LOSS = names("to type type_as long float double contiguous flatten squeeze")
_LAYOUTS = names("view reshape expand unflatten broadcast_to")


class PlainArguments:
    def __init__(self, samples: int, padded_sizes: set[int]) -> None:
        self.samples, self.padded_sizes = samples, padded_sizes
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._lists: list[Any] = []
        self._mixed = WeakIdKeyDictionary()  # computed from the rows of several samples
        self._sums = WeakIdKeyDictionary()  # losses that are summed over the samples
        self.exist = False
        self.were_used = False
        self.have_escaped = False  # into Python, from where they may come back as any tensor
        self.batch_was_read = False

    def may_be_batch(self, size: int, d: int) -> bool:
        if self.samples == 1:
            return False
        return size == self.samples or (d == 0 and size > 0 and size % self.samples == 0)

    def may_vary(self, size: int, d: int) -> bool:
        return self.may_be_batch(size, d) or (size > 1 and size in self.padded_sizes)

    def consider(self, value: Any) -> None:
        """Take note of an argument of the model, or of something inside one."""
        if isinstance(value, Tensor):
            if type(value) is Tensor and any(map(self.may_vary, value.shape, range(value.dim()))):
                self.admit(value)
        elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            found = leaves([value])
            is_plain = not any(type(x) in TRACKED for x in found)
            if self.samples > 1 and len(value) == self.samples and is_plain:
                self._lists.append(value)
                self.admit(found, escapes=True)

    def admit(self, value: Any, escapes: bool = False) -> None:
        for x in leaves([value]):
            if type(x) is Tensor:
                self._tensors[id(x)] = x
                self.exist = True
        if escapes and self.samples > 1:
            self.exist = self.have_escaped = True

    def admit_loss(self, loss: Tensor, call: Call) -> None:
        self.admit(loss)
        if self.samples > 1 and call.named().get("reduction") == "sum":
            self._sums[loss] = True

    def is_noted(self, value: Any) -> bool:
        return self.exist and id(value) in self._tensors

    def holds(self, value: Any) -> bool:
        if not self.exist:
            return False
        if not isinstance(value, Tensor):
            return type(value) is PlainSize or any(value is other for other in self._lists)
        if id(value) in self._tensors:
            return True
        if not self.have_escaped or type(value) is not Tensor:
            return False
        with torch_internals.overrides_ignored():
            return value.shape[:1] == (self.samples,)

    def lines_up(self, x: Tensor) -> bool:
        """Whether an ordinary dimension of `x` may meet the batch, or a padded dimension."""
        return self.holds(x) or (self.exist and hasattr(x, "_padding"))

    def is_every_sample(self, index: Any) -> bool:
        if not isinstance(index, Tensor) or not self.holds(index):
            return False
        return index.tolist() == list(range(self.samples))

    def require_absent(self, values: Sequence[Any]) -> None:
        """Refuse to give every sample the whole of a value that may have a row per sample."""
        if self.samples > 1 and any(self.holds(x) and not _is_scalar(x) for x in values):
            refuse(f"it takes {UNCUT}")
        self.require_unmixed(values)

    def require_unmixed(self, values: Iterable[Any]) -> None:
        """Refuse to let what was computed from several samples' rows meet a sample's values."""
        if self._mixed and any(isinstance(x, Tensor) and x in self._mixed for x in values):
            refuse(f"it reduces, or picks from, the rows of {UNCUT}")

    def note_batch_read(self) -> None:
        """The model has seen a batch of 1, which is at odds with an argument that has N rows."""
        self.batch_was_read = self.samples > 1
        self.require_consistent()

    def require_consistent(self) -> None:
        if self.batch_was_read and (self.were_used or self.have_escaped):
            refuse(f"it goes through the batch, or reads its size as a number, beside {UNCUT}")

    def is_laid_out_by(self, call: Call) -> bool:
        """Whether sizes only arrange a plain argument, or scale it by the number of samples."""
        sizes, name = call.tracked, call.effects.name
        if not all(type(x) in NUMBERS for x in sizes) or not call.args:
            return False
        if name == "__getitem__":  # only `mask[:, :T]` keeps positions where they are
            index = call.args[1] if type(call.args[1]) is tuple else call.args[1:]
            stops = {id(item.stop) for item in index if type(item) is slice}
            return all(id(x) in stops and x.dim for x in sizes)
        if name in _LAYOUTS:
            return self.holds(call.args[0])
        is_batch = all(x.is_uniform and x.padded == x.each[0] * self.samples for x in sizes)
        return is_batch and any(isinstance(x, Tensor) and self.holds(x) for x in call.args)

    def call(self, call: Call) -> Any:
        """Make a call on plain arguments and no tracked tensor. Its results are noted too."""
        name, args = call.effects.name, call.args
        flattens = name in ("view", "reshape") and args[1:] in ((-1,), ((-1,),))
        is_for_loss = flattens or call.effects.is_loss or name in _FOR_A_LOSS
        if not is_for_loss and not all(_is_scalar(x) for x in call.values if self.holds(x)):
            self.were_used = True
            self.require_consistent()
        tensors = [x for x in call.values if isinstance(x, Tensor) and self.holds(x)]
        is_sum = any(x in self._sums for x in tensors)
        if is_sum and "div" in name and self._may_stand_for_batch(args[-1]):
            refuse("it divides a summed loss by a number that may be a single sample's batch size")
        had_rows = any(x.shape[:1] == (self.samples,) for x in tensors)
        is_mixed = any(x in self._mixed for x in tensors)
        result = call.with_each(padded_value)
        self.admit([result, call.written], escapes=name in _TO_PYTHON and not _is_scalar(args[0]))
        for x in leaves([result, call.written]):
            if type(x) is Tensor and is_sum and not call.tracked:
                self._sums[x] = True
            if type(x) is Tensor and (is_mixed or (had_rows and self._has_lost_rows(x, call))):
                self._mixed[x] = True
        return result

    def _may_stand_for_batch(self, divisor: Any) -> bool:
        """Python reads the batch size as 1, as it would for a sample alone."""
        return type(divisor) in (int, float) and (self.batch_was_read or divisor == 1)

    def _has_lost_rows(self, result: Tensor, call: Call) -> bool:
        if self.samples == 1 or not any(map(self.holds, call.sources)):
            return False
        return all(size % self.samples for size in result.shape)

    def shape_of(self, x: Tensor) -> torch.Size:
        sizes = [PlainSize(n) if self.may_vary(n, d) else n for d, n in enumerate(x.shape)]
        return torch.Size(sizes)


def _is_scalar(x: Any) -> bool:
    with torch_internals.overrides_ignored():
        return isinstance(x, Tensor) and x.dim() == 0
