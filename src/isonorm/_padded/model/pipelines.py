"""A transformers `Pipeline`, which pads its inputs without a mask and keeps the padding in results.

It gets another `collate_fn`, which makes batches. The pipeline takes each result as `output[n]`,
which for a batch is that sample without its padding.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..batching import pad

_COUNT = "num_return_sequences"
_Items = list[Mapping[str, Any]]


def is_pipeline(value: object) -> bool:
    return any(
        base.__name__ == "Pipeline" and base.__module__.startswith("transformers.")
        for base in type(value).__mro__
    )


def model_of(value: Any) -> object:
    """The model of a pipeline, or any other value as it is."""
    return value.model if is_pipeline(value) else value


def set_collating(pipeline: Any, makes_batches: bool) -> None:
    if makes_batches:
        pipeline.get_iterator = functools.partial(_get_iterator, pipeline)
    elif getattr(vars(pipeline).get("get_iterator"), "func", None) is _get_iterator:
        del pipeline.get_iterator


def _get_iterator(pipeline: Any, *args: object, **kwargs: object) -> object:
    """Pickles name this function, so it must stay here."""
    loader = iterator = type(pipeline).get_iterator(pipeline, *args, **kwargs)
    while not isinstance(loader, DataLoader):
        loader = loader.loader
    if loader.batch_size != 1 and _takes_batches(pipeline, iterator.loader.params):
        loader.collate_fn = functools.partial(_collated, loader.collate_fn)
    return iterator


def _takes_batches(pipeline: Any, options: Mapping[str, object]) -> bool:
    """If it does not, `generate` finds the padding from the mask, and decoding drops it."""
    model = pipeline.model
    if not (hasattr(model, "_get_logits_processor") and pipeline._pipeline_calls_generate):
        return True
    configs = [options.get("generation_config"), getattr(pipeline, "generation_config", None)]
    configs.append(model.generation_config)
    counts = [options.get(_COUNT), *[getattr(config, _COUNT, None) for config in configs]]
    return {*counts} <= {None, 1} and not model.config.is_encoder_decoder


def _collated(stock: Callable[[_Items], dict[str, object]], items: _Items) -> dict[str, object]:
    keys = [key for key in items[0] if all(_is_one_sample(item.get(key)) for item in items)]
    others = stock([{key: x for key, x in item.items() if key not in keys} for item in items])
    batches = {key: _batch([item[key][0] for item in items]) for key in keys}
    return {key: (others | batches)[key] for key in items[0]}


def _is_one_sample(x: object) -> bool:
    return type(x) is Tensor and x.dim() > 1 and len(x) == 1


def _batch(samples: list[Tensor]) -> Tensor:
    sizes = zip(*[x.shape for x in samples], strict=True)
    dims = [d for d, each in enumerate(sizes) if len({*each}) > 1]
    return pad(samples, dims) if dims else torch.stack(samples)
