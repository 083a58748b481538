"""Machine code on the disk. A file is used only if it is whole, and made from the current source.

Numba's own cache checks neither: it would run a file that a full disk has cut short.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

import numba

# The modules of a kernel must import each other in this style, and `from . import` on one line.
_IMPORT = re.compile(r"^from (\.[\w.]*|isonorm[\w.]*) import ([\w, ]*)", re.MULTILINE)


def cached(name: str, target: object, source: object, make: Callable[[], bytes]) -> bytes:
    """Load the code of that name and target, or `make` and save it if its source has changed."""
    place = hashlib.sha256(repr((target, __file__)).encode()).hexdigest()[:16]
    paths = [folder / f"{name}-{place}.nbc" for folder in _folders()]

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(repr(source).encode() + code).digest()

    for path in paths:
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == checksum(stored[32:]):
                _log("loaded from", path)
                return stored[32:]
    code = make()
    for path in paths:
        with contextlib.suppress(OSError):
            _write(path, checksum(code) + code)
            _log("saved to", path)
            break
    return code


def writable_folder() -> Path | None:
    """Where new code goes."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            _write(probe := folder / uuid.uuid4().hex, b"")
            probe.unlink()
            return folder
    return None


def _folders() -> list[Path]:
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR) / "isonorm"]
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__", Path(users) / "isonorm"]


def _write(path: Path, content: bytes) -> None:
    """Other processes see the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _log(event: str, path: Path) -> None:
    if numba.config.DEBUG_CACHE:
        print(f"[cache] data {event} {path}")


@functools.cache
def sources_of(module: str) -> str:
    """A digest of a module's source, and that of all that it imports from this package."""
    found: dict[str, str] = {}
    waiting = [module]
    while waiting:
        imported = sys.modules.get(name := waiting.pop())
        if imported is not None and imported.__file__ and name not in found:
            found[name] = Path(imported.__file__).read_text(encoding="utf-8")
            for origin, names in _IMPORT.findall(found[name]):
                package = importlib.util.resolve_name(origin, imported.__package__)
                submodules = [f"{package}.{part}" for part in names.split(", ")]
                waiting += submodules if origin == "." else [package]
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()
