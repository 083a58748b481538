"""Collectives that also carry faults, so that bad input on one rank raises on all of them.

A rank that raised by itself would leave the others waiting. So it keeps its error, joins the
collective with tables of zeros, and sends the message in a header. The header also says which call
the rank is making, since a backend pairs up any two collectives of the same size in bytes.
"""

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from isonorm._core import collectives, values
from isonorm._core.devices import has_assertions, is_capturing, is_eager_cpu, sent, wide_dtype
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import wide
from isonorm._internals.compiler import never_compiled
from isonorm._internals.modes import is_watched
from isonorm._internals.operators import assert_async
from isonorm._ops.checks import check_tensor

# What checking a call's arguments can raise.
FAULTS = (TypeError, ValueError, IndexError, RuntimeError)

# A header has HEADER numbers. The first FACTS must be equal on all ranks: 1 if the rank has no
# fault, the digests of the call and of its shape, the input's dtype, and the settings. The others
# hold the bytes of a text for error messages.
FACTS, HEADER = 24, 72
_MAX_DIMS = 16
_DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class Exchange:
    """What the ranks send each other in one call, which error messages name as `call`.

    Set `error` to what checking this rank's arguments raised. Or else set `settings` and `shape`
    to what all ranks must agree on, with the sizes that vary from step to step in `shape`.
    """

    def __init__(self, x: Tensor, group: collectives.Ranks, call: str = "a call") -> None:
        check_tensor(x)
        self.x, self.group, self.call = x, group, call
        self.error: Exception | None = None
        self.settings: dict[str, float] = {}
        self.shape: Sequence[int] = ()
        self._ok: Tensor | None = None  # the result of the checks that the host cannot read

    def require(self, ok: Tensor, culprits: Tensor, rule: str, fix: str) -> None:
        """`values.require`, except that a result which the host cannot read goes in the header."""
        if is_eager_cpu(ok):
            values.require(ok, culprits, rule, fix)
        else:
            self._ok = ok.all() if self._ok is None else ok.all() & self._ok

    def gather(self, *tables: Tensor | Sequence[float], wait: bool = False) -> list[Tensor]:
        """All ranks' tables in one collective, in `wide_dtype` and stacked along a new first dim.

        Raises if any rank has an error or disagrees. Off the CPU that is an asynchronous
        assertion, unless the caller will `wait` for the tables to reach the CPU.
        """
        pieces = self.pieces(*tables, wait=wait)
        gathered = self.send(pieces)
        return self.received(gathered.cpu() if wait else gathered, pieces, wait)

    def pieces(self, *tables: Tensor | Sequence[float], wait: bool = False) -> list[Tensor]:
        """The header, and the tables as tensors."""
        upload, device = _copied if wait else _constant, self.x.device
        pieces = [wide(t.detach()) if isinstance(t, Tensor) else upload(t, device) for t in tables]
        return [self._header(wait), *pieces]

    def _header(self, wait: bool) -> Tensor:
        x, shape = self.x, collectives.digest("", self.shape)  # which is 0 for no sizes
        ok, call = self.error is None, collectives.digest(self.call)
        rest = [_DTYPE_CODES[x.dtype], *self.settings.values()]
        if wait or not ok or is_eager_cpu(x):
            return self._header_with_text([ok, call, shape, *rest])
        header = _constant([ok, call, 0, *rest, *[0] * (HEADER - 3 - len(rest))], x.device)
        if len(self.shape) == 0 or collectives.world_size(self.group) == 1:
            return header
        # Add the shape's digest as a scalar, or each new shape would need a copy to the device.
        slot = _constant([0, 0, 1, *[0] * (HEADER - 3)], x.device)
        if torch.compiler.is_compiling():
            return header + slot * shape
        return header.add(slot, alpha=shape)

    @never_compiled
    def _header_with_text(self, facts: list[float]) -> Tensor:
        """A header that the host will read. Its text is the error, or else describes the call."""
        call = f"{self.call} with shape {tuple(self.x.shape)}"
        text, dtype = call if self.error is None else str(self.error), wide_dtype(self.x.device)
        code = "d" if dtype == torch.float64 else "f"
        layout = f"{FACTS}{code}{(HEADER - FACTS) * dtype.itemsize}s"
        packed = struct.pack(layout, *facts, *[0] * (FACTS - len(facts)), text.encode())
        return sent(torch.frombuffer(bytearray(packed), dtype=dtype), self.x.device)

    def send(self, pieces: list[Tensor]) -> Tensor:
        """Gather the pieces as one row for each rank, without checking the headers."""
        flat = [piece.flatten() for piece in pieces]
        if self._ok is not None and self.error is None:
            flat = [self._ok.view(1), flat[0][1:], *flat[1:]]
        return collectives.gather(torch.cat(flat), self.group)

    def received(self, gathered: Tensor, pieces: list[Tensor], wait: bool = False) -> list[Tensor]:
        """Check the headers in what `send` returned, and split the rest into tables."""
        is_read = wait or is_eager_cpu(gathered) or not has_assertions(gathered.device)
        if is_read or self.error is not None:
            self._check(gathered)
        else:
            ok = (gathered[:, :FACTS] == pieces[0][:FACTS]).all()
            assert_async(
                ok, "a rank has a bad mask, length or argument, or another call, shape or dtype."
            )
            gathered = torch.where(ok, gathered, 0.0)  # no update before the assertion fires
        columns = gathered.split([piece.numel() for piece in pieces], dim=1)
        return [c.view(len(c), *p.shape) for c, p in zip(columns[1:], pieces[1:], strict=True)]

    def sizes(self, dim: int, flag: bool = False) -> tuple[list[int], bool]:
        """Each rank's size along `dim`, and whether any set `flag`. Other sizes must agree."""
        x = self.x
        if self.error is None and x.dim() > _MAX_DIMS:
            self.error = ArgumentError(f"the input may have {_MAX_DIMS} dimensions: got {x.dim()}.")
        shape = [*x.shape, *[-1] * _MAX_DIMS][:_MAX_DIMS]
        self.settings["dim"] = dim
        shapes, flags = (table.long().tolist() for table in self.gather(shape, [flag], wait=True))
        shapes = [tuple(size for size in shape if size >= 0) for shape in shapes]
        if len({(len(shape), *shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
            raise ArgumentError(
                f"ranks must agree on the input's shape, except along dim {dim}: got {shapes}."
            )
        return [shape[dim] for shape in shapes], any(flag for (flag,) in flags)

    def _check(self, gathered: Tensor) -> None:
        if self.error is not None and len(gathered) == 1:
            raise self.error
        facts = gathered[:, :FACTS].tolist()
        if facts[0][0] and facts.count(facts[0]) == len(facts):
            return
        oks, calls, _, dtypes, *settings = zip(*facts, strict=True)
        texts = [
            bytes(text.view(torch.uint8).tolist()).rstrip(b"\0").decode(errors="ignore")
            for text in gathered[:, FACTS:HEADER]
        ]
        if not all(oks):
            rank = oks.index(0)
            message = texts[rank] or "a bad mask, length or target."
            raise ArgumentError(f"on rank {rank}: {message}") from self.error
        if len(set(calls)) == 1:
            columns = [[_DTYPES[int(code)] for code in dtypes], *settings]
            for name, column in zip(["the input's dtype", *self.settings], columns, strict=False):
                if len(set(column)) > 1:
                    raise ArgumentError(f"ranks must agree on {name}: got {list(column)}.")
        other = next(rank for rank, theirs in enumerate(facts) if theirs != facts[0])
        raise ArgumentError(
            f"ranks must agree on the call, and on the sizes that they do not split: got "
            f"{texts[0] or 'one call'} on rank 0, and {texts[other] or 'another'} on rank {other}. "
            f"{collectives.SAME_CALLS}"
        )


def summed_in_order(
    sums: Tensor, group: collectives.Ranks, forward: str, shape: Sequence[int] = ()
) -> Tensor:
    """The sum of a small table in the backward of a call, with the same bits on every rank."""
    exchange = Exchange(wide(sums), group, f"the backward of {forward}")
    exchange.shape = shape
    return exchange.gather(exchange.x)[0].sum(0)


def _constant(numbers: Sequence[float], device: torch.device) -> Tensor:
    """Numbers on the device. They are copied there once, so that a CUDA graph can hold the call."""
    if is_watched() or torch.compiler.is_compiling():
        return _copied(numbers, device)
    tensor = _kept(tuple(numbers), device)
    if is_capturing(device):
        _captured[id(tensor)] = tensor  # a CUDA graph keeps only the address, so keep it alive
    return tensor


def _copied(numbers: Sequence[float], device: torch.device, waits: bool = False) -> Tensor:
    tensor = torch.tensor(numbers, dtype=wide_dtype(device), device="cpu")
    return tensor.to(device) if waits else sent(tensor, device)


# A later call may be on another stream, so this copy must be complete.
_kept = functools.lru_cache(maxsize=1024)(functools.partial(_copied, waits=True))
_captured: dict[int, Tensor] = {}
