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

from .harness import OURS, Case

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
GENERATORS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
LOOP = "batch size 1"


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


def pair(stock, run: Callable, loop: Callable | None = None) -> dict:
    # Both are copies, since weights that are mapped from a file run at another speed.
    ours, stock = isonorm.exact(copy.deepcopy(stock)), copy.deepcopy(stock)
    contestants = {OURS: functools.partial(run, ours), "stock": functools.partial(run, stock)}
    return contestants | ({LOOP: functools.partial(loop, stock)} if loop else {})


def transcription() -> dict:
    pipe, waves = transformers.pipeline("automatic-speech-recognition", WAV2VEC2), clips()
    return pair(pipe, lambda pipe: pipe(waves, batch_size=8), lambda pipe: pipe(waves))


def encoding(count: int) -> dict:
    model, texts = sentence_transformers.SentenceTransformer(MINILM), paragraphs(count)
    return pair(model, lambda m: m.encode(texts), lambda m: m.encode(texts, batch_size=1))


def fine_tuning(model, batch: dict) -> dict:
    """A step of `Trainer`, and one of its AdamW."""

    def step(model) -> Callable:
        arguments = transformers.TrainingArguments(tempfile.gettempdir(), report_to=[])
        trainer = transformers.Trainer(model, arguments)
        trainer.current_gradient_accumulation_steps, optimizer = 1, trainer.create_optimizer()
        return lambda: (trainer.training_step(model, batch), optimizer.step(), model.zero_grad())

    return {OURS: step(isonorm.exact(copy.deepcopy(model))), "stock": step(copy.deepcopy(model))}


def tuning_on_text() -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(paragraphs(32), padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)
    return fine_tuning(model, {**batch, "labels": torch.arange(32) % 2})


def tuning_on_speech() -> dict:
    processor = transformers.AutoFeatureExtractor.from_pretrained(WAV2VEC2)
    options = dict(padding=True, return_attention_mask=True, return_tensors="pt")
    batch = processor(clips(), sampling_rate=16_000, **options)
    # With layerdrop, each call would run other layers.
    model = transformers.AutoModelForCTC.from_pretrained(WAV2VEC2, layerdrop=0.0)
    model.freeze_feature_encoder()
    return fine_tuning(model, {**batch, "labels": torch.randint(5, 30, (8, 12))})


def generation(name: str, words: list[int]) -> dict:
    """32 new tokens after prompts of so many words."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, text = tokenizer.eos_token, iter(" ".join(paragraphs(200)).split())
    prompts = [" ".join(itertools.islice(text, count)) for count in words]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = dict(min_new_tokens=32, max_new_tokens=32, pad_token_id=tokenizer.eos_token_id)
    return pair(model, lambda model: model.generate(**batch, **options))


def one_text() -> dict:
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(paragraphs(1), return_tensors="pt")
    return pair(transformers.AutoModel.from_pretrained(MINILM), lambda model: model(**batch))


def one_clip() -> dict:
    pipe, wave = transformers.pipeline("automatic-speech-recognition", WAV2VEC2), clips()[1]
    return pair(pipe, lambda pipe: pipe(wave))


def cases(all_rivals: bool) -> Iterator[Case]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    table = [
        ("pipeline", "wav2vec2-base, 8 clips of 1 to 7 s", transcription),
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
    table += [("batch of one", "MiniLM", one_text), ("batch of one", "wav2vec2 pipeline", one_clip)]
    for group, label, make in sorted(table, key=lambda row: row[0] == "batch of one"):
        yield Case((group,), f"{group}: {label}", make, group == "fine-tuning")
