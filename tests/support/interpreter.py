"""Triton's interpreter, made as unforgiving as a GPU, and quicker."""

import contextlib
import dataclasses
from unittest import mock

import numpy
import torch
from triton.runtime import interpreter


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from _tensors(argument)


def _extent(tensor):
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.itemsize


@contextlib.contextmanager
def strict_interpreter():
    """An access outside a kernel's arguments fails, and a masked load with no `other` gives junk.

    The interpreter also patches its language anew for every call of a helper, which takes most of
    its time. Once for each namespace in a launch is enough. And it prepares checks for integer
    overflow that it never makes.
    """
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    launch, patch_language = executor.__call__, interpreter._patch_lang
    load, store = builder.create_masked_load, builder.create_masked_store
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    extents, patched = [], set()

    def launching(self, *arguments, **kwargs):
        extents[:] = map(_extent, _tensors(arguments))
        patched.clear()
        return launch(self, *arguments, **kwargs)

    def patching(function):
        namespace = function.__module__.partition(".")[0]
        if namespace not in patched:
            patched.add(namespace)
            return patch_language(function)

    def check(pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < stop for start, stop in extents), "out of bounds"

    def loading(self, pointers, mask, other, *args, **kwargs):
        check(pointers, mask)
        loaded = load(self, pointers, mask, other, *args, **kwargs)
        if other is None:  # all ones, which is NaN in every float format
            loaded.data.view(f"i{loaded.data.itemsize}")[~mask.data.astype(numpy.bool_)] = -1
        return loaded

    def storing(self, pointers, value, mask, *args, **kwargs):
        check(pointers, mask)
        return store(self, pointers, value, mask, *args, **kwargs)

    with (
        mock.patch.object(interpreter.interpreter_builder, "options", options),
        mock.patch.object(executor, "__call__", launching),
        mock.patch.object(interpreter, "_patch_lang", patching),
        mock.patch.multiple(builder, create_masked_load=loading, create_masked_store=storing),
    ):
        yield
