"""Compare a batched run with unpadded runs, module by module."""

import contextlib
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from isonorm._core.errors import ArgumentError

from .batching import pad
from .calls import Function
from .compare import Tree, copied, error, leaves, tree_of
from .context import current
from .errors import PaddingError
from .report import Report, Row
from .state import full_precision, restored
from .tensor import PaddedTensor

_RTOL = {torch.float64: 1e-6, torch.float32: 5e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_Key: TypeAlias = tuple[str, int]  # a module's name, and how often it has been called before
_OUTSIDE: _Key = "", -1  # the code that calls the model


class _Record(NamedTuple):
    """One call of a module, with its class's name and copies of its first input and its outputs."""

    kind: str
    caller: _Key
    inputs: Tree
    outputs: Tree


def check(
    model: nn.Module,
    samples: Iterable[Tensor],
    dim: int | Sequence[int] = 0,
    *,
    run: Callable[[nn.Module, PaddedTensor], object] | None = None,
    rtol: float | None = None,
) -> Report:
    """Find out whether padding changes a model's answer, and which module lets it in first.

    The model runs in eval mode, without gradients, cuDNN or TF32, on the padded batch and then on
    each sample alone. Its modes, buffers, parameters, attributes and random state are put back.

    Args:
        model: Any module. Every output of every submodule is compared, and kept until then.
        samples: At least two tensors, of different sizes.
        dim: The variable dimension of a sample, or a tuple of them, as in `pad`.
        run: `run(model, batch)` calls the model, by default as `model(batch)` on a
            `PaddedTensor`. To test a plain padded batch, pass the model `batch.filled()`, with
            `batch.mask` or `batch.lengths` if it does its own masking.
        rtol: The largest error that counts as rounding, relative to an output's largest value. By
            the narrowest dtype: 1e-6 for float64, 5e-4 for float32, 2e-2 and 1e-1 for float16
            and bfloat16.

    Returns:
        A report with `ok`, `max_error`, `first_leak` and `per_sample`, which prints as a table.

    Raises:
        PaddingError: If the model uses an operation that cannot be followed. A note names the
            module.

    >>> model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4))
    >>> clips = [torch.randn(2, 50), torch.randn(2, 30)]
    >>> check(model, clips, dim=1).ok
    True
    >>> check(model, clips, dim=1, run=lambda model, batch: model(batch.filled())).first_leak
    '1'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module: got {type(model).__name__}. Wrap it in one.")
    if rtol is not None and not rtol >= 0:
        raise ArgumentError(f"rtol must be non-negative: got {rtol}.")
    samples = list(samples)
    if samples and not isinstance(samples[0], Tensor):
        raise TypeError(
            f"check takes tensors as samples: got {type(samples[0]).__name__}. Pass one field, and "
            "build the call from it in run=."
        )
    batch = pad(samples, dim).detach()
    if all(sample.shape == samples[0].shape for sample in samples):
        raise ArgumentError(
            f"check needs samples of different sizes, or nothing is padded: got {len(samples)} of "
            f"shape {tuple(samples[0].shape)}. Add a shorter one."
        )

    notes: list[tuple[nn.Module, str, bool]] = []
    previous, current.notes = current.notes, notes
    try:
        batched = _calls(model, run, batch)
    finally:
        current.notes = previous
    rows: dict[_Key, Row] = {}
    input_errors: dict[_Key, float] = {}
    found_in_output = set()
    for n, sample in enumerate(samples):
        # By default the sample runs as a plain tensor, so no rule has a part in the reference.
        single = sample.unsqueeze(0).clone() if run is None else pad([sample], dim)
        for key, alone in _calls(model, run, single.detach()).items():
            if key not in batched:
                continue
            call = batched[key]
            worst = error(call.outputs, alone.outputs, n, len(samples), merged=not key[0])
            if worst is not None and not key[0]:
                found_in_output.add(n)
            if worst is not None and (key not in rows or worst > rows[key].error):
                rows[key] = Row(key[0], call.kind, worst, n)
            before = error(call.inputs, alone.inputs, n, len(samples)) or 0.0
            input_errors[key] = max(input_errors.get(key, 0.0), before)
    if not rows:
        raise ArgumentError(
            "check found no output with a batch dimension to compare. Have run= return a tensor "
            "with a row per sample."
        )
    if len(found_in_output) < len(samples):
        warnings.warn(
            "check could not find each sample in the model's output, so it compared only the "
            "submodules. Have run= return a tensor with a row per sample.",
            stacklevel=2,
        )

    if rtol is None:
        dtypes = {x.dtype for call in batched.values() for x in leaves(call.outputs)}
        rtol = max(_RTOL.get(dtype, 0.0) for dtype in dtypes | {torch.float64})
    order = [key for key in batched if key in rows]
    leak = next((key for key in order if rows[key].error > rtol), None)
    # A module whose input is already wrong is not to blame: the code that called it is.
    while leak is not None and leak[0] and input_errors.get(leak, 0.0) > rtol:
        leak = batched[leak].caller
    per_sample, operations = _by_name(model, notes)
    return Report(leak and leak[0], rtol, tuple(rows[key] for key in order), per_sample, operations)


def _by_name(model: nn.Module, notes: list[tuple[nn.Module, str, bool]]) -> list[dict[str, str]]:
    """The modules that ran sample by sample, and those in which only an operation did."""
    names = {module: name for name, module in model.named_modules()}
    modules: dict[str, str] = {}
    operations: dict[str, str] = {}
    for module, reason, whole in sorted(notes, key=lambda note: not note[2]):
        if module in names:
            is_leaf = next(module.children(), None) is None
            (modules if whole or is_leaf else operations).setdefault(names[module], reason)
    return [modules, operations]


def _calls(model: nn.Module, run: Function | None, batch: Tensor) -> dict[_Key, _Record]:
    """Run the model once. The calls of its modules are in the order in which they return."""
    names = {module: name for name, module in model.named_modules()}
    calls: dict[_Key, _Record] = {}
    repeats: Counter[str] = Counter()
    stack: list[tuple[_Key, Tree]] = [(_OUTSIDE, [])]

    def copies(value: object, first: bool = False) -> Tree:
        """A later layer may write to the tensors in place."""
        tree = tree_of(value)
        return copied([*itertools.islice(leaves(tree), 1)] if first else tree)

    def enter(module: nn.Module, args: object, kwargs: object) -> None:
        if current.run is not None and current.run.alone:  # only the split module is compared
            return
        name = names[module]
        stack.append(((name, repeats[name]), copies((args, kwargs), first=True)))
        repeats[name] += 1

    def leave(module: nn.Module, args: object, output: object) -> None:
        if current.run is not None and current.run.alone:
            return
        while stack[-1][0][0] != names[module]:  # a try that `exact` has given up
            stack.pop()
        key, inputs = stack.pop()
        calls[key] = _Record(type(module).__name__, stack[-1][0], inputs, copies(output))

    device = next(model.parameters(), batch).device
    with restored(model), full_precision(device), torch.no_grad(), contextlib.ExitStack() as hooks:
        model.eval()
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        try:
            output = model(batch) if run is None else run(model, batch)
        except PaddingError as refusal:
            refusal.add_note(f"It was raised in {stack[-1][0][0] or 'the model itself'}.")
            raise
        if run is not None or ("", 0) not in calls:
            calls[_OUTSIDE] = _Record("", _OUTSIDE, [], copies(output))
    return calls
