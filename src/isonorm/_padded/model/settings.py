"""The arguments of `exact`, and what earlier calls have shown about a module."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..containers import fingerprint
from ..context import Refusal

ATTRIBUTE = "_exact_settings"
Method = tuple[str, bool]  # its name, and whether the module is training


class Options(NamedTuple):
    mask: str | bool | None = None
    lengths: str | None = None
    dim: tuple[int, ...] | None = None
    strict: bool = False


class History:
    """What the outermost calls of one method have done to the model."""

    def __init__(self, root: nn.Module, before: "History | None") -> None:
        self.fingerprint, self.calls = fingerprint(root), 1
        self.is_steady: bool = before is not None and before.fingerprint == self.fingerprint


@dataclass(eq=False)
class Settings:
    """An attribute of the module, so that the replicas which `nn.DataParallel` makes share it."""

    options: Options = field(default_factory=Options)
    is_root: bool = False
    splits: dict[Method, Refusal] = field(default_factory=dict)
    # By method and by the options of the call, since a new one may make a model add hooks.
    histories: dict[tuple[object, ...], History] = field(default_factory=dict)
    # The split methods, "" for a stock batch, and "compile".
    warned: set[str] = field(default_factory=set)
    # The kinds of calls that Dynamo could not capture.
    uncompiled: set[tuple[object, ...]] = field(default_factory=set)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name both classes, so they must stay here."""
        return Settings, (self.options, self.is_root)


def settings_of(module: nn.Module) -> Settings | None:
    return module.__dict__.get(ATTRIBUTE)
