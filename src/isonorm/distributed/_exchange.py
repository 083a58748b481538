"""Collectives that also carry faults, so that bad input on one rank raises on all of them.

A rank that raised by itself would leave the others waiting. So it keeps its error, takes part in
the collective with a blank table, and sends the message along.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import collectives, torch_internals, values
from isonorm._core.errors import ArgumentError

# What checking a call's arguments can raise.
FAULTS = (TypeError, ValueError, IndexError, RuntimeError)

_MESSAGE_WORDS = 48  # of 8 bytes
_MAX_DIMS = 16
_DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class Exchange:
    """One call's traffic. Set `error` to what checking this rank's arguments raised."""

    def __init__(self, x: Tensor, group: collectives.Group) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"the input must be a tensor: got {type(x).__name__}.")
        self.x, self.group = x, group
        self.error: Exception | None = None
        self._unread: list[Tensor] = []

    def require(self, ok: Tensor, culprits: Tensor, rule: str, fix: str) -> None:
        """`values.require`, except that a check which cannot be read now travels as a flag."""
        if values.values_at_hand(ok):
            values.require(ok, culprits, rule, fix)
        else:
            self._unread.append(~ok.all())

    def gather(self, *tables: Tensor | Sequence[float]) -> list[Tensor]:
        """All ranks' tables in one collective, each as float64 with the rank as a new first dim.

        Raises if any rank has an error, or an input of another dtype.
        """
        device, parts = self.x.device, [self._header(), *tables]
        pieces = [
            part.detach().double()
            if isinstance(part, Tensor)
            else torch.tensor(part, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
            for part in parts
        ]
        gathered = collectives.gather(torch.cat([piece.flatten() for piece in pieces]), self.group)
        gathered = self._checked(gathered)
        columns = gathered.split([piece.numel() for piece in pieces], dim=1)
        return [c.view(len(c), *p.shape) for c, p in zip(columns[1:], pieces[1:], strict=True)]

    def sizes(
        self, dim: int, settings: Mapping[str, float], flag: bool = False
    ) -> tuple[list[int], bool]:
        """Each rank's size along `dim`, and whether any set `flag`. This waits for the device.

        Raises unless the ranks agree on all other sizes, on the dtype and on the `settings`.
        """
        x = self.x
        if self.error is None and x.dim() > _MAX_DIMS:
            self.error = ArgumentError(f"the input may have {_MAX_DIMS} dimensions: got {x.dim()}.")
        shape = [*x.shape, *[-1] * _MAX_DIMS][:_MAX_DIMS]
        facts = {"dim": dim, **settings}
        gathered = self.gather(
            shape,
            list(facts.values()),
            [flag],
        )
        shapes, found, flags = gathered[0].long().tolist(), *(t.tolist() for t in gathered[1:])
        for name, column in zip(facts, zip(*found, strict=True), strict=True):
            _require_equal(name, column)
        shapes = [tuple(size for size in shape if size >= 0) for shape in shapes]
        if len({(len(shape), *shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
            raise ArgumentError(
                f"ranks must agree on the input's shape, except along dim {dim}: got {shapes}."
            )
        return [shape[dim] for shape in shapes], any(flag for (flag,) in flags)

    def _header(self) -> Tensor:
        """Whether this rank has a fault, its dtype, and its error message."""
        numbers = [self.error is not None, _DTYPE_CODES[self.x.dtype], *[0] * _MESSAGE_WORDS]
        header = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.error is not None:
            text = str(self.error).encode()[: 8 * _MESSAGE_WORDS]
            header[2:].view(torch.uint8)[: len(text)] = torch.tensor(list(text), device="cpu")
        header = header.to(self.x.device, non_blocking=True)
        for failed in self._unread:
            header = torch.cat([header[:1] + failed, header[1:]])
        return header

    def _checked(self, gathered: Tensor) -> Tensor:
        if self.error is not None and len(gathered) == 1:
            raise self.error
        if not values.values_at_hand(gathered) and self.error is None:
            ok = ((gathered[:, 0] == 0) & (gathered[:, 1] == gathered[0, 1])).all()
            torch_internals.assert_async(
                ok, "a rank has a bad mask, length or argument, or an input of another dtype."
            )
            return torch.where(ok, gathered, 0.0)  # so that no state changes meanwhile
        faults, dtypes = zip(*gathered[:, :2].tolist(), strict=True)
        for rank, fault in enumerate(faults):
            if fault:
                text = bytes(gathered[rank, 2 : 2 + _MESSAGE_WORDS].view(torch.uint8).tolist())
                message = text.rstrip(b"\0").decode(errors="ignore") or "a bad mask or length."
                raise ArgumentError(f"on rank {rank}: {message}") from self.error
        _require_equal("the input's dtype", [_DTYPES[int(code)] for code in dtypes])
        return gathered


def _require_equal(name: str, found: Sequence[Any]) -> None:
    if len(set(found)) > 1:
        raise ArgumentError(f"ranks must agree on {name}: got {list(found)}.")
