"""What `check` found."""

from dataclasses import dataclass, field
from typing import NamedTuple

_SHOWN = 12


class Row(NamedTuple):
    """One call of one module, at its worst over the samples."""

    name: str
    kind: str
    error: float
    sample: int


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`. It is true if `ok`, and prints as a table.

    Attributes:
        first_leak: The name, as in `named_modules()`, of the first module that lets the padding
            in: "" for the model's own `forward`, and None if there is none.
        rtol: The largest error that counts as rounding.
        rows: The modules, in the order in which they returned.
        per_sample: For each module that `exact` ran sample by sample, its name and the reason.
    """

    first_leak: str | None
    rtol: float
    rows: tuple[Row, ...]
    per_sample: dict[str, str] = field(default_factory=dict, hash=False)
    _operations: dict[str, str] = field(default_factory=dict, hash=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        """A report that 0.1 pickled lacks the last two fields."""
        vars(self).update({"per_sample": {}, "_operations": {}} | state)

    @property
    def max_error(self) -> float:
        """The largest error of any module's output, relative to that output's largest value."""
        return max(row.error for row in self.rows)

    @property
    def ok(self) -> bool:
        return self.max_error <= self.rtol

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            verdict = f"No leak in {len(self.rows)} outputs"
            worst = max(range(len(self.rows)), key=lambda i: self.rows[i].error)
            shown = sorted({worst, len(self.rows) - 1})
        else:
            where = self.first_leak or "the forward of the model itself"
            verdict = f"Padding leaks first in {where}"
            first = [row.error > self.rtol for row in self.rows].index(True)
            start = max(first - 2, 0)
            shown = sorted({*range(len(self.rows))[start : start + _SHOWN], len(self.rows) - 1})
        table = [("module", "type", "error", "")]
        for previous, i in zip([-1, *shown], shown, strict=False):
            name, kind, error, sample = self.rows[i]
            if i > previous + 1:
                table.append(("...", "", "", ""))
            note = f"leak, worst in sample {sample}" if error > self.rtol else ""
            table.append((name or ("(model)" if kind else "(run)"), kind, f"{error:.1e}", note))
        widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        summary = f"{verdict}: the largest error is {self.max_error:.1e} (rtol {self.rtol:.1e})."
        for what, reasons in (
            ("Sample by sample", self.per_sample),
            ("One operation sample by sample", self._operations),
        ):
            found = [
                f"{what} in {name or 'the model itself'}: {why}." for name, why in reasons.items()
            ]
            lines += found[:_SHOWN]
            if len(found) > _SHOWN:
                lines.append(f"... and {len(found) - _SHOWN} more.")
        return "\n".join([summary, *lines])
