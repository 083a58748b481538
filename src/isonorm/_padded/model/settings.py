"""The arguments of `exact`, and what earlier calls have shown about a module."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ..containers import fingerprint
from ..context import Refusal

ATTRIBUTE = "_exact_settings"


class Options(NamedTuple):
    mask: str | bool | None = None
    lengths: str | None = None
    dim: tuple[int, ...] | None = None
    strict: bool = False


class History:
    """What outermost calls have done to the model, which is *steady* if they change nothing."""

    def __init__(self, root: nn.Module, before: "History | None") -> None:
        self.fingerprint, self.calls = fingerprint(root), 1
        self.is_steady: bool = before is not None and before.fingerprint == self.fingerprint


@dataclass(eq=False)
class Settings:
    """An attribute of the module, so that the replicas which `nn.DataParallel` makes share it."""

    options: Options = field(default_factory=Options)
    is_root: bool = False
    # Why methods must be split, by their name and by whether the module is training.
    splits: dict[tuple[str, bool], Refusal] = field(default_factory=dict)
    # By method, mode and flags, since one like `output_attentions` may make a model add hooks.
    histories: dict[tuple[object, ...], History] = field(default_factory=dict)
    # What has had its warning: the names of split methods, "no mask" and "not compiled".
    warned: set[str] = field(default_factory=set)
    # The kinds of calls that Dynamo could not capture.
    uncompiled: set[tuple[object, ...]] = field(default_factory=set)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles name both classes, so they must stay here."""
        return Settings, (self.options, self.is_root)


def settings_of(module: nn.Module) -> Settings | None:
    return module.__dict__.get(ATTRIBUTE)
