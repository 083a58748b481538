"""The tensor subclass, and the few helpers from which every rule is built.

Padding may hold anything, so a rule that would read it fills it first. Backward needs as much care,
since 0 · NaN is NaN, and filling before every operation would be slow. So a tensor is either

- *zeroed*: its padding is 0, and whatever gradient reaches the padding is discarded upstream; or
- *open*: its padding is arbitrary, and its consumers send exactly 0 back to it.

A rule zeroes an operand if it reads the padding, or if it could turn a zero gradient into another.
Norms return zeroed tensors and activations keep them so, which saves most of those fills.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from isonorm._core import torch_internals

from . import callers
from .context import on_whole_batch, switched
from .errors import Refusal, explained
from .fill import fill
from .padding import Dim, Factor, Padding, counts_along, has_batch, is_tracked
from .registry import RULES, TRACKED_RULES, Function, key_of, name_of

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_MISPLACED = "a padded tensor is given where its rule expects a plain one"


class PaddedTensor(Tensor):
    """A padded batch whose lengths follow it through torch's operations.

    Each operation gives every sample the result that it would get alone, or raises `PaddingError`.
    One that leaves no padded dimension, such as a mean over time, returns a plain tensor. Make one
    with `pad` or `as_padded`.

    >>> import isonorm, torch
    >>> batch = isonorm.pad([torch.tensor([[1.0, 2.0, 3.0, 4.0]]), torch.tensor([[5.0, 7.0]])], -1)
    >>> pooled = torch.nn.AvgPool1d(2)(batch)
    >>> pooled.lengths
    tensor([2, 1])
    >>> pooled.unpad()
    [tensor([[1.5000, 3.5000]]), tensor([[6.]])]
    >>> batch.mean(dim=(1, 2))
    tensor([2.5000, 6.0000])
    >>> pooled.packed()[1]
    tensor([0, 2, 3])
    """

    __module__ = "isonorm"
    _padding: Padding
    _zeroed_at: tuple[int, bool] | None
    _made_without_grad = False
    _hooked_version = -1
    _bypass: Any = None  # under `exact`: where calls that took its packed form send its gradient
    _from_sizes = False  # under `exact`: computed from sizes, and from no sample's values

    def __new__(cls, *args: Any, **kwargs: Any) -> "PaddedTensor":
        raise TypeError("a PaddedTensor needs lengths: make it with isonorm.pad or as_padded.")

    @property
    @on_whole_batch
    def lengths(self) -> Tensor:
        """Each sample's size along the padded dimensions, in their order: int64, (N,) or (N, k)."""
        padding = self._padding
        columns: list[Any] = [counts_along(padding.dims[d]) for d in padding.padded]
        return torch.stack(columns, 1).squeeze(1)

    @property
    @on_whole_batch
    def mask(self) -> Tensor:
        """True at valid positions. It has this tensor's rank, and broadcasts against it."""
        return self._padding.mask(self.device).clone()

    @on_whole_batch
    def filled(self, value: float = 0.0) -> Tensor:
        """A plain copy with `value` in the padding."""
        follow_custom_functions([self])
        with torch_internals.subclasses_ignored():
            return fill(self, self._padding.mask(self.device), value)

    @on_whole_batch
    def unpad(self) -> list[Tensor]:
        """The samples as plain tensors, without the padding and the batch dimension."""
        follow_custom_functions([self])
        with torch_internals.subclasses_ignored():
            return samples_of(self, keepdim=False)

    @on_whole_batch
    def packed(self) -> tuple[Tensor, Tensor]:
        """`(values, offsets)`: the valid positions of all samples, and where each sample starts.

        There must be one padded dimension. `values` is `(total, *the other dimensions)`, and
        `offsets` is int64, (N + 1,), on the device of the lengths.
        """
        follow_custom_functions([self])
        with torch_internals.subclasses_ignored():
            return self._padding.packed(plain(self))

    def __repr__(self) -> str:  # type: ignore[override]
        with switched(run=None):
            data = repr(self.filled().detach()).replace("\n", "\n" + " " * len("PaddedTensor("))
            lengths = self.lengths.tolist() if self._padding.padded else None
        return f"PaddedTensor({data}, lengths={lengths})"

    def __format__(self, format_spec: str) -> str:
        return object.__format__(self, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # As a plain tensor, the data goes from a DataLoader's worker through shared memory.
        with torch_internals.subclasses_ignored():
            dims = [[tuple(factor) for factor in dim] for dim in self._padding.dims]
            return unpickled, (self.detach().requires_grad_(self.requires_grad), dims)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        _, (data, dims) = self.__reduce_ex__(None)
        return unpickled(copy.deepcopy(data, memo), dims)

    @classmethod
    @torch_internals.never_compiled_alone
    def __torch_function__(
        cls, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        key, kwargs = key_of(func), kwargs or {}
        if torch.compiler.is_compiling():
            torch_internals.admit_to_compiled_graphs(cls)
        follow_custom_functions([*args, *kwargs.values()])
        if key in TRACKED_RULES:
            return TRACKED_RULES[key](func, *args, **kwargs)
        try:
            if key not in RULES:
                raise Refusal("it has no rule")
            if kwargs:
                kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
                if kwargs.pop("out", None) is not None:
                    raise Refusal("it writes to out=", "Use the value that it returns.")
            with torch_internals.subclasses_ignored():
                return RULES[key](func, *args, **kwargs)
        except Refusal as refusal:
            error = explained(refusal, name_of(func))
        if not torch.compiler.is_compiling() and callers.is_trainer():
            return func(*callers.for_trainer(args), **callers.for_trainer(kwargs))
        raise error  # torch 2.11 cannot compile `raise ... from`


def follow_custom_functions(values: Sequence[Any]) -> None:
    """Track the backward of a user's `autograd.Function`, which knows nothing of padding.

    torch does not dispatch `apply`. What shows is its forward: inputs that require a gradient are
    used with grad mode off, and results that were made so turn up later with a past.
    """
    if torch.compiler.is_compiling():
        return
    for x in values:
        if isinstance(x, PaddedTensor):
            if x._made_without_grad or not torch.is_grad_enabled():
                with torch_internals.subclasses_ignored():
                    if x.requires_grad:
                        # A view that was made and written without grad has no past to ask for.
                        with contextlib.suppress(RuntimeError):
                            _hook_gradients(x)
        elif type(x) in (list, tuple) and x and isinstance(x[0], Tensor):
            follow_custom_functions(x)


def _hook_gradients(x: PaddedTensor) -> None:
    padding, node = x._padding, x.grad_fn
    if x._made_without_grad and isinstance(node, BackwardCFunction):
        node.register_prehook(functools.partial(_marked_gradients, x.output_nr, padding))
        node.register_hook(_plain_gradients)
    x._made_without_grad = False
    if not torch.is_grad_enabled() and x._hooked_version != torch_internals.version(x):
        x._hooked_version = torch_internals.version(x)
        x.register_hook(functools.partial(_without_padding, padding))


def _marked_gradients(at: int, padding: Padding, grads: Sequence[Any]) -> tuple[Any, ...]:
    with torch_internals.subclasses_ignored():
        return tuple(
            wrap_view(grad, padding) if i == at and grad is not None else grad
            for i, grad in enumerate(grads)
        )


def _plain_gradients(grads: Sequence[Any], _: Any) -> tuple[Any, ...]:
    return tuple(grad.filled() if isinstance(grad, PaddedTensor) else grad for grad in grads)


def _without_padding(padding: Padding, grad: Tensor | None) -> Tensor | None:
    with torch_internals.subclasses_ignored():
        return None if grad is None else fill(grad, padding.mask(grad.device), 0)


def wrap(result: Tensor, dims: Sequence[Dim] | Padding, zeroed: bool = False) -> Tensor:
    """Mark a tensor that the caller has just made. It stays plain unless `is_tracked(dims)`.

    Pickles from 0.1 call this function, with `Factor`s.
    """
    if not isinstance(dims, Padding):
        if not is_tracked(dims):
            return plain(result)
        dims = Padding(dims)
    if dims.samples == 1 and dims.batch_dim is not None and result.shape[dims.batch_dim] != 1:
        # What was taken for the dimension of a batch of one has turned out to hold features.
        return wrap(result, [() if has_batch(dim) else dim for dim in dims.dims], zeroed)
    if not torch.compiler.is_dynamo_compiling() and torch_internals.is_fake(result):
        result = plain(result)
        result.__class__ = _traced_class(type(result))
    elif isinstance(result, PaddedTensor) or torch.compiler.is_compiling():
        result = result.as_subclass(PaddedTensor)
    else:
        # `as_subclass` makes a view, and autograd copies the gradient of a view that is later
        # written in place, as by every ReLU of a ResNet.
        result.__class__ = PaddedTensor
    return mark(result, dims, zeroed)


@functools.cache
def _traced_class(fake: type) -> type:
    """The exporter's stand-in for a tensor must keep its own class too."""
    return type("PaddedTensor", (PaddedTensor, fake), {})


def unpickled(data: Tensor, dims: list[list[tuple[Any, ...]]]) -> Tensor:
    """Rebuild a pickled batch. It takes only tensors and lists, so `weights_only` may allow it."""
    return wrap(data, [tuple([Factor(*factor) for factor in dim]) for dim in dims])


torch.serialization.add_safe_globals([unpickled])


def wrap_view(x: Tensor, dims: Sequence[Dim] | Padding) -> Tensor:
    """`wrap`, for a tensor that others hold too, and that must stay as it is."""
    return wrap(x.view_as(x), dims)


def mark(x: Any, padding: Padding, zeroed: bool) -> Tensor:
    x._padding = padding
    x._zeroed_at = _stamp(x) if zeroed else None
    if not torch.compiler.is_compiling():
        x._made_without_grad = not torch.is_grad_enabled()
    return x


def like(x: Tensor, result: Tensor, keeps_zero: bool = False) -> Tensor:
    """Mark a result that has the positions of `x`."""
    if result is x:
        return x
    return wrap(result, padding_of(x), keeps_zero and has_zero_padding(x))


def plain(x: Tensor) -> Tensor:
    return x[...] if isinstance(x, PaddedTensor) else x


def padding_of(x: Tensor) -> Padding:
    if not isinstance(x, PaddedTensor):
        raise Refusal(_MISPLACED)
    return x._padding


def require_plain(*operands: Any) -> None:
    if any(isinstance(operand, PaddedTensor) for operand in operands):
        raise Refusal(_MISPLACED)


def dims_of(x: Tensor) -> list[Dim]:
    return list(x._padding.dims) if isinstance(x, PaddedTensor) else [()] * x.dim()


def mask_of(x: Tensor) -> Tensor:
    _require_lengths_in_backward()
    return padding_of(x).mask(x.device)


def _require_lengths_in_backward() -> None:
    """torch hands back as a plain tensor whatever a saved-tensor hook has packed."""
    if not torch.compiler.is_compiling() and torch_internals.saving_through_hooks():
        raise Refusal(
            "it runs in a reentrant checkpoint, or another autograd.Function, whose inputs lose "
            "their lengths to the saved-tensor hooks of an outer checkpoint or of save_on_cpu",
            "Checkpoint with use_reentrant=False, pass x.filled() and x.lengths, and call "
            "as_padded inside.",
        )


def filled(x: Tensor, value: Any) -> Tensor:
    return fill(x, mask_of(x), value)


def _stamp(x: Tensor) -> tuple[int, bool] | None:
    """A tensor counts as zeroed until any alias is written, or it gets a new past in autograd.

    Inference tensors count no writes, and a compiler fuses the fills, so neither is ever zeroed.
    """
    if torch.compiler.is_compiling() or x.is_inference():
        return None
    return torch_internals.version(x), x.requires_grad


def has_zero_padding(x: Any) -> bool:
    return isinstance(x, PaddedTensor) and x._zeroed_at is not None and x._zeroed_at == _stamp(x)


def zero_padding(x: Tensor) -> Tensor:
    """`x` with zeros in its padding, where no gradient passes. A plain tensor has none."""
    _require_lengths_in_backward()
    if not isinstance(x, PaddedTensor) or not x._padding.padded or has_zero_padding(x):
        return x
    return wrap(filled(x, 0), x._padding, zeroed=True)


def records_grad(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(operand, Tensor) and operand.requires_grad for operand in operands
    )


def zero_padding_for_grad(x: Tensor, *others: Any) -> Tensor:
    """`x`, for an operation that keeps positions apart: only its backward needs the zeros."""
    return zero_padding(x) if records_grad(x, *others) else x


def samples_of(x: Tensor, keepdim: bool) -> list[Tensor]:
    padding = padding_of(x)
    dims = [dim or (Factor(size),) for dim, size in zip(padding.dims, x.shape, strict=True)]
    factors = [factor for dim in dims for factor in dim]
    lengths = [None if f.lengths is None else f.lengths.tolist() for f in factors]
    data = plain(x).reshape([factor.size for factor in factors])
    samples = []
    for n in range(padding.samples):
        index = [
            slice(n, n + 1) if factor.batch else slice(None if sizes is None else sizes[n])
            for factor, sizes in zip(factors, lengths, strict=True)
        ]
        sample = data[tuple(index)]
        sizes = iter(sample.shape)
        sample = sample.reshape([math.prod([next(sizes) for _ in dim]) for dim in dims])
        if not keepdim and padding.batch_dim is not None and len(dims[padding.batch_dim]) == 1:
            sample = sample.squeeze(padding.batch_dim)
        samples.append(sample)
    return samples
