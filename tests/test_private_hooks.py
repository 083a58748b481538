"""torch's private names stand only in `isonorm._internals`, and importing us changes no module."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import isonorm

SOURCE = Path(isonorm.__file__).parent
TORCHS = {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.BatchNorm1d(1))}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_hooks(text):
    """A subclass may use the private methods of its base through `self` and `super()`."""
    tree = ast.parse(text)
    roots = {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if path[0] == "torch" and not getattr(node, "level", 0):
                    roots.add(alias.asname or alias.name)
                    yield from filter(is_private, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            is_torchs = owner.split(".")[0] in roots or (
                node.attr in TORCHS and owner not in ("self", "super()")
            )
            is_symbolic = owner.endswith(".node") and node.attr in ("hint", "expr", "shape_env")
            if (is_private(node.attr) and is_torchs) or is_symbolic:
                yield node.attr


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.nn.modules.conv import _ConvNd",
        "from torch import nn; nn.modules.conv._ConvNd",
        "torch._C.anything",
        "layer._parameters",
        "x._version",
        "size.node.hint",
    ],
)
def test_the_search_finds(line):
    assert list(private_hooks(line))


def test_private_hooks_stand_only_in_internals():
    files = [path for path in SOURCE.rglob("*.py") if path.parent.name != "_internals"]
    found = {str(path): hooks for path in files if (hooks := list(private_hooks(path.read_text())))}
    assert len(files) > 100
    assert not found


UNCHANGED = """
import sys, torch, torch.masked, torch.distributed, torch.optim
def contents():
    owners = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == "torch"]
    owners += [torch.Tensor, torch.nn.Module, torch.optim.Optimizer]
    return {(id(x), name): v for x in owners for name, v in vars(x).items() if callable(v)}
before = contents()
import isonorm
after = contents()
changed = [name for (x, name), v in before.items() if after[x, name] is not v]
assert len(before) > 1000 and not changed, changed
"""


def test_importing_patches_nothing():
    subprocess.run([sys.executable, "-c", UNCHANGED], check=True)
