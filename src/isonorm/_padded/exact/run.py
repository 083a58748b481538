"""What is known during one try of a model on a batch."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from isonorm._core import torch_internals

from ..padding import Dim, Factor, Padding, counts_along, has_batch
from ..tensor import PaddedTensor, follow_custom_functions
from .aliases import Aliases, storage_of
from .packing.packer import Packer
from .packing.tensor import values_of
from .per_sample import PerSample, batch_place, batched, memory_of, own_dims, sizes_of
from .plain import PlainArguments
from .sizes import number, refuse
from .snapshot import RandomState, Snapshot

# The `Padding` of each batch without a padded dimension that `Run.close` has made plain.
_LEFT_PLAIN = WeakIdKeyDictionary()


class Run:
    def __init__(
        self,
        batches: list[PaddedTensor],
        split: dict[Any, str],
        before: Snapshot,
        random: RandomState,
        frame: int,
        may_pack: bool,
        unpacked: set[tuple[str, bool]],
    ) -> None:
        self.samples = samples = batches[0]._padding.samples
        self.batch: Dim = (Factor(samples, batch=True),)
        padded = [x._padding.dims[d] for x in batches for d in x._padding.padded]
        self.plain = PlainArguments(samples, {f.size for dim in padded for f in dim if not f.batch})
        self.random = random
        self.frame = frame  # the id of the Python frame that began the run
        self.is_transformed = torch_internals.func_transform_active()
        self.has_grad = torch.is_grad_enabled()
        self.is_open = True
        self.aliases = Aliases()
        self.packer = Packer(self.counts_of, self.aliases, may_pack)
        self.unpacked = unpacked  # the kinds of module in which nothing is packed
        self.split = split  # the modules that run sample by sample, and why. It is never changed.
        self.stack: list[nn.Module] = []
        self.failure: Exception | None = None  # raised, and perhaps caught by the model
        self.before: Snapshot | None = before  # None in backward, when nothing is tried again
        self.writes: list[Any] = []  # weak references to the storages that have been written
        self.irreversible: list[str] = []
        self.notes: list[tuple[nn.Module, str, bool]] = []  # (module, reason, the whole module)
        self.unpadded: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.checkpoints: weakref.WeakSet[Any] = weakref.WeakSet()  # known to be followed
        self._sizes: dict[Any, tuple[Dim, tuple[int, ...], Any]] = {}
        self._dims: dict[tuple[int, ...], Dim] = {}
        counts = [self.counts_of(batches[0]._padding.dims[d]) for d in batches[0]._padding.padded]
        self.largest = max(range(samples), key=lambda n: math.prod([each[n] for each in counts]))

    def close(self) -> None:
        """Outside the model, a tensor without padding is plain."""
        self.is_open = False
        self.packer.stop()
        for x in list(self.unpadded.values()):
            if type(x) is PaddedTensor and not x._padding.padded:
                follow_custom_functions([x])
                _LEFT_PLAIN[x] = x._padding
                for name in (
                    "_padding",
                    "_zeroed_at",
                    "_made_without_grad",
                    "_hooked_version",
                    "_from_sizes",
                ):
                    vars(x).pop(name, None)
                x.__class__ = Tensor  # type: ignore[assignment]

    def open(self) -> None:
        self.is_open = True
        for x in list(self.unpadded.values()):
            self.recall(x)

    def recall(self, x: Any) -> None:
        """Track a tensor again that a run has left plain, such as a recurrent state."""
        known = _LEFT_PLAIN.get(x) if type(x) is Tensor else None
        with torch_internals.overrides_ignored():
            if known is not None and known.samples == self.samples and len(known.dims) == x.dim():
                x._padding, x._zeroed_at, x.__class__ = known, None, PaddedTensor
        self.track(x)

    def _known(self, dim: Dim) -> tuple[Dim, tuple[int, ...], Any]:
        key = tuple([(f.size, id(f.lengths), f.batch) for f in dim])
        known = self._sizes.get(key)
        if known is None:
            with torch_internals.overrides_ignored():
                counts = counts_along(dim)
                each = (counts,) * self.samples if isinstance(counts, int) else counts.tolist()
            padded = math.prod([factor.size for factor in dim])
            known = self._sizes[key] = dim, tuple(each), number(padded, each, dim)
            if not has_batch(dim) and not isinstance(counts, int):
                self._dims.setdefault(known[1], dim)  # so that a recomputation finds the same
        return known

    def counts_of(self, dim: Dim) -> tuple[int, ...]:
        """The size that each sample would have along it, alone."""
        return self._known(dim)[1]

    def is_a_size(self, each: tuple[Any, ...]) -> bool:
        return each in self._dims

    def shape_of(self, x: Any) -> list[Any]:
        if type(x) is PerSample:
            return [self.size_for(counts) for counts in sizes_of(x.parts)]
        with torch_internals.overrides_ignored():
            shape = list(x.shape)
        for d, dim in enumerate(x._padding.dims if type(x) is PaddedTensor else ()):
            if dim:
                shape[d] = self._known(dim)[2]
        return shape

    def size_for(self, counts: tuple[int, ...]) -> Any:
        if len(set(counts)) == 1:
            return counts[0]
        return (
            self._known(self._dims[counts])[2]
            if counts in self._dims
            else number(max(counts), counts)
        )

    def track(self, x: Tensor) -> None:
        """A batch without padding is a `PaddedTensor` only as long as the model runs."""
        if type(x) is PaddedTensor and not x._padding.padded:
            self.unpadded[id(x)] = x

    def note_write(self, target: Tensor) -> None:
        for x in memory_of(target):
            storage = storage_of(x)
            if self.before is not None:
                self.before.save(storage)
            self.aliases.note_write(storage)
            values = values_of(x)
            self.writes.append(values.lineage()[-1].storage if values else weakref.ref(storage))

    def note(self, reason: str, whole: bool = False) -> None:
        if self.stack:
            self.notes.append((self.stack[-1], reason, whole))

    def layout(
        self, sizes: list[tuple[int, ...]], partner: Padding | None, source: Padding | None
    ) -> list[Dim]:
        """Dimensions for a batch of such parts, lined up with `partner` from the right."""
        for known in (source, partner):
            for dim in known.dims if known else ():
                if dim:
                    self._known(dim)
        dims = [
            self._dims.setdefault(counts, dim) if dim else dim
            for counts, dim in zip(sizes, own_dims(sizes, source), strict=True)
        ]
        for d in range(-min(len(sizes), len(partner.dims)), 0) if partner else ():
            if partner and partner.dims[d] and self.counts_of(partner.dims[d]) == sizes[d]:
                dims[d] = partner.dims[d]
        if not any(map(has_batch, dims)):
            place = batch_place(sizes, source)
            if place is not None:
                dims[place] = self.batch
            elif sizes:
                dims[0] = self.batch + (dims[0] or (Factor(sizes[0][0]),))
            else:
                refuse("it needs a batch dimension in a single number")
        return dims

    def as_batch(self, x: PerSample, partner: Padding | None = None, rank: int = 0) -> Tensor:
        """A copy of `x` as a `PaddedTensor`, with dimensions added on the left up to `rank`."""
        sizes = sizes_of(x.parts)
        added = max(rank - len(sizes), 0)
        dims = self.layout([(1,) * self.samples] * added + sizes, partner, x.source)
        layout = [[(f.size, f.batch, f.lengths is None) for f in dim] for dim in dims]
        key = layout, sizes, len(self.writes), torch.is_grad_enabled()
        if x._batched is None or x._batched[0] != key:
            with torch_internals.overrides_ignored():
                result: Any = batched([part[(None,) * added] for part in x.parts], dims)
            result._from_sizes, x.last_batch = x._from_sizes, weakref.ref(result)
            if torch.is_grad_enabled() and any(part.requires_grad for part in x.parts):
                return result  # a checkpoint may compute it again, and must save as much
            x._batched = key, result
        return x._batched[1]

    def joined(self, parts: Sequence[Tensor], source: Padding | None) -> Tensor:
        """A batch if the parts have a dimension for it. They must be no views of other tensors."""
        with torch_internals.overrides_ignored():
            kinds = {(part.dim(), part.dtype, part.device, part.layout) for part in parts}
        if len(kinds) == 1 and parts[0].layout is torch.strided and not parts[0].is_quantized:
            sizes = sizes_of(parts)
            if batch_place(sizes, source) is not None:
                result = batched(parts, self.layout(sizes, None, source))
                self.track(result)
                return result
        return PerSample(parts, source)
