"""What the processor that a kernel is compiled for can do."""

from typing import Any


def has(context: Any, *features: str) -> bool:
    """Whether it has all of these features, by LLVM's names."""
    enabled = context.codegen().magic_tuple()[2].split(",")
    return all(f"+{feature}" in enabled for feature in features)


def is_arm(context: Any) -> bool:
    return context.codegen().magic_tuple()[0].startswith(("aarch64", "arm64"))
