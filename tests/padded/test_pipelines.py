"""Pipelines and sentence-transformers, on pretrained models where those are small."""

import copy
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses

import isonorm

from .architectures import WAVE, build, small
from .oracle import assert_close, assert_gradients_close

pytestmark = pytest.mark.filterwarnings("error:.*has run as stock")
EXAMPLES = Path(__file__).parents[2] / "examples"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
TEXTS = [
    "Short.",
    "Ada Lovelace wrote a much longer sentence about the engine that she saw in London.",
    "One of middle length.",
    "And a fourth, for the second batch.",
    "No.",
]


def clips():
    """A long clip, a cut of 1.2 seconds, and another."""
    folder = EXAMPLES / "speech"
    long, other = (
        soundfile.read(folder / f"{n}.flac", dtype="float32")[0] for n in ("0870", "0880")
    )
    return [long, other[:19_200], other]


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = ([own[key] for key in expected] for own in (actual, expected))
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        list(map(assert_same, actual, expected))
    elif isinstance(expected, float | np.floating):
        assert actual == pytest.approx(expected, abs=1e-4)
    else:
        assert type(actual) is type(expected)
        assert actual == expected


def assert_as_batch_size_one(pipe, inputs, batch_size=3, **options):
    expected = pipe(list(inputs), batch_size=1, **options)
    assert isonorm.exact(pipe) is pipe
    assert_same(pipe(list(inputs), batch_size=batch_size, **options), expected)


@pytest.fixture(scope="module")
def wav2vec2():
    return transformers.pipeline("automatic-speech-recognition", WAV2VEC2)


@pytest.mark.slow
def test_a_short_clips_transcript_is_no_longer_empty(wav2vec2):
    pipe, waves = isonorm.revert(wav2vec2), clips()[:2]
    expected = pipe(waves, batch_size=1)
    assert pipe(waves, batch_size=4)[1]["text"] == "" != expected[1]["text"]
    isonorm.exact(pipe.model)
    assert pipe(waves, batch_size=4) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, dict(return_timestamps="word"), dict(chunk_length_s=2.5, return_timestamps="char")],
    ids=str,
)
def test_speech_recognition(wav2vec2, options):
    assert_as_batch_size_one(isonorm.revert(wav2vec2), clips(), 4, **options)


@pytest.mark.slow
def test_the_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["transcribe.py"])
    importlib.import_module("transcribe").main()
    *_, alone, stock, ours, _ = (line[15:] for line in capsys.readouterr().out.splitlines())
    assert stock == "(empty)" != alone == ours


@pytest.mark.slow
def test_the_processor_with_its_mask(wav2vec2):
    model, processor = isonorm.revert(wav2vec2.model), wav2vec2.feature_extractor
    options = dict(
        sampling_rate=16_000, padding=True, return_attention_mask=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = [model(**processor(x, **options)).logits[0] for x in clips()]
        logits = isonorm.exact(model)(**processor(clips(), **options)).logits
    for actual, own in zip(logits, expected, strict=True):
        assert_close(actual[: len(own)], own, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, dict(return_timestamps=True), dict(chunk_length_s=4)], ids=str
)
def test_whisper_does_not_change(options):
    pipe = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    options = options | dict(batch_size=3, generate_kwargs=dict(num_beams=1))
    expected = pipe(clips(), **options)
    assert isonorm.exact(pipe)(clips(), **options) == expected


def test_audio_classification_whose_processor_makes_no_mask():
    model = small("Wav2Vec2ForSequenceClassification", **WAVE, initializer_range=0.5).float()
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=False)
    pipe = transformers.pipeline("audio-classification", model, feature_extractor=extractor)
    waves = [x[:n] for x, n in zip(clips(), (4000, 1500, 2700), strict=True)]
    assert_as_batch_size_one(pipe, waves)
    twin, expected = copy.deepcopy(pipe), pipe(waves, batch_size=3)
    assert twin(waves, batch_size=3) == expected
    isonorm.exact(isonorm.revert(pipe).model)
    with pytest.warns(UserWarning, match="pass exact the whole pipeline"):
        assert pipe(waves, batch_size=3) != expected


@pytest.mark.parametrize("side", ["right", "left"])
def test_feature_extraction(side):
    pipe = transformers.pipeline("feature-extraction", MINILM)
    pipe.tokenizer.padding_side = side
    assert_as_batch_size_one(pipe, TEXTS)


_GREEDY = dict(max_new_tokens=8, do_sample=False)
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("text-classification", SST2, {}),
        ("zero-shot-classification", SST2, dict(candidate_labels=["a name", "length"])),
        ("token-classification", "dslim/bert-base-NER", dict(aggregation_strategy="simple")),
        ("text-generation", "distilbert/distilgpt2", _GREEDY),
        ("text-generation", "distilbert/distilgpt2", dict(return_tensors=True, **_GREEDY)),
        (
            "text-generation",
            "distilbert/distilgpt2",
            dict(num_return_sequences=2, num_beams=2, **_GREEDY),
        ),
    ],
)
def test_text(task, name, options):
    pipe = transformers.pipeline(task, name)
    pipe.tokenizer.pad_token = pipe.tokenizer.pad_token or pipe.tokenizer.eos_token
    assert_as_batch_size_one(pipe, TEXTS, **options)


def test_object_detection_on_images_of_different_sizes():
    pixels = np.random.default_rng(0).integers(0, 255, (80, 90, 3), np.uint8)
    images = [Image.fromarray(pixels[:h, :w]) for h, w in [(80, 50), (40, 90), (64, 64), (33, 70)]]
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    pipe = transformers.pipeline(
        "object-detection", build("DETR")[0].float(), image_processor=processor
    )
    assert_as_batch_size_one(pipe, images, threshold=0.0)


@pytest.fixture
def sentences():
    return SentenceTransformer(MINILM, device="cpu")


def test_encode_skips_the_padding(sentences):
    expected = sentences.encode(TEXTS, batch_size=1, output_value="token_embeddings")
    vectors, seen = sentences.encode(TEXTS, batch_size=1), []
    layer = sentences[0].auto_model.encoder.layer[0]
    layer.register_forward_hook(lambda _, args, y: seen.append(args[0].numel()))
    isonorm.exact(sentences)
    np.testing.assert_allclose(sentences.encode(TEXTS), vectors, atol=1e-5)
    assert int(seen[0]) == sum(x.numel() for x in expected)
    actual = sentences.encode(TEXTS, output_value="token_embeddings")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "kind", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"]
)
def test_training_with_in_batch_negatives(sentences, kind):
    stock, columns = copy.deepcopy(sentences.eval()), [TEXTS, TEXTS[1:] + TEXTS[:1]]
    a, b = (
        torch.cat([stock(stock.preprocess([x]))["sentence_embedding"] for x in c]) for c in columns
    )
    expected = torch.nn.functional.cross_entropy(20 * a @ b.T, torch.arange(5))
    loss = getattr(losses, kind)(isonorm.exact(sentences))
    actual = loss([sentences.preprocess(column) for column in columns], None)
    assert_close(actual, expected, 1e-5)
    torch.autograd.backward([actual, expected])
    grads = [[p.grad for p in own.parameters() if p.grad is not None] for own in (sentences, stock)]
    assert_gradients_close(*grads, 1e-3)
