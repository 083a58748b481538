"""Pretrained models through the calls that users make, with and without exact."""

import copy
import functools
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import sentence_transformers
import soundfile
import torch
import transformers

import isonorm

from .harness import OURS, Case, Contestants

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
GENERATORS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ROUNDS = 3


def paragraphs(count: int) -> list[str]:
    """From Python's own manual: of 3 to 100 words, and of 25 on average."""
    found = [text.split() for topic in topics.values() for text in topic.split("\n\n")]
    found = sorted({" ".join(words) for words in found if 3 <= len(words) <= 100})
    return random.Random(0).sample(found, count)


def clips() -> list:
    """The five sample clips, of 3 to 7 seconds, and three cuts of 1 to 2."""
    files = sorted((Path(__file__).parents[1] / "examples" / "speech").glob("*.flac"))
    waves = [soundfile.read(path, dtype="float32")[0] for path in files]
    return waves + [wave[:n] for wave, n in zip(waves, (16_000, 24_000, 32_000), strict=False)]


def batches(samples: list, parts: int) -> list[list]:
    """One batch as it came, or smaller ones of samples that are sorted by length."""
    samples, size = sorted(samples, key=len) if parts > 1 else samples, len(samples) // parts
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def contestants(stock, call_for: Callable, batch_size: int) -> Contestants:
    """`call_for(model, parts)` gives a call that runs each batch in so many parts."""
    # Both are copies, since weights that are mapped from a file run at another speed.
    ours, stock = isonorm.exact(copy.deepcopy(stock)), copy.deepcopy(stock)
    rivals = {"stock": 1}
    if batch_size > 1:
        rivals |= {"2 sorted batches": 2, "4 sorted batches": 4, "batch size 1": batch_size}
    return {OURS: call_for(ours, 1)} | {name: call_for(stock, n) for name, n in rivals.items()}


def transcription(waves: list) -> Contestants:
    def call_for(pipe, parts: int) -> Callable:
        ordered = list(itertools.chain(*batches(waves, parts)))
        return lambda: pipe(ordered, batch_size=len(waves) // parts)

    pipe = transformers.pipeline("automatic-speech-recognition", WAV2VEC2)
    return contestants(pipe, call_for, len(waves))


def encoding(count: int) -> Contestants:
    """`encode` sorts the texts by length itself, and makes batches of 32."""

    def call_for(model, parts: int) -> Callable:
        return lambda: model.encode(texts, batch_size=32 // parts)

    texts = paragraphs(count)
    return contestants(sentence_transformers.SentenceTransformer(MINILM), call_for, 32)


def fine_tuning(model, samples: list, collate: Callable) -> Contestants:
    """A step of `Trainer`, which accumulates the gradients of the parts, and one of its AdamW."""

    def call_for(model, parts: int) -> Callable:
        arguments = transformers.TrainingArguments(tempfile.gettempdir(), report_to=[])
        trainer = transformers.Trainer(model, arguments)
        trainer.current_gradient_accumulation_steps, optimizer = parts, trainer.create_optimizer()
        inputs = [collate(batch) for batch in batches(samples, parts)]

        def step() -> None:
            for batch in inputs:
                trainer.training_step(model, batch)
            optimizer.step()
            model.zero_grad()

        return step

    return contestants(model, call_for, len(samples))


def tuning_on_text() -> Contestants:
    def collate(texts: list[str]) -> dict:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return {**batch, "labels": torch.arange(len(texts)) % 2}

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)
    return fine_tuning(model, paragraphs(32), collate)


def tuning_on_speech() -> Contestants:
    def collate(waves: list) -> dict:
        options = dict(padding=True, return_attention_mask=True, return_tensors="pt")
        batch = processor(waves, sampling_rate=16_000, **options)
        return {**batch, "labels": torch.randint(5, 30, (len(waves), 12))}

    processor = transformers.AutoFeatureExtractor.from_pretrained(WAV2VEC2)
    # With layerdrop, each call would run other layers.
    model = transformers.AutoModelForCTC.from_pretrained(WAV2VEC2, layerdrop=0.0)
    model.freeze_feature_encoder()
    return fine_tuning(model, clips(), collate)


def generation(name: str, words: list[int]) -> Contestants:
    """32 new tokens after prompts of so many words."""

    def call_for(model, parts: int) -> Callable:
        inputs = [tokenizer(b, padding=True, return_tensors="pt") for b in batches(prompts, parts)]
        return lambda: [model.generate(**batch, **options) for batch in inputs]

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, text = tokenizer.eos_token, iter(" ".join(paragraphs(200)).split())
    prompts = [" ".join(itertools.islice(text, count)) for count in words]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = dict(min_new_tokens=32, max_new_tokens=32, pad_token_id=tokenizer.eos_token_id)
    return contestants(model, call_for, len(prompts))


def one_text() -> Contestants:
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(paragraphs(1), return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(MINILM)
    return contestants(model, lambda model, parts: lambda: model(**batch), 1)


def cases(all_rivals: bool) -> Iterator[Case]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    table = [
        ("pipeline", "wav2vec2-base, 8 clips of 1 to 7 s", lambda: transcription(clips())),
        *[("encode", f"MiniLM, {n} paragraphs", lambda n=n: encoding(n)) for n in (32, 256)],
        ("fine-tuning", "MiniLM, 32 paragraphs", tuning_on_text),
        ("fine-tuning", "wav2vec2-base, 8 clips", tuning_on_speech),
    ]
    short, uneven = [5, 7, 8, 10, 12, 14, 17, 20], [10, 15, 20, 30, 50, 80, 150, 300]
    for name, words in itertools.product(GENERATORS, (short, uneven, [12])):
        prompts = f"8 prompts of {words[0]} to {words[-1]} words" if words[1:] else "generate"
        label = f"{name.split('/')[1].removesuffix('-Instruct')}, {prompts}"
        group = "generate" if words[1:] else "batch of one"
        table.append((group, label, functools.partial(generation, name, words)))
    table.append(("batch of one", "MiniLM", one_text))
    table.append(("batch of one", "wav2vec2 pipeline", lambda: transcription(clips()[1:2])))
    for group, label, make in sorted(table, key=lambda row: row[0] == "batch of one"):
        yield Case((group,), f"{group}: {label}", make, group == "fine-tuning")
