"""How a call on plain tensors says where its padding is: each library's names, in its own sense.

Only the input that the mask describes, and arguments that hold a value per token by their very
name, become batches. Any other tensor lines up by position when it meets a batch.
"""

from typing import Any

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
from .caches import cache_per_sample, is_cached, with_encoder_outputs
from .masks import Named, Padding, packed_samples, padding_of, valid_in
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
NAMES = tuple(_INPUTS)
PER_TOKEN = (*_TOKENS, "token_type_ids", "mm_token_type_ids", "position_ids", "shift_labels")
_POSITIONS = ("start_positions", "end_positions")
_INDICES = ("logits_to_keep", "mc_token_ids", "cls_index", "entity_position_ids")
_TURN_OFF = "If it does not mark padding, pass mask=False to exact."


def names_in(options: Options) -> tuple[str, ...]:
    if options.lengths is not None or isinstance(options.mask, str):
        return (options.lengths or str(options.mask),)
    return () if options.mask is False else NAMES


def says_padding(name: str, value: Any, options: Options) -> bool:
    """A recognized name may also hold a mask for pairs of positions, which is the model's own."""
    if value is None or type(value) is PaddedTensor:
        return False
    if name in (options.lengths, options.mask):
        return True
    return isinstance(value, Tensor) and value.dim() == 2 + (name == "pixel_mask")


def batches_for(
    module: nn.Module, named: Named, options: Options, is_direct: bool
) -> dict[Any, Any] | None:
    """The arguments to replace, or None if nothing in the call says where the padding is.

    `is_direct` tells that the user makes this call, and not the model. `host`, here and below, is
    `named` with the tensors whose values are needed on the host, so that a GPU is waited for once.
    """
    names = [name for name in names_in(options) if says_padding(name, named.get(name), options)]
    if not names:
        return None
    read_names = [name for name in (*names, *_POSITIONS) if type(named.get(name)) in PLAIN]
    read = [named[name] for name in read_names]
    host = {**named, **dict(zip(read_names, read if current.trace else fetched(read), strict=True))}
    if "position_ids" in names and options.mask is None:
        names.remove("position_ids")
        packed = _packed_rows(module, named, host, is_direct) if options.dim is None else None
        if packed is not None:
            return _with_indices(module, named, packed)
    batches: dict[Any, Any] | None = None
    for name in names:
        key = _input_of(name, named, options)
        try:
            reader = _by_lengths if name == options.lengths else _by_mask
            batches = (batches or {}) | reader(module, named, host, name, key, options)
        except ArgumentError as error:
            is_named = name in (options.lengths, options.mask)
            if is_named or is_direct:  # a model's inner modules use these names for other masks too
                fix = "" if is_named else f" {_TURN_OFF}"
                raise ArgumentError(f"argument {name!r} does not fit: {error}{fix}") from None
    return batches and _with_indices(module, named, batches)


def may_be_indices(named: Named, batches: Named) -> list[Any]:
    """See `indices.py`. A tensor that has the padded size holds a value for each position."""
    sizes = [size for x in batches.values() if type(x) is PaddedTensor for size in x._batch.sizes]
    others = {key: x for key, x in named.items() if key not in batches and is_integer(x)}
    widths = [x.padded for x in sizes if others and x.places and not x.places.is_front]
    return [key for key, x in others.items() if widths and {*widths}.isdisjoint(x.shape[1:])]


def _with_indices(module: nn.Module, named: Named, batches: dict[Any, Any]) -> dict[Any, Any]:
    is_known = type(module).__module__.startswith(("transformers.", "peft."))
    keys = may_be_indices(
        {k: x for k, x in named.items() if k in _INDICES or not is_known}, batches
    )
    return batches | {key: followed(named[key]) for key in keys}


def _input_of(name: str, named: Named, options: Options) -> Any:
    if name not in (options.lengths, options.mask):
        for key in _INPUTS[name]:
            if named.get(key) is not None:
                return key
    tensors = (key for key, x in named.items() if isinstance(x, Tensor) and key not in _INPUTS)
    return next((key for key in tensors if key != name), None)


def _tensor_at(named: Named, key: Any) -> Tensor:
    x = named.get(key)
    if not isinstance(x, Tensor) or x.dim() < 2 or x.is_nested or x.layout != torch.strided:
        raise ArgumentError("the call has no dense tensor with a batch dimension to describe.")
    return x


def _padded_dims(x: Tensor, dim: tuple[int, ...]) -> tuple[int, list[int]]:
    dims = checked_dims(dim, x.dim(), "dim")
    if len(dims) == x.dim():
        raise ArgumentError(f"dim must leave a dimension for the batch: got {dim} of {x.dim()}.")
    return min({*range(x.dim())} - {*dims}), dims


def _by_lengths(
    module: nn.Module, named: Named, host: Named, name: str, key: Any, options: Options
) -> dict[Any, Any]:
    x, lengths = _tensor_at(named, key), named[name]
    batch_dim, dims = _padded_dims(x, options.dim or (1,))
    sizes = sizes_from_lengths(host[name], x, dims, batch_dim)
    for size in sizes:
        if size.is_traced:
            TracedPlaces(size, is_plain=True)
        else:
            size.places = Places(size.each, size.padded)
    padding = padding_of(batch_dim, dims, sizes)
    batches = {key: padding.batch(x)}
    if isinstance(lengths, Tensor):
        batches[name] = Padding(0, [], []).batch(lengths)
    return batches


def _by_mask(
    module: nn.Module, named: Named, host: Named, name: str, key: Any, options: Options
) -> dict[Any, Any]:
    mask = named[name]
    if not isinstance(mask, Tensor):
        raise ArgumentError(f"it must be a tensor: got {type(mask).__name__}.")
    count = len(options.dim) if options.dim else 1 + (name == "pixel_mask")
    own = [d for d in range(1, mask.dim()) if mask.dim() == count + 1 or mask.shape[d] > 1]
    valid = valid_in(module, name, host[name]).reshape(
        *mask.shape[:1], *[mask.shape[d] for d in own]
    )
    if key == "encoder_outputs":
        return with_encoder_outputs(named, name, valid)
    x = _tensor_at(named, key)
    if is_fixed_window(module, key, x, mask):
        return {}
    batch_dim, dims = _padded_dims(x, options.dim or _usual_dims(module, name, key, x, valid.shape))
    past = valid.shape[-1] - x.shape[dims[0]] if name == "attention_mask" else 0
    past = past if past > 0 and is_cached(named, valid[:, :past]) else 0
    shape = tuple([x.shape[d] for d in (batch_dim, *dims)])
    if valid[..., past:].shape != shape:
        raise ArgumentError(
            f"the input {key!r} has shape {tuple(x.shape)}, so along dim={(*dims,)} its mask must "
            f"have shape {shape}: got {tuple(mask.shape)}."
        )
    if current.trace is None and current.compiler is None and len(valid) <= 1 and valid.all():
        return {}
    padding = padding_of(batch_dim, dims, sizes_from_mask(valid[..., past:], True))
    whole = padding_of(0, own, sizes_from_mask(valid, True) if past else padding.sizes)
    batches = {key: padding.batch(x), name: whole._replace(dims=own).batch(mask)}
    if name == "attention_mask" and key in _TOKENS:
        batches = _per_token(module, named, host, padding, shape) | batches
        if whole.sizes:
            cache_per_sample(named, shape[0])
    return batches


def is_fixed_window(module: nn.Module, key: Any, x: Tensor, mask: Tensor) -> bool:
    """Whisper's (N, bins, T) features are filled up to 30 seconds for a single clip too."""
    if key != "input_features" or x.dim() != 3 or not x.shape[::2] == mask.shape != x.shape[:2]:
        return False
    configs = (getattr(own, "config", None) for own in module.modules())
    return any(hasattr(config, "max_source_positions") for config in configs)


def _usual_dims(
    module: nn.Module, name: str, key: Any, x: Tensor, shape: tuple[int, ...]
) -> tuple[int, ...]:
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


def _per_token(
    module: nn.Module, named: Named, host: Named, padding: Padding, shape: tuple[int, ...]
) -> dict[Any, Any]:
    """transformers' arguments that count in tokens."""
    batches: dict[Any, Any] = {}
    has_no_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", None) is False
    for name in (*PER_TOKEN, *["labels"] * has_no_decoder):
        x = named.get(name)
        if not is_plain(x) or (name == "labels" and x.is_floating_point()):
            continue
        if name == "position_ids" and x.dim() == 3 and x.shape[1:] == shape:  # a row for each axis
            batches[name] = padding._replace(batch_dim=1, dims=[2]).batch(x)
        elif x.shape[:2] == shape:
            batches[name] = padding._replace(batch_dim=0, dims=[1]).batch(x)
    for name in _POSITIONS:
        if is_plain(x := named.get(name)) and x.numel() == shape[0] and padding.sizes:
            own = _from_own_start(host[name], padding.sizes[0])
            batches[name] = Padding(0, [], []).batch(sent(own, x.device))
    if getattr(named.get("cache_position"), "shape", None) == shape[1:]:
        batches["cache_position"] = None  # the model then finds each sample's own from the cache
    return batches


def _from_own_start(index: Tensor, size: Size) -> Tensor:
    """How many of its sample's valid positions lie before each index."""
    assert size.places is not None
    if size.is_traced and size.places.is_front:
        return index.minimum(size.tensor().view(index.shape))
    each = np.split(size.places.columns(size), np.cumsum(size.each)[:-1])
    own = list(map(np.searchsorted, each, index.flatten().tolist()))
    return index.new_tensor(own).view(index.shape)


def _packed_rows(
    module: nn.Module, named: Named, host: Named, is_direct: bool
) -> dict[Any, Any] | None:
    key, mask = _input_of("position_ids", named, Options()), named.get("attention_mask")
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
            raise PaddingError("a graph cannot find packed samples. Pass an attention_mask too.")
        last = positions.expand(shape).masked_fill(mask != 1, -1)
        current.trace.conditions.append((last[:, 1:] > last[:, :-1]) | (mask[:, 1:] != 1))
        return None
    # Whether the mask is well-formed is checked by `_by_mask`.
    valid = np.ones(shape, bool) if mask is None else (host["attention_mask"] == 1).cpu().numpy()
    padding = packed_samples(np.broadcast_to(host["position_ids"].cpu().numpy(), shape), valid)
    if padding is None:
        return None
    batches = _per_token(
        module, {**named, "position_ids": positions.expand(shape)}, host, padding, shape
    )
    batches[key] = padding.batch(x)
    if mask is not None or (key in _TOKENS and hasattr(module, "config")):
        # Without a mask, transformers would search each sample for packed texts again.
        batches["attention_mask"] = padding.batch(
            positions.new_ones(shape) if mask is None else mask
        )
    return batches
