"""Models from `transformers`, unmodified."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers

import isonorm

from .architectures import (
    ARCHITECTURES,
    CODEC,
    LLAMA,
    OTHERS,
    SEQ2SEQ,
    VIT,
    WAVE,
    WORDS,
    build,
    call,
    small,
)
from .oracle import assert_close, assert_gradients_close, assert_matches_unpadded, poisoned

pytestmark = pytest.mark.filterwarnings("ignore:.*runs sample by sample")

# Most of their parameters are in a module that branches on a size, or reads one as a number.
MOSTLY_SPLIT = {"SEW", "SEW-D", "MobileNetV2, TensorFlow padding", "MobileViT", "Swin", "Swin v2"}
MOSTLY_SPLIT |= {"Mamba"}  # its scan is a Python loop over time
QUICK = {"SEW", "Parakeet encoder", "DINOv2", "Swin", "BERT", "Llama", "T5", "DETR"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in ARCHITECTURES | OTHERS],
)
def test_under_exact(name):
    model, samples, dims = build(name)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name == "CvT":  # alone, torch's own batch norm has a wrong gradient in this layout
        isonorm.convert(model)
    forward = functools.partial(call, name, isonorm.exact(model))
    assert_matches_unpadded(forward, samples, dims, parameters)
    report = isonorm.check(model, samples, dims, run=lambda _, x: forward(x))
    assert report.ok
    split = {p for module in report.per_sample for p in model.get_submodule(module).parameters()}
    share = sum(p.numel() for p in split) / sum(p.numel() for p in model.parameters())
    assert (share > 0.5) == (name in MOSTLY_SPLIT)


def test_hidden_states_are_collected_once_from_a_model_that_is_split():
    model, samples, dims = build("Swin")
    isonorm.exact(model)
    assert_matches_unpadded(
        lambda x: model(x, output_hidden_states=True).hidden_states, samples, dims, []
    )


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_generate(name):
    model, prompts, _ = build(name)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = [model.generate(prompt[None], **options)[0] for prompt in prompts]
    batch = isonorm.pad(prompts)
    tokens = isonorm.exact(model).generate(batch, attention_mask=batch.mask.long(), **options)
    torch.testing.assert_close([tokens[n] for n in range(3)], expected)


@torch.no_grad()
def test_a_decoding_loop_with_a_cache():
    model, prompts, _ = build("Llama")

    def decoded(ids):
        cache, steps = None, []
        for _ in range(3):
            output = model(ids, past_key_values=cache, use_cache=True)
            steps.append(output.logits[:, -1])
            cache, ids = output.past_key_values, steps[-1].argmax(-1, keepdim=True)
        return torch.stack(steps, 1)

    expected = torch.cat([decoded(prompt[None]) for prompt in prompts])
    isonorm.exact(model)
    assert_close(decoded(isonorm.pad(prompts)).filled(), expected, 1e-6)


def test_clip_trains_on_the_embeddings_that_the_samples_get_alone():
    model = small("CLIPModel", text_config=WORDS, vision_config=VIT, projection_dim=8)
    texts = build("BERT")[1]
    images = [torch.randn(3, h, w, dtype=torch.float64) for h, w in [(32, 40), (16, 24), (40, 16)]]
    options = {"interpolate_pos_encoding": True}
    each = [model(t[None], x[None], **options) for t, x in zip(texts, images, strict=True)]
    text, image = (torch.cat([y[name] for y in each]) for name in ("text_embeds", "image_embeds"))
    scores, targets = text @ image.T * model.logit_scale.exp(), torch.arange(3)
    expected = (F.cross_entropy(scores, targets) + F.cross_entropy(scores.T, targets)) / 2
    inputs = isonorm.pad(texts), isonorm.pad(images, (1, 2))
    loss = isonorm.exact(model)(*inputs, return_loss=True, **options).loss
    assert_close(loss, expected, 1e-9)
    grads = [torch.autograd.grad(y, list(model.parameters())) for y in (loss, expected)]
    assert_gradients_close(*grads, 1e-7)


@pytest.mark.parametrize("has_mask", [False, True])
def test_mixtrals_balance_loss_is_that_of_the_valid_tokens(has_mask):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model, prompts, _ = build("Mixtral")
    each = [model(x[None], labels=x[None], output_router_logits=True) for x in prompts]
    routers = tuple(map(torch.cat, zip(*[y.router_logits for y in each], strict=True)))
    balance = load_balancing_loss_func(routers, 3, model.num_experts_per_tok)
    logits = torch.cat([y.logits[0, :-1] for y in each])
    expected = F.cross_entropy(logits, torch.cat([x[1:] for x in prompts]))
    x = isonorm.pad(prompts)
    mask = x.mask.long() if has_mask else None
    output = isonorm.exact(model)(x, mask, labels=x, output_router_logits=True)
    assert_close(output.aux_loss, balance, 1e-6)
    assert_close(output.loss.double(), expected + model.router_aux_loss_coef * balance, 1e-6)


def test_a_fresh_model_collects_its_hidden_states_once():
    model, samples, dims = build("SEW")
    stock = copy.deepcopy(model)

    def hidden(model, x):
        return model(x, output_hidden_states=True).hidden_states

    alone = functools.partial(hidden, stock)
    assert_matches_unpadded(
        functools.partial(hidden, isonorm.exact(model)), samples, dims, [], alone=alone
    )
    assert len(hidden(isonorm.revert(model), samples[0][None])) == 3


def test_wav2vec2_trains_with_spec_augment_and_its_layers_stay_batched():
    options = WAVE | {"mask_time_prob": 0.3, "layerdrop": 0.0}
    model, seen = isonorm.exact(small("Wav2Vec2ForSequenceClassification", **options).train()), []
    model.wav2vec2.encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with pytest.warns(UserWarning, match=r"Wav2Vec2Model._mask_hidden_states"):
        model(isonorm.pad(build("wav2vec2")[1]), labels=torch.tensor([0, 1, 0])).loss.backward()
    (hidden,) = seen
    assert all((x == model.wav2vec2.masked_spec_embed).all(1).any() for x in hidden.unpad())
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@torch.no_grad()
def test_generate_speech():
    sizes = dict(hidden_size=16, speech_decoder_prenet_units=8, speech_decoder_postnet_units=8)
    options = (
        SEQ2SEQ | sizes | dict(vocab_size=30, num_mel_bins=4, speech_decoder_prenet_dropout=1e-30)
    )
    model, texts = small("SpeechT5ForTextToSpeech", **options), build("BERT")[1]
    voice, limits = torch.randn(1, 512, dtype=torch.float64), dict(threshold=9.0, maxlenratio=2.0)
    model.speecht5.decoder.prenet._consistent_dropout = lambda x, p: x
    expected = [model.generate_speech(x[None], voice, **limits) for x in texts]
    actual = isonorm.exact(model).generate_speech(isonorm.pad(texts), voice, **limits)
    torch.testing.assert_close(actual.unpad(), expected)


@torch.no_grad()
def test_encodec_in_chunks():
    options = CODEC | dict(chunk_length_s=0.01, overlap=0.25, normalize=True, sampling_rate=8000)
    model, waves = small("EncodecModel", **options), build("EnCodec encoder")[1]
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_()
    expected = [model.encode(x[None]).audio_codes[:, 0] for x in waves]
    codes = isonorm.exact(model).encode(isonorm.pad(waves, 1), return_dict=True).audio_codes
    torch.testing.assert_close(codes.unpad(), expected)


@torch.no_grad()
def test_llava_takes_its_processors_plain_images():
    text, vision = LLAMA | {"model_type": "llama"}, VIT | {"model_type": "clip_vision_model"}
    model = small(
        "LlavaForConditionalGeneration", text_config=text, vision_config=vision, image_token_index=2
    )
    prompts = [torch.cat([x[:2], torch.full((16,), 2), x[2:]]) for x in build("BERT")[1]]
    images = torch.randn(3, 3, 32, 32, dtype=torch.float64)
    expected = [model(x[None], y[None]).logits[0] for x, y in zip(prompts, images, strict=True)]
    actual = isonorm.exact(model)(isonorm.pad(prompts), images).logits
    torch.testing.assert_close(actual.unpad(), expected)


@torch.no_grad()
def test_longrope_with_prompts_on_both_sides_of_its_limit():
    factors = dict(
        short_factor=[1.0] * 4, long_factor=[3.0] * 4, original_max_position_embeddings=8
    )
    rope = dict(rope_type="longrope", rope_theta=100.0, factor=4.0, **factors)
    model = small(
        "LlamaForCausalLM",
        **LLAMA,
        rope_parameters=rope,
        max_position_embeddings=32,
        initializer_range=0.5,
    )
    stock, prompts = copy.deepcopy(model), build("BERT")[1]
    for batch in prompts, prompts[::-1], prompts[1:2] * 2:
        actual = isonorm.exact(model)(isonorm.pad(batch)).logits.unpad()
        torch.testing.assert_close(
            actual, [stock(x[None]).logits[0] for x in batch], rtol=1e-5, atol=1e-5
        )


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_minilm_from_either_side():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = isonorm.exact(transformers.AutoModel.from_pretrained(name).eval())
    texts = ["Short.", "A somewhat longer sentence about padding.", "One of middle length."]
    expected = [model(**tokenizer(t, return_tensors="pt")).last_hidden_state.mean(1) for t in texts]
    for side in "left", "right":
        inputs = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        batch = {
            k: isonorm.as_padded(v, mask=inputs.attention_mask, dim=1) for k, v in inputs.items()
        }
        assert_close(model(**batch).last_hidden_state.mean(1).filled(), torch.cat(expected), 1e-5)


@pytest.mark.parametrize("wrap", [isonorm.exact, lambda model: model], ids=["exact", "rules"])
@pytest.mark.parametrize("tracked_mask", [False, True])
@pytest.mark.parametrize(
    "name", ["wav2vec2", "wav2vec2, eager attention", "wav2vec2, layer norm", "WavLM"]
)
def test_with_an_attention_mask(name, tracked_mask, wrap):
    model, samples, dims = build(name)
    wrap(model)

    def masked(x):
        mask = torch.ones_like(x, dtype=torch.long) if tracked_mask else x.mask.long()
        return model(x, attention_mask=mask).logits

    assert_matches_unpadded(
        masked, samples, dims, model.parameters(), alone=lambda x: model(x).logits
    )


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_fine_tuning_with_ctc(reentrant, is_exact, monkeypatch):
    # The model asks for float32 here, whose rounding would be all that is compared.
    monkeypatch.setattr(torch.nn.functional, "log_softmax", lambda x, dim, **_: x.log_softmax(dim))
    model, samples, dims = build("wav2vec2")
    model.train().freeze_feature_encoder()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    labels = torch.tensor([[1, 2, 3], [4, -100, -100], [5, 6, -100]])
    expected = sum(
        model(x[None], labels=y[None]).loss for x, y in zip(samples, labels, strict=True)
    )
    grads = torch.autograd.grad(expected, parameters)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if is_exact:
        model, labels = (
            isonorm.exact(model),
            isonorm.as_padded(labels, mask=labels >= 0, dim=1) if reentrant else labels,
        )
    loss = model(poisoned(samples, dims)[1], labels=labels).loss
    loss.backward()
    assert_close(loss, expected, 1e-9)
    assert_gradients_close([parameter.grad for parameter in parameters], grads, 1e-9)
