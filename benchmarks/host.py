"""Host time under exact: models so narrow that nothing else counts, with new lengths every call."""

import copy
import itertools
import random
from collections.abc import Iterator

import torch
import transformers

import isonorm

from .harness import OURS, Case
from .models import ResNet

SAMPLES, BATCHES, LAYERS = 8, 512, 12  # no batch is still known when its turn comes again
_TEXT = dict(
    vocab_size=100,
    hidden_size=16,
    num_hidden_layers=LAYERS,
    num_attention_heads=2,
    intermediate_size=32,
)
_SPEECH = dict(conv_dim=(4,) * 7, num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=2)


def bert():
    return transformers.BertModel(transformers.BertConfig(**_TEXT))


def llama():
    return transformers.LlamaModel(transformers.LlamaConfig(**_TEXT, num_key_value_heads=1))


def wav2vec2():
    config = transformers.Wav2Vec2Config(**_TEXT, **_SPEECH, layerdrop=0.0, mask_time_length=2)
    return transformers.Wav2Vec2ForCTC(config)


def tokens():
    return torch.randint(1, 100, (random.randint(2, 12),))


def wave():
    return torch.randn(random.randint(1700, 3300))


def image():
    return torch.randn(3, random.randint(20, 40), random.randint(20, 40))


MODELS = {
    "BERT": (bert, tokens, 0),
    "Llama": (llama, tokens, 0),
    "wav2vec2": (wav2vec2, wave, 0),
    "ResNet-50": (lambda: ResNet(width=2, classes=10), image, (1, 2)),
}


def contestants(name: str, training: bool, wrap=lambda model: model) -> dict:
    make, draw, dim = MODELS[name]
    stock = make().train(training)
    ours = wrap(isonorm.exact(copy.deepcopy(stock)))
    batches = (isonorm.pad([draw() for _ in range(SAMPLES)], dim) for _ in range(BATCHES))
    inputs = [(batch.filled(), batch.lengths, batch.mask.long()) for batch in batches]
    dims = (2, 3) if name == "ResNet-50" else 1

    def step(model, turns, is_exact):
        x, lengths, mask = next(turns)
        if is_exact:
            output = model(isonorm.as_padded(x, lengths, dim=dims))
        else:
            output = model(x) if name == "ResNet-50" else model(x, attention_mask=mask)
        if training:
            model.zero_grad()
            (output if torch.is_tensor(output) else output[0]).square().mean().backward()

    turns = itertools.cycle(inputs), itertools.cycle(inputs)
    return {OURS: lambda: step(ours, turns[0], True), "stock": lambda: step(stock, turns[1], False)}


def cases(all_rivals: bool) -> Iterator[Case]:
    random.seed(0)
    for name, training in itertools.product(MODELS, (False, True)):
        mode = "training" if training else "inference"
        yield Case((mode,), f"{name}, {mode}", contestants(name, training), training)
