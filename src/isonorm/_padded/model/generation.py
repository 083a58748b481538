"""transformers' `generate`, whose loop runs as stock. Each of its calls of the model is exact.

The cache holds batches from one call to the next. What is left to do here is what the loop itself
gets wrong: it needs the padding on one side, and some logits processors read it as tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isonorm._core.devices import sent

from ..batching import as_padded
from ..containers import reachable
from ..context import PlainCall, current, without_mode
from ..tensor import PaddedTensor
from .attempts import run_inner
from .call import Call
from .conventions import PER_TOKEN, is_fixed_window, mask_names, says_padding
from .entry import as_stock, enter, plain_call, warn_if_batch
from .masks import Key, Named, Replacements, valid_in
from .outputs import CACHES, as_plain

_MASK = "attention_mask"
_INPUTS = ("inputs", "input_values", "input_features", *PER_TOKEN)
_CACHE_KIND, _CHUNKS = "cache_implementation", "prefill_chunk_size"
# The logits processors that read or count the prompt's tokens.
_READ_THE_PROMPT = """
    RepetitionPenalty NoRepeatNGram SequenceBias NoBadWords MinLength Watermark ForcedBOSToken
    EncoderRepetitionPenalty EncoderNoRepeatNGram
""".split()  # noqa: SIM905

Processor = Callable[[Tensor, Tensor], Tensor]


def generate(call: Call) -> object:
    model, named, run = call.module, call.named(), current.run
    inputs: dict[Key, Tensor] = {k: named[k] for k in _INPUTS if isinstance(named.get(k), Tensor)}
    if not inputs and call.args and isinstance(call.args[0], Tensor):
        inputs = {next(iter(named)): call.args[0]}
    batches = [x for x in inputs.values() if type(x) is PaddedTensor]
    is_theirs = hasattr(model, "generation_config") or "transformers." in type(model).__module__
    # One that takes the prompts by name, as BLIP's does, works on them before it calls the loop.
    is_the_loop = is_theirs and not {"input_ids", _MASK} <= {*call.signature.declared}
    if not (is_the_loop and all(map(_is_sequence, batches))):
        return enter(call) if run is None else run_inner(run, call)

    current.run = None  # the loop leaves it, if a model of the user's calls `generate` on its batch
    try:
        with without_mode():
            if batches:
                return _on_batches(call, inputs, batches[0], is_outermost=run is None)
            return _on_plain_tensors(call, inputs)
    finally:
        current.run = run


def _is_sequence(x: PaddedTensor) -> bool:
    """Whether it is (N, T, ...), and padded along T if at all."""
    is_padded = x.dim() > 1 and type(x.shape[1]) is not int
    return x._layout.batch_dim == 0 and x.dim() > 1 and x._layout.axes == is_padded


def _marks_padding(mask: object, call: Call) -> bool:
    options = call.settings.options
    return _MASK in mask_names(options) and says_padding(_MASK, mask, options)


def _on_plain_tensors(call: Call, inputs: dict[Key, Tensor]) -> Any:
    model: Any = call.module
    named, outer = call.named(), current.plain_call
    own, moved = PlainCall((), is_generating=True), {}
    if getattr(model.config, "is_encoder_decoder", False):
        own.encoder = model.get_encoder()
    if _marks_padding(named.get(_MASK), call):
        mask = named[_MASK]
        if outer is not None:
            outer.knows_padding = True
        if any(is_fixed_window(model, name, x, mask) for name, x in inputs.items()):
            return as_stock(call)
        valid = valid_in(model, _MASK, mask)
        own.knows_padding = bool(valid.all())
        if own.knows_padding and len(mask) == 1:
            return as_stock(call)
        if not own.knows_padding:
            moved = _to_one_side(named, inputs, valid, is_left=own.encoder is None)
            call = _without_fixed_sizes(call, named)
    with plain_call(own):
        output = as_plain(call.replaced(moved).run())
    first = next(iter(inputs), "")
    if first in moved and own.encoder is None and inputs[first].dim() == 2:
        _put_back_prompts(getattr(output, "sequences", output), inputs[first], moved[first])
    if outer is None and not own.knows_padding:
        warn_if_batch(call)
    return output


def _put_back_prompts(tokens: Any, prompts: Tensor, moved: Any) -> None:
    """If the result starts with the prompts whose padding was moved, give it the caller's."""
    starts = tokens[:, : prompts.shape[1]].unflatten(0, (len(prompts), -1))
    if torch.equal(starts[:, 0], moved.to(tokens)):
        with torch.inference_mode(tokens.is_inference()):
            starts.copy_(prompts[:, None])


def _without_fixed_sizes(call: Call, named: Named) -> Call:
    """A static cache would keep the padding, and a chunk of the prompt may hold only padding."""
    config = named.get("generation_config") or getattr(call.module, "generation_config", None)
    options: dict[str, object] = {}
    if "static" in str(named.get(_CACHE_KIND, getattr(config, _CACHE_KIND, None))):
        options[_CACHE_KIND] = "dynamic"
    if named.get(_CHUNKS, getattr(config, _CHUNKS, None)) is not None:
        options[_CHUNKS] = None
    return call._replace(kwargs=call.kwargs | options)


def _to_one_side(
    named: Named, inputs: dict[Key, Tensor], valid: np.ndarray, is_left: bool
) -> Replacements:
    """Move all padding to one side, since the loop goes on from each row's last column."""
    mask = named[_MASK]
    replaced: Replacements = {}
    inputs = {name: x for name, x in inputs.items() if x.shape[:2] == mask.shape}
    if inputs and not valid[:, -1 if is_left else 0].all():
        order = torch.from_numpy((valid == is_left).argsort(1, kind="stable"))
        rows = torch.arange(len(mask), device="cpu")[:, None]
        for name, x in (inputs | {_MASK: mask}).items():
            replaced[name] = x[sent(rows, x.device), sent(order, x.device)]
    for name in CACHES if inputs else ():
        # The loop reads a cache's length as one number. Without it, the prompt is computed again.
        held = reachable([named.get(name)])
        is_static = "Static" in type(named.get(name)).__name__
        if is_static or held.batches or (replaced and any(map(Tensor.numel, held.tensors))):
            replaced[name] = None
    return replaced


def _on_batches(
    call: Call, inputs: dict[Key, Tensor], first: PaddedTensor, is_outermost: bool
) -> object:
    """Each sample of the result has its prompt and its new tokens.

    If the user has made the call, a sample stops at its first end-of-sequence token.
    """
    model: Any = call.module
    named = call.named()
    mask = first.mask.flatten(1).expand(-1, first.filled().shape[1]).long()
    plain = {
        name: x.filled()
        for name, x in named.items()
        if type(x) is PaddedTensor and (name in inputs or not x._layout.axes)
    } | {_MASK: mask}
    call = call.replaced(plain)
    call = call if _MASK in named else call._replace(kwargs=call.kwargs | {_MASK: mask})
    output = _on_plain_tensors(call, {name: plain.get(name, x) for name, x in inputs.items()})

    tokens = getattr(output, "sequences", output)
    has_prompt = first.dim() == 2 and not model.config.is_encoder_decoder
    new = tokens[:, mask.shape[1] * has_prompt :]
    config = named.get("generation_config") or model.generation_config
    ends = named.get("eos_token_id", config.eos_token_id) if is_outermost else None
    is_end = torch.isin(new, new.new_tensor([] if ends is None else ends))
    is_end[:, 0] &= not model.config.is_encoder_decoder  # a decoder may start with that token
    tokens = as_padded(new, mask=is_end.cumsum(1) <= is_end, dim=1)
    if has_prompt:
        owners = torch.arange(len(new), device="cpu") // (len(new) // len(mask))
        tokens = torch.cat([first[owners], tokens], 1)
    if isinstance(output, Tensor):
        return tokens
    output.sequences = tokens
    return output


def logits_processors(call: Call) -> object:
    """Build the processors that read the prompt once for each sample, without its padding."""
    model: Any = call.module
    processors: Any = call.run()
    named = call.named()
    mask: Any = (named.get("model_kwargs") or {}).get(_MASK)
    prompts = named.get("encoder_input_ids")
    if not _marks_padding(mask, call):
        return processors
    if type(prompts) is not Tensor or prompts.shape != (len(prompts), mask.shape[1]):
        return processors
    valid = valid_in(model, _MASK, mask)[:: len(mask) // len(prompts)]
    has_prompt = not model.config.is_encoder_decoder
    alone: list[Any] = []
    for i, processor in enumerate(processors if not valid.all() else ()):
        kind = type(processor).__name__.removesuffix("LogitsProcessor")
        if kind not in _READ_THE_PROMPT or not (has_prompt or kind.startswith("Encoder")):
            continue
        # These two already count from the end of the padding, or of the prompt.
        if getattr(processor, "prompt_ignore_length", None) is not None or (
            kind == "MinLength" and named["generation_config"].min_new_tokens is not None
        ):
            continue
        alone = alone or [
            call.replaced({"encoder_input_ids": _valid_of(x[None], own), "model_kwargs": {}}).run()
            for x, own in zip(prompts, valid, strict=True)
        ]
        # One that the caller has built holds prompts of the caller's choice.
        if not (kind.startswith("Encoder") and alone[0][i] is processor):
            processors[i] = _PerSample([own[i] for own in alone], valid if has_prompt else None)
    return processors


def _valid_of(ids: Tensor, valid: np.ndarray) -> Tensor:
    return ids[:, sent(torch.from_numpy(np.flatnonzero(valid)), ids.device)]


class _PerSample:
    """A logits processor that gives each sample's rows, without padding, to that sample's own."""

    def __init__(self, processors: Sequence[Processor], valid: np.ndarray | None) -> None:
        self.processors, self.valid = processors, valid

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        count, results = len(self.processors), []
        samples = zip(input_ids.chunk(count), scores.chunk(count), strict=True)
        for n, (ids, own) in enumerate(samples):
            if self.valid is not None:
                kept = np.append(self.valid[n], np.ones(ids.shape[1] - self.valid.shape[1], bool))
                ids = _valid_of(ids, kept)
            results.append(self.processors[n](ids, own))
        return torch.cat(results)


# The methods of transformers' models whose wrappers come here, and not to `enter`.
METHODS = {"generate": generate, "_get_logits_processor": logits_processors}
