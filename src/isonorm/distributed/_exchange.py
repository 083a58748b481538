"""Collectives that also carry faults, so that bad input on one rank raises on all of them.

A rank that raised by itself would leave the others waiting. So it keeps its error, takes part in
the collective with a blank table, and sends the message along.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import collectives, values
from isonorm._core.devices import has_assertions, is_capturing, sent, values_at_hand, wide_dtype
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import wide
from isonorm._internals.modes import is_watched
from isonorm._internals.operators import assert_async
from isonorm._ops.checks import check_tensor

# What checking a call's arguments can raise.
FAULTS = (TypeError, ValueError, IndexError, RuntimeError)

# A header is 1 if the rank has no fault, the input's dtype, the settings, and an error's message.
FACTS, HEADER = 16, 64
_MAX_DIMS = 16
_DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class Exchange:
    """One call's traffic.

    Set `error` to what checking this rank's arguments raised, or else `settings` to the numbers
    that all ranks must agree on.
    """

    def __init__(self, x: Tensor, group: collectives.Ranks) -> None:
        check_tensor(x)
        self.x, self.group = x, group
        self.error: Exception | None = None
        self.settings: dict[str, float] = {}
        self._ok: Tensor | None = None  # the checks that could not be read

    def require(self, ok: Tensor, culprits: Tensor, rule: str, fix: str) -> None:
        """`values.require`, except that a check which cannot be read now travels as a flag."""
        if values_at_hand(ok):
            values.require(ok, culprits, rule, fix)
        else:
            self._ok = ok.all() if self._ok is None else ok.all() & self._ok

    def gather(self, *tables: Tensor | Sequence[float], wait: bool = False) -> list[Tensor]:
        """All ranks' tables in one collective, each wide and with the rank as a new first dim.

        Raises if any rank has an error, or another dtype or settings. Off the CPU that is an
        asynchronous assertion, unless the caller will `wait` for the tables to reach the CPU.
        """
        pieces = self.pieces(*tables, place=_copied if wait else _constant)
        gathered = self.send(pieces)
        return self.received(gathered.cpu() if wait else gathered, pieces, wait)

    def pieces(self, *tables: Tensor | Sequence[float], place: Any = None) -> list[Tensor]:
        """The header, and the tables as tensors."""
        facts = [self.error is None, _DTYPE_CODES[self.x.dtype], *self.settings.values()]
        header, *pieces = (
            wide(part.detach())
            if isinstance(part, Tensor)
            else (place or _constant)(part, self.x.device)
            for part in (facts + [0] * (HEADER - len(facts)), *tables)
        )
        if self.error is not None:
            header = header.clone()
            room = header[FACTS:].view(torch.uint8)
            text = list(str(self.error).encode()[: len(room)])
            room[: len(text)] = torch.tensor(text, device="cpu")
        return [header, *pieces]

    def send(self, pieces: list[Tensor]) -> Tensor:
        """(ranks, all their numbers), unchecked."""
        header, *tables = (piece.flatten() for piece in pieces)
        is_unread = self._ok is not None and self.error is None
        start = [self._ok.view(1), header[1:]] if is_unread else [header]  # type: ignore[union-attr]
        return collectives.gather(torch.cat([*start, *tables]), self.group)

    def received(self, gathered: Tensor, pieces: list[Tensor], wait: bool = False) -> list[Tensor]:
        is_read = wait or values_at_hand(gathered) or not has_assertions(gathered.device)
        if is_read or self.error is not None:
            self._check(gathered)
        else:
            ok = (gathered[:, :FACTS] == pieces[0][:FACTS]).all()
            assert_async(
                ok, "a rank has a bad mask, length or argument, or another dtype or settings."
            )
            gathered = torch.where(ok, gathered, 0.0)  # so that no state changes meanwhile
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
        oks, dtypes, *settings = zip(*gathered[:, :FACTS].tolist(), strict=True)
        for rank, ok in enumerate(oks):
            if not ok:
                text = bytes(gathered[rank, FACTS:HEADER].view(torch.uint8).tolist()).rstrip(b"\0")
                message = text.decode(errors="ignore") or "a bad mask, length or target."
                raise ArgumentError(f"on rank {rank}: {message}") from self.error
        _require_equal("the input's dtype", [_DTYPES[int(code)] for code in dtypes])
        for name, column in zip(self.settings, settings, strict=False):
            _require_equal(name, column)


def _constant(numbers: Sequence[float], device: torch.device) -> Tensor:
    """Numbers on the device. They are copied there once, so that a CUDA graph can hold the call."""
    if is_watched() or torch.compiler.is_compiling():
        return _copied(numbers, device)
    tensor = _kept(tuple(numbers), device)
    if is_capturing(device):
        _captured[id(tensor)] = tensor  # a graph keeps its address, and not the tensor
    return tensor


def _copied(numbers: Sequence[float], device: torch.device, waits: bool = False) -> Tensor:
    tensor = torch.tensor(numbers, dtype=wide_dtype(device), device="cpu")
    return tensor.to(device) if waits else sent(tensor, device)


# A later call may be on another stream, so this copy must be complete.
_kept = functools.lru_cache(maxsize=1024)(functools.partial(_copied, waits=True))
_captured: dict[int, Tensor] = {}


def _require_equal(name: str, found: Sequence[Any]) -> None:
    if len(set(found)) > 1:
        raise ArgumentError(f"ranks must agree on {name}: got {list(found)}.")
