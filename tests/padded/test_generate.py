"""transformers' `generate` on an exact model."""

import copy

import pytest
import torch
import transformers
from torch import nn

import isonorm

from .architectures import ARCHITECTURES, LLAMA, VIT, WORDS, build, small
from .oracle import assert_close
from .plain import SIDES, padded

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*runs sample by sample"),
    pytest.mark.filterwarnings("error:.*has run as stock"),
]
SCORES = dict(output_scores=True, return_dict_in_generate=True, pad_token_id=0)
_FACTORS = dict(short_factor=[1.0] * 4, long_factor=[3.0] * 4, original_max_position_embeddings=10)
SPECIAL = {
    "sliding window": ("MistralForCausalLM", LLAMA | {"sliding_window": 8}),
    "LongRoPE": (
        "LlamaForCausalLM",
        LLAMA
        | dict(max_position_embeddings=40)
        | dict(rope_scaling=dict(rope_type="longrope", factor=4.0, **_FACTORS)),
    ),
    "no position_ids": ("BartForCausalLM", WORDS | dict(d_model=16, decoder_layers=1)),
}


def generator(name):
    if name not in SPECIAL:
        return build(name)[:2]
    kind, options = SPECIAL[name]
    return small(kind, **options, initializer_range=0.3, init_std=0.3), build("BERT")[1]


def assert_as_alone(model, prompts, side="left", strict=False, **options):
    """Tokens and scores, in stock's layout, and with as many calls as the slowest sample needs."""
    options = SCORES | dict(max_new_tokens=6) | options
    calls, has_prompt = [], not model.config.is_encoder_decoder
    model.register_forward_hook(lambda *_: calls.append(None))
    each = [model.generate(x[None], **options) for x in prompts]
    (ids, mask), _ = padded(prompts, side, 1, fill=0), calls.clear()
    output = isonorm.exact(model, strict=strict).generate(ids, attention_mask=mask, **options)
    assert len(calls) == max(len(own.scores) for own in each)
    assert type(output.sequences) is torch.Tensor
    for n, (own, rows) in enumerate(zip(each, output.sequences.chunk(len(each)), strict=True)):
        new = own.sequences[:, len(prompts[n]) * has_prompt :]
        start = ids.shape[1] * has_prompt
        assert torch.equal(rows[:, start : start + new.shape[1]], new)
        assert not has_prompt or torch.equal(rows[0, :start], ids[n])
        for step, scores in zip(output.scores, own.scores, strict=False):
            assert_close(step.chunk(len(each))[n], scores, 1e-5)
    return each


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "name",
    [
        *["GPT-2", "Llama", "T5"],
        *[pytest.param(n, marks=pytest.mark.slow) for n in ("BART", "BLOOM", "Mixtral", *SPECIAL)],
    ],
)
def test_samples_that_end_at_different_steps(name, beams, side):
    model, prompts = generator(name)
    tokens = model.generate(prompts[1][None], max_new_tokens=2, min_new_tokens=2, pad_token_id=0)
    options = dict(num_beams=beams, num_return_sequences=(beams + 1) // 2)
    assert_as_alone(
        model, prompts, side, name not in SPECIAL, eos_token_id=int(tokens[0, -1]), **options
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        dict(repetition_penalty=1.7),
        dict(no_repeat_ngram_size=1),
        dict(no_repeat_ngram_size=2, num_beams=2),
        dict(min_length=10),
        dict(min_new_tokens=3),
        dict(encoder_repetition_penalty=1.5, encoder_no_repeat_ngram_size=1),
        dict(logits_processor=[transformers.RepetitionPenaltyLogitsProcessor(2.0)]),
        dict(prefix_allowed_tokens_fn=lambda n, ids: [int(ids[-1]) % 20 + 3, 5, 9]),
        dict(use_cache=False),
        dict(forced_bos_token_id=5),
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("name", ["GPT-2", "T5"])
def test_logits_processors_do_not_read_the_padding(name, options):
    assert_as_alone(*generator(name), **options)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("beams", [1, 2])
def test_speech_whose_encoder_shortens_the_mask(side, beams):
    _, (shapes, _), options = ARCHITECTURES["Moonshine encoder"]
    model = small("MoonshineForConditionalGeneration", **options, vocab_size=30)
    assert_as_alone(model, [torch.randn(shape).double() for shape in shapes], side, num_beams=beams)


@pytest.mark.parametrize(
    "options", [dict(cache_implementation="static"), dict(prefill_chunk_size=4)], ids=str
)
def test_options_that_would_count_the_padding(options):
    assert_as_alone(*generator("Llama"), **options)


def test_a_split_leaves_later_batches_right_and_batched():
    model, prompts = generator("sliding window")
    stock, seen = copy.deepcopy(model), []
    isonorm.exact(model).model.norm.register_forward_hook(lambda _, args, y: seen.append(len(y)))
    options = dict(max_new_tokens=5, min_new_tokens=5, pad_token_id=0, num_beams=2)
    for batch in [prompts[1], prompts[1][:1]], prompts[:1], prompts[::2]:
        (ids, mask), _ = padded(batch, "left", 1), seen.clear()
        expected = torch.cat([stock.generate(x[None], **options)[:, -5:] for x in batch])
        assert torch.equal(model.generate(ids, attention_mask=mask, **options)[:, -5:], expected)
    assert seen == [4] * 5


@pytest.mark.slow
@pytest.mark.parametrize("side", SIDES)
def test_blip_which_edits_the_prompts_before_the_loop(side):
    text = WORDS | dict(encoder_hidden_size=16, sep_token_id=2, initializer_range=0.5)
    model = small("BlipForConditionalGeneration", text_config=text, vision_config=VIT)
    prompts, images = build("BERT")[1], torch.randn(3, 3, 32, 32).double()
    options = dict(max_new_tokens=3, min_new_tokens=3)
    expected = [
        model.generate(image[None], x[None].clone(), **options)[:, -3:]
        for image, x in zip(images, prompts, strict=True)
    ]
    actual = isonorm.exact(model).generate(images, *padded(prompts, side), **options)
    assert torch.equal(actual[:, -3:], torch.cat(expected))


def test_a_state_space_model():
    assert_as_alone(*generator("Mamba"))


def test_a_mask_that_generate_infers_from_the_padding_token():
    model, prompts = generator("GPT-2")
    options = dict(max_new_tokens=4, pad_token_id=0, no_repeat_ngram_size=1, eos_token_id=None)
    expected = torch.cat([model.generate(x[None], **options)[:, -4:] for x in prompts])
    actual = isonorm.exact(model).generate(padded(prompts, "left", fill=0)[0], **options)
    assert torch.equal(actual[:, -4:], expected)


def test_a_second_turn_with_the_cache_of_the_first():
    model, prompts = generator("Llama")
    options = SCORES | dict(max_new_tokens=3, eos_token_id=None)
    stock, (ids, mask) = copy.deepcopy(model), padded(prompts, "left", fill=0)
    first = isonorm.exact(model).generate(ids, attention_mask=mask, **options)
    ids, mask = (
        nn.functional.pad(first.sequences, (0, 2), value=7),
        nn.functional.pad(mask, (0, 5), value=1),
    )
    second = model.generate(
        ids, attention_mask=mask, past_key_values=first.past_key_values, **options
    )
    expected = [
        stock.generate(x[None, own == 1], attention_mask=own[None, own == 1], **options)
        for x, own in zip(ids, mask, strict=True)
    ]
    assert_close(second.scores[-1], torch.cat([own.scores[-1] for own in expected]), 1e-5)


@pytest.mark.parametrize("name", ["GPT-2", "T5"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_batch_gets_a_batch_of_tokens(name, beams):
    model, prompts = generator(name)
    end = int(model.generate(prompts[1][None], max_new_tokens=2, pad_token_id=0)[0, -1])
    options = SCORES | dict(max_new_tokens=5, eos_token_id=end, num_beams=beams)
    expected = [model.generate(x[None], **options).sequences[0] for x in prompts]
    ids, mask = padded(prompts, "left")
    batch = isonorm.as_padded(ids, mask=mask, dim=1)
    tokens = isonorm.exact(model).generate(batch, attention_mask=mask, **options).sequences
    torch.testing.assert_close(tokens.unpad(), expected)
    if name == "GPT-2":
        answers = [x[len(prompt) :].tolist() for x, prompt in zip(expected, prompts, strict=True)]
        assert tokens[:, batch.shape[1] :].tolist() == answers


@pytest.mark.parametrize("side", SIDES)
def test_a_model_of_the_users_own_that_calls_generate(side):
    class Answerer(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            options = dict(max_new_tokens=3, pad_token_id=0, eos_token_id=None)
            return self.model.generate(input_ids, attention_mask=attention_mask, **options)

    model, prompts = generator("GPT-2")
    model, (ids, mask) = Answerer(model), padded(prompts, side, fill=0)
    expected = torch.cat([model(*padded([x]))[:, -3:] for x in prompts])
    assert torch.equal(isonorm.exact(model)(ids, mask), torch.cat([ids, expected], 1))
