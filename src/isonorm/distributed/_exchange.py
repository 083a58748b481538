"""Collectives that also carry faults, so that bad input on one rank raises on all of them.

A rank that raised by itself would leave the others waiting. So it keeps its error, takes part in
the collective with a blank table, and sends the message along.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import collectives, torch_internals, values
from isonorm._core.errors import ArgumentError

# What checking a call's arguments can raise.
FAULTS = (TypeError, ValueError, IndexError, RuntimeError)

# A header is a fault flag, the input's dtype, the settings, and the bytes of an error message.
_SETTINGS, _MESSAGE = slice(2, 16), slice(16, 64)
_MAX_DIMS = 16
_DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class Exchange:
    """One call's traffic.

    Set `error` to what checking this rank's arguments raised, or else `settings` to the numbers
    that all ranks must agree on.
    """

    def __init__(self, x: Tensor, group: collectives.Group) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"the input must be a tensor: got {type(x).__name__}.")
        self.x, self.group = x, group
        self.error: Exception | None = None
        self.settings: dict[str, float] = {}
        self._unread: list[Tensor] = []

    def require(self, ok: Tensor, culprits: Tensor, rule: str, fix: str) -> None:
        """`values.require`, except that a check which cannot be read now travels as a flag."""
        if values.values_at_hand(ok):
            values.require(ok, culprits, rule, fix)
        else:
            self._unread.append(~ok.all())

    def gather(self, *tables: Tensor | Sequence[float], wait: bool = False) -> list[Tensor]:
        """All ranks' tables in one collective, each as float64 with the rank as a new first dim.

        Raises if any rank has an error, or another dtype or settings. Off the CPU that is an
        asynchronous assertion, unless the caller is going to `wait` for the device anyway.
        """
        device, parts = self.x.device, [self._header(), *tables]
        pieces = [
            part.detach().double()
            if isinstance(part, Tensor)
            else torch.tensor(part, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
            for part in parts
        ]
        gathered = collectives.gather(torch.cat([piece.flatten() for piece in pieces]), self.group)
        gathered = self._checked(gathered, wait)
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

    def _header(self) -> Tensor:
        numbers = [self.error is not None, _DTYPE_CODES[self.x.dtype], *self.settings.values()]
        numbers += [0] * (_MESSAGE.stop - len(numbers))
        header = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.error is not None:
            room = header[_MESSAGE].view(torch.uint8)
            text = list(str(self.error).encode()[: len(room)])
            room[: len(text)] = torch.tensor(text, device="cpu")
        header = header.to(self.x.device, non_blocking=True)
        if self._unread:
            header = torch.cat([header[:1] + torch.stack(self._unread).any(), header[1:]])
        return header

    def _checked(self, gathered: Tensor, wait: bool) -> Tensor:
        if self.error is not None and len(gathered) == 1:
            raise self.error
        facts = gathered[:, : _SETTINGS.stop]
        if not (wait or self.error is not None or values.values_at_hand(gathered)):
            ok = (facts == facts[0]).all() & (facts[0, 0] == 0)
            torch_internals.assert_async(
                ok, "a rank has a bad mask, length or argument, or another dtype or settings."
            )
            return torch.where(ok, gathered, 0.0)  # so that no state changes meanwhile
        faults, dtypes, *settings = zip(*facts.tolist(), strict=True)
        for rank, fault in enumerate(faults):
            if fault:
                text = bytes(gathered[rank, _MESSAGE].view(torch.uint8).tolist()).rstrip(b"\0")
                message = text.decode(errors="ignore") or "a bad mask, length or target."
                raise ArgumentError(f"on rank {rank}: {message}") from self.error
        _require_equal("the input's dtype", [_DTYPES[int(code)] for code in dtypes])
        for name, column in zip(self.settings, settings, strict=False):
            _require_equal(name, column)
        return gathered


def _require_equal(name: str, found: Sequence[Any]) -> None:
    if len(set(found)) > 1:
        raise ArgumentError(f"ranks must agree on {name}: got {list(found)}.")
