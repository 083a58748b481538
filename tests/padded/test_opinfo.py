"""Torch's own samples of every operation: each sample's own result, or an error."""

import contextlib
import functools
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import isonorm
from isonorm import PaddedTensor, PaddingError

from .models import Call

pytestmark = pytest.mark.slow

PER_OPERATION = 12
# Their results are not a function of their arguments.
RANDOM = "empty", "rand", "dropout", "normal", "bernoulli", "multinomial", "uniform", "cauchy"
RANDOM += "exponential", "geometric", "rrelu", "fractional_max", "lowrank", "resize", "gumbel"
# torch writes out of bounds if their other operands do not fit the first, as they do not here.
UNCHECKED = "lu_unpack", "lu_solve", "ldl_solve", "unpool", "segment_reduce", "unsafe", "_bag"


def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    wanted = [op for op in op_db if torch.float64 in op.supported_dtypes("cpu")]
    return [op for op in wanted if not any(word in op.name for word in RANDOM + UNCHECKED)]


def calls_of(op):
    """(function of the first operand, that operand). Operands of its shape vary with it."""
    samples = [s for s in op.sample_inputs("cpu", torch.float64) if is_dense(s.input)]
    samples = [s for s in samples if not s.kwargs.get("dropout_p")]
    for sample in samples[:: max(len(samples) // PER_OPERATION, 1)]:

        def function(x, sample=sample, alike=False):
            def own(value):
                if not isinstance(value, torch.Tensor):
                    return value
                if alike and is_dense(value) and value.shape == sample.input.shape:
                    return (x.cos() + 1).to(value.dtype)
                return value.clone()

            return op(x, *tree_map(own, sample.args), **tree_map(own, sample.kwargs))

        dims = tree_leaves(sample.kwargs.get("dim", sample.args[:1]))
        function.names_dim_0 = any(type(d) is int and d == 0 for d in dims)
        yield function, sample.input
        others = tree_leaves((sample.args, sample.kwargs))
        if any(is_dense(x) and x.shape == sample.input.shape for x in others):
            yield functools.partial(function, alike=True), sample.input


def is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and x.dim() > 0 < x.numel()


def batches_of(function, x):
    """(function, samples, dim): the batch on a new dimension, or in place of the first.

    The samples differ in size, and none has size 1, which alone would broadcast.
    """
    for d, size in enumerate(x.shape):
        lengths = max(size - 1, 1), size, -(-size // 2)
        samples = [x.narrow(d, size - n, n).clone() for n in lengths]
        samples[0] = samples[0].flip(-1)
        if size > 2:
            yield function, samples, d
        if size > 2 and d > 0:
            yield function, [sample[0] for sample in samples], d - 1


def is_own(output, alone, n, count):
    if not isinstance(output, torch.Tensor):
        return output == alone or (type(alone) is int and output == count * alone)
    alone = torch.as_tensor(alone, dtype=None if isinstance(alone, torch.Tensor) else output.dtype)
    if isinstance(output, PaddedTensor):
        parts = [output.unpad()[n]]
    else:  # nothing marks the batch of a plain tensor, and a constant has none
        parts = [output]
        for d in [d for d, size in enumerate(output.shape) if size and size % count == 0]:
            parts += [output.unflatten(d, (count, -1)).select(d, n)]
            parts += [output.unflatten(d, (-1, count)).select(d + 1, n)]
    return any(
        part.dtype == alone.dtype
        and part.squeeze().shape == alone.squeeze().shape
        and torch.allclose(part.squeeze(), alone.squeeze(), 1e-6, 1e-8, equal_nan=True)
        for part in parts
    )


def names_the_batch(function, sample):
    """Whether torch's result for samples of one size is not each one's own, nor a single value."""
    three = sample, sample.flip(-1) * 0.9, sample * 0.8
    try:
        outputs = tree_leaves(function(torch.stack(three)))
        each = [tree_leaves(function(x[None].clone())) for x in three]
        return not all(
            is_own(y, alone, n, 3) or (y.numel() == alone.numel() == 1)
            for n in range(3)
            for y, alone in zip(outputs, each[n], strict=True)
        )
    except Exception:
        return True


def is_of_the_joined(function, samples, dim, outputs):
    """Whether the call names dimension 0, and gives what torch does on the samples end to end."""
    if not getattr(function, "func", function).names_dim_0 or PaddedTensor in map(type, outputs):
        return False
    with contextlib.suppress(RuntimeError, IndexError):
        joined = tree_leaves(function(torch.cat(samples, dim)[None]))
        return all(is_own(*pair, 0, len(samples)) for pair in zip(outputs, joined, strict=True))
    return False


def outcome(function, samples, dim, name):
    try:
        expected = [tree_leaves(function(sample[None].clone())) for sample in samples]
    except Exception:
        expected = None
    batch = isonorm.pad(samples, dim)
    batch = isonorm.as_padded(batch.filled(torch.nan), batch.lengths, dim=dim + 1)
    try:
        outputs = tree_leaves(isonorm.exact(Call(function))(batch))
    except Exception as error:
        if expected is not None and names_the_batch(function, samples[1]):
            return "compares"
        if expected is None or isinstance(error, PaddingError):
            return "invalid" if expected is None else "refused"
        return f"raises {error!r:.200}"
    if expected is None:
        return "lines up"  # as a plain operand does that has the padded size
    for n, alone in enumerate(expected):
        pairs = zip(outputs, alone, strict=True)
        if len(outputs) != len(alone) or not all(is_own(*pair, n, len(samples)) for pair in pairs):
            # These pass on every dimension by its number, and so name the batch.
            is_total = name.startswith(("masked.", "norm")) and outputs[0].numel() == 1
            is_total = is_total or is_of_the_joined(function, samples, dim, outputs)
            return "compares" if is_total or names_the_batch(function, samples[1]) else "wrong"
    return "exact"


def sees_whole_batch(op):
    """`test_exact.py` compares these with the samples joined."""
    function = getattr(nn.functional, op.name.removeprefix("nn.functional."), None)
    names = getattr(getattr(function, "__code__", None), "co_varnames", ())
    return "batch_norm" in op.name or "reduction" in names


@contextlib.contextmanager
def new_memory_as_nan():
    """Some results are never written, such as the circular padding of a sample cropped away."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("part", range(8))
def test_every_operation_gives_each_sample_its_own_result_or_raises(part):
    counts, faults = {"exact": 0, "refused": 0, "invalid": 0, "lines up": 0, "compares": 0}, {}
    with warnings.catch_warnings(), new_memory_as_nan():
        warnings.simplefilter("ignore")
        for op in [op for op in operations()[part::8] if not sees_whole_batch(op)]:
            for call in calls_of(op):
                for i, (function, samples, dim) in enumerate(batches_of(*call)):
                    found = outcome(function, samples, dim, op.name)
                    gc.collect(0)  # an error's traceback holds the batch, which may be large
                    if found in counts:
                        counts[found] += 1
                    else:
                        shapes = [tuple(sample.shape) for sample in samples]
                        faults.setdefault((op.full_name, found[:30]), (found, i, shapes, dim))
    print(counts)
    assert not faults, "\n".join(f"{name}: {fault}" for (name, _), fault in faults.items())
    assert counts["exact"] > 10 * counts["refused"]
