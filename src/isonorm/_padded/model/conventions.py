"""How a call on plain tensors says where its padding is: each library's names, in its own sense.

Only the input that the mask describes becomes a batch, with the arguments whose names say that they
hold a value per token. Any other tensor lines up by position when it meets a batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from isonorm._core.devices import fetched, sent
from isonorm._core.errors import ArgumentError
from isonorm._internals.tensors import PLAIN, is_plain

from ..batching import checked_dims, sizes_from_lengths, sizes_from_mask
from ..context import current
from ..errors import PaddingError
from ..indices import followed, is_integer
from ..places import Places
from ..size import Size
from ..tensor import PaddedTensor
from ..traced import TracedPlaces
from .caches import cache_as_batches, is_cached, with_encoder_outputs
from .masks import Key, Named, Replacements, as_batch, if_padded, packed_size, valid_in
from .settings import Options

_TOKENS = ("input_ids", "inputs_embeds")
_AUDIO = ("input_values", "input_features")
# The input that each mask describes. If a call has none of these, it is the first tensor.
_INPUTS = {
    "attention_mask": ("encoder_outputs", *_TOKENS, *_AUDIO),
    "pixel_mask": ("pixel_values",),
    "padding_mask": _AUDIO,
    "src_key_padding_mask": ("src",),
    "position_ids": _TOKENS,
}
_MASKS = tuple(_INPUTS)
PER_TOKEN = (*_TOKENS, "token_type_ids", "mm_token_type_ids", "position_ids", "shift_labels")
_POSITIONS = ("start_positions", "end_positions")
_INDICES = ("logits_to_keep", "mc_token_ids", "cls_index", "entity_position_ids")
_TURN_OFF = "If it does not mark padding, pass mask=False to exact."


def mask_names(options: Options) -> tuple[str, ...]:
    """The names of the arguments that may say where the padding is."""
    if options.lengths is not None or isinstance(options.mask, str):
        return (options.lengths or str(options.mask),)
    return () if options.mask is False else _MASKS


def says_padding(name: str, value: object, options: Options) -> bool:
    """A known name may also hold a mask for pairs of positions, which is left to the model."""
    if value is None or type(value) is PaddedTensor:
        return False
    if name in (options.lengths, options.mask):
        return True
    return isinstance(value, Tensor) and value.dim() == 2 + (name == "pixel_mask")


def batches_for(
    module: nn.Module, named: Named, options: Options, is_direct: bool
) -> Replacements | None:
    """The arguments to replace, or None if nothing in the call says where the padding is.

    `is_direct` tells that the user makes this call, and not the model.
    """
    names = [name for name in mask_names(options) if says_padding(name, named.get(name), options)]
    if not names:
        return None
    read = {key: named[key] for key in (*names, *_POSITIONS) if type(named.get(key)) in PLAIN}
    copies = () if current.trace else zip(read, fetched([*read.values()]), strict=True)
    reader = _Reader(module, named, {**named, **dict(copies)}, options)
    if "position_ids" in names and options.mask is None:
        names.remove("position_ids")
        if options.dim is None and (packed := reader.packed_rows(is_direct)) is not None:
            return reader.with_indices(packed)
    batches: Replacements | None = None
    for name in names:
        try:
            found = reader.by_lengths(name) if name == options.lengths else reader.by_mask(name)
            batches = (batches or {}) | found
        except ArgumentError as error:
            is_named = name in (options.lengths, options.mask)
            if is_named or is_direct:  # a model's inner modules use these names for other masks too
                fix = "" if is_named else f" {_TURN_OFF}"
                raise ArgumentError(f"argument {name!r} does not fit: {error}{fix}") from None
    return batches and reader.with_indices(batches)


def may_be_indices(named: Named, batches: Named) -> list[Key]:
    """The integer arguments that may hold positions, if the padding is not on the right.

    A tensor that has the padded size is not among them: it holds a value for each position.
    """
    sizes = [size for x in batches.values() if type(x) is PaddedTensor for size in x._batch.sizes]
    others = {key: x for key, x in named.items() if key not in batches and is_integer(x)}
    widths = [x.padded for x in sizes if others and x.places and not x.places.is_front]
    return [key for key, x in others.items() if widths and {*widths}.isdisjoint(x.shape[1:])]


class _Reader(NamedTuple):
    """Makes the batches of one call."""

    module: nn.Module
    named: Named
    # The same, with the tensors that are read copied to the host together, in one wait for a GPU.
    host: Named
    options: Options

    def by_lengths(self, name: str) -> Replacements:
        key = self._input_of(name)
        x, lengths = self._tensor_at(key), self.named[name]
        batch_dim, dims = _padded_dims(x, self.options.dim or (1,))
        sizes = sizes_from_lengths(self.host[name], x, dims, batch_dim)
        for size in sizes:
            if size.is_traced:
                TracedPlaces(size, is_plain=True)
            else:
                size.places = Places(size.each, size.padded)
        batches: Replacements = {key: as_batch(x, if_padded(sizes), dims, batch_dim)}
        if isinstance(lengths, Tensor):
            batches[name] = as_batch(lengths)
        return batches

    def by_mask(self, name: str) -> Replacements:
        module, named, host, options = self
        key, mask = self._input_of(name), named[name]
        if not isinstance(mask, Tensor):
            raise ArgumentError(f"it must be a tensor: got {type(mask).__name__}.")
        # A mask may have further dimensions of size 1, as (N, 1, T) has.
        rank = 1 + (len(options.dim) if options.dim else 1 + (name == "pixel_mask"))
        mask_dims = [d for d in range(1, mask.dim()) if mask.dim() == rank or mask.shape[d] > 1]
        valid = valid_in(module, name, host[name])
        valid = valid.reshape(*mask.shape[:1], *[mask.shape[d] for d in mask_dims])
        if key == "encoder_outputs":
            return with_encoder_outputs(named, name, valid)
        x = self._tensor_at(key)
        if is_fixed_window(module, key, x, mask):
            return {}

        dim = options.dim or _usual_dims(module, name, key, x, valid.shape)
        batch_dim, dims = _padded_dims(x, dim)
        cached = valid.shape[-1] - x.shape[dims[0]] if name == "attention_mask" else 0
        cached = cached if cached > 0 and is_cached(named, valid[:, :cached]) else 0
        shape = tuple([x.shape[d] for d in (batch_dim, *dims)])
        if valid[..., cached:].shape != shape:
            raise ArgumentError(
                f"the input {key!r} has shape {tuple(x.shape)}, so along dim={(*dims,)} its mask "
                f"must have shape {shape}: got {tuple(mask.shape)}."
            )
        if current.trace is None and current.compiler is None and len(valid) <= 1 and valid.all():
            return {}

        sizes = if_padded(sizes_from_mask(valid[..., cached:], True))
        mask_sizes = if_padded(sizes_from_mask(valid, True)) if cached else sizes
        batches: Replacements = {key: as_batch(x, sizes, dims, batch_dim)}
        batches[name] = as_batch(mask, mask_sizes, mask_dims)
        if name == "attention_mask" and key in _TOKENS:
            batches = self._per_token(sizes, shape) | batches
            if mask_sizes:
                cache_as_batches(named, shape[0])
        return batches

    def packed_rows(self, is_direct: bool) -> Replacements | None:
        """The batches, if `position_ids` restart within a row, which then holds several samples."""
        module, named, host, _ = self
        key, mask = self._input_of("position_ids"), named.get("attention_mask")
        x, positions = named.get(key), named["position_ids"]
        if not is_plain(x) or not (is_direct or key in _TOKENS) or x.dim() < 2:
            return None
        shape = tuple(x.shape[:2])
        if positions.shape not in (shape, (1, shape[1])) or shape[1] < 2 or not shape[0]:
            return None
        if mask is not None and (not is_plain(mask) or mask.shape != shape):
            return None
        if current.trace is not None:
            if mask is None:
                raise PaddingError(
                    "a graph cannot find packed samples. Pass an attention_mask too."
                )
            last = positions.expand(shape).masked_fill(mask != 1, -1)
            current.trace.conditions.append((last[:, 1:] > last[:, :-1]) | (mask[:, 1:] != 1))
            return None

        # Whether the mask is well-formed is checked by `by_mask`.
        valid = np.ones(shape, bool)
        if mask is not None:
            valid = (host["attention_mask"] == 1).cpu().numpy()
        size = packed_size(np.broadcast_to(host["position_ids"].cpu().numpy(), shape), valid)
        if size is None:
            return None
        expanded = self._replace(named={**named, "position_ids": positions.expand(shape)})
        batches = expanded._per_token([size], shape) | {key: as_batch(x, [size])}
        if mask is not None or (key in _TOKENS and hasattr(module, "config")):
            # Without a mask, transformers would search each sample for packed texts again.
            mask = positions.new_ones(shape) if mask is None else mask
            batches["attention_mask"] = as_batch(mask, [size])
        return batches

    def with_indices(self, batches: Replacements) -> Replacements:
        """Add the arguments that may hold positions, marked so that `indices.py` follows them."""
        has_known_names = type(self.module).__module__.startswith(("transformers.", "peft."))
        suspects = {k: x for k, x in self.named.items() if k in _INDICES or not has_known_names}
        return batches | {key: followed(suspects[key]) for key in may_be_indices(suspects, batches)}

    def _input_of(self, name: str) -> Key:
        """The argument that a mask describes, or "" if the call has no other tensor."""
        if name not in (self.options.lengths, self.options.mask):
            for known in _INPUTS[name]:
                if self.named.get(known) is not None:
                    return known
        tensors = (key for key, x in self.named.items() if isinstance(x, Tensor))
        return next((key for key in tensors if key != name and key not in _INPUTS), "")

    def _tensor_at(self, key: Key) -> Tensor:
        x = self.named.get(key)
        if not isinstance(x, Tensor) or x.dim() < 2 or x.is_nested or x.layout != torch.strided:
            raise ArgumentError("the call has no dense tensor with a batch dimension to describe.")
        return x

    def _per_token(self, sizes: list[Size], shape: tuple[int, ...]) -> Replacements:
        """transformers' arguments that count in tokens, for an input of this (N, T) shape."""
        batches: Replacements = {}
        config = getattr(self.module, "config", None)
        has_no_decoder = getattr(config, "is_encoder_decoder", None) is False
        for name in (*PER_TOKEN, "labels") if has_no_decoder else PER_TOKEN:
            x = self.named.get(name)
            if not is_plain(x) or (name == "labels" and x.is_floating_point()):
                continue
            if name == "position_ids" and x.dim() == 3 and x.shape[1:] == shape:  # (axes, N, T)
                batches[name] = as_batch(x, sizes, dims=[2], batch_dim=1)
            elif x.shape[:2] == shape:
                batches[name] = as_batch(x, sizes)
        for name in _POSITIONS:
            if is_plain(x := self.named.get(name)) and x.numel() == shape[0] and sizes:
                batches[name] = as_batch(sent(_from_own_start(self.host[name], sizes[0]), x.device))
        if getattr(self.named.get("cache_position"), "shape", None) == shape[1:]:
            batches["cache_position"] = None  # the model then finds each sample's from the cache
        return batches


def is_fixed_window(module: nn.Module, key: Key, x: Tensor, mask: Tensor) -> bool:
    """Whisper's (N, bins, T) features are filled up to 30 seconds for a single clip too."""
    if key != "input_features" or x.dim() != 3 or not x.shape[::2] == mask.shape != x.shape[:2]:
        return False
    configs = (getattr(own, "config", None) for own in module.modules())
    return any(hasattr(config, "max_source_positions") for config in configs)


def _usual_dims(
    module: nn.Module, name: str, key: Key, x: Tensor, shape: tuple[int, ...]
) -> tuple[int, ...]:
    """The padded dimensions of the input `x`, by the conventions for a mask of this name."""
    if name == "pixel_mask":
        return -2, -1
    is_audio = name == "padding_mask" or key in _AUDIO
    if is_audio and x.shape[:2] != shape and x.shape[::2] == shape:
        return (2,)  # audio, as (N, channels, T)
    if name == "src_key_padding_mask" and x.shape[:2] == shape[::-1]:
        layers = [m for m in module.modules() if isinstance(m, nn.MultiheadAttention)]
        if x.shape[:2] != shape or not all(layer.batch_first for layer in layers):
            return (0,)
    return (1,)


def _padded_dims(x: Tensor, dim: tuple[int, ...]) -> tuple[int, list[int]]:
    """The batch dimension, which is the first that is not padded, and the padded ones."""
    dims = checked_dims(dim, x.dim(), "dim")
    if len(dims) == x.dim():
        raise ArgumentError(f"dim must leave a dimension for the batch: got {dim} of {x.dim()}.")
    return min({*range(x.dim())} - {*dims}), dims


def _from_own_start(index: Tensor, size: Size) -> Tensor:
    """How many of its sample's valid positions lie before each index."""
    assert size.places is not None
    if size.is_traced and size.places.is_front:
        return index.minimum(size.tensor().view(index.shape))
    each = np.split(size.places.columns(size), np.cumsum(size.each)[:-1])
    own = list(map(np.searchsorted, each, index.flatten().tolist()))
    return index.new_tensor(own).view(index.shape)
