"""Write api.md, the API reference, from the docstrings. `make docs` runs this."""

import inspect
import re
import textwrap
from pathlib import Path

import isonorm

MODULES = isonorm, isonorm.functional, isonorm.distributed, isonorm.compat
INTRODUCTION = """\
<!-- Built from the docstrings by `make docs`. Edit those, not this page. -->

# API reference

Anything that is not on this page is private. The examples follow these imports:

```pycon
>>> import torch
>>> from torch import nn
```"""


def prose(text):
    """On one line, with the stars of shapes such as (N, *S) kept from turning into italics."""
    pieces = re.split(r"(`.*?`)", " ".join(text.split()))
    return "".join(p if p.startswith("`") else p.replace("*", r"\*") for p in pieces)


def paragraph(text):
    heading, _, body = text.partition(":\n")
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    if text.startswith(" "):
        return f"```text\n{textwrap.dedent(text)}\n```"
    if heading in ("Returns", "Raises"):
        return f"**{heading}** {prose(body)}"
    if heading == "Args":
        arguments = re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
        return "\n".join(f"- `{name}`: {prose(meaning)}" for name, meaning in arguments)
    return prose(text)


def docstring(value):
    return [paragraph(text) for text in inspect.cleandoc(value.__doc__ or "").split("\n\n") if text]


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def is_ours(value):
    return inspect.unwrap(value).__module__.startswith("isonorm")


def constructor(kind):
    """An inherited one is only named, because its arguments depend on the version of torch."""
    if inspect.isfunction(kind.__init__) and is_ours(kind.__init__):
        return call(kind.__name__, kind.__init__)
    base = next(b for b in kind.__mro__ if not is_ours(b) and not b.__name__.startswith("_"))
    if base.__module__.startswith("torch.nn"):
        return f"{kind.__name__}(...)  # the arguments of nn.{base.__name__}"
    return f"class {kind.__name__}({base.__name__})"


def members(kind):
    for name, member in inspect.getmembers_static(kind):
        function = member.fget if isinstance(member, property) else member
        public = not name.startswith("_") and name != "extra_repr"
        if public and inspect.isfunction(function) and is_ours(function):
            usage = call(name, function) if function is member else name
            yield f"- `.{usage}` {' '.join(docstring(function))}".rstrip()


def entry(module, name):
    value = getattr(module, name)
    usage = constructor(value) if inspect.isclass(value) else call(name, value)
    yield f"### {module.__name__}.{name}"
    yield "```text\n" + textwrap.fill(usage, 96, subsequent_indent="    ") + "\n```"
    yield from docstring(value)
    if inspect.isclass(value) and (listed := list(members(value))):
        yield "\n".join(listed)


def link(title, heading):
    return f"[{title}](#{heading.replace('.', '').lower()})"


def page():
    names = {m: [n for n in m.__all__ if getattr(m, n) not in MODULES] for m in MODULES}
    index, sections = ["| Module | Names |", "| --- | --- |"], []
    for module in MODULES:
        prefix = module.__name__
        links = ", ".join(link(f"`{name}`", f"{prefix}.{name}") for name in names[module])
        index.append(f"| {link(f'`{prefix}`', prefix)} | {links} |")
        sections += [f"## {prefix}", *docstring(module), paragraph(f">>> from {prefix} import *")]
        sections += [block for name in names[module] for block in entry(module, name)]
    return "\n\n".join([INTRODUCTION, "\n".join(index), *sections]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
