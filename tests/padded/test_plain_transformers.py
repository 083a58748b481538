"""`model(**inputs)` on small models from `transformers`, with what their processors return."""

import copy
import inspect

import peft
import pytest
import torch
import torch.nn.functional as F

import isonorm

from .architectures import ARCHITECTURES, CODEC, LLAMA, OTHERS, VIT, WAVE, WORDS, build, small
from .oracle import assert_close, assert_gradients_close
from .plain import SIDES, assert_rows, padded

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*runs sample by sample"),
    pytest.mark.filterwarnings("error:.*has run as stock"),
]
QUICK = {"BERT", "Llama", "T5", "wav2vec2"}
SEQUENCES = [name for name, (_, (_, dims), *_) in (ARCHITECTURES | OTHERS).items() if dims == (0,)]
SEQUENCES.remove("Informer encoder")  # the stock model raises for a mask with padding


def assert_same_step(model, actual, expected):
    assert_close(actual.double(), expected.double(), 1e-6)
    parameters = [p for p in model.parameters() if p.requires_grad]
    grads = [torch.autograd.grad(y, parameters, materialize_grads=True) for y in (actual, expected)]
    assert_gradients_close(*grads, 1e-5)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in SEQUENCES]
)
@torch.no_grad()
def test_with_an_attention_mask(name, side):
    model, samples, _ = build(name)
    if "attention_mask" not in inspect.signature(model.forward).parameters:
        pytest.skip("it takes no mask")

    def run(x, mask):
        targets = (
            {"decoder_input_ids": torch.full((len(x), 3), 5)} if name in ("T5", "BART") else {}
        )
        key = "inputs_embeds" if x.shape[2:] == (16,) else None
        return model(
            *[x][bool(key) :], **({key: x} if key else {}), attention_mask=mask, **targets
        )[0]

    expected = [run(*padded([x]))[0] for x in samples]
    shape = run(*padded(samples, side, 7, fill=1)).shape
    isonorm.exact(model)
    actual = run(*padded(samples, side, 7))
    assert actual.shape == shape
    if len({x.shape for x in expected}) == 1:
        assert_close(actual, torch.stack(expected), 1e-6)
    else:
        assert_rows(actual, expected, side)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("fill", [-100, 1], ids=["ignored", "padded as the ids"])
@pytest.mark.parametrize(
    ("kind", "options", "shift"),
    [
        ("GPT2LMHeadModel", WORDS, 1),
        ("LlamaForCausalLM", LLAMA, 1),
        ("BertForMaskedLM", WORDS, 0),
    ],
)
def test_labels_for_each_token(kind, options, shift, fill, side):
    model, texts = small(kind, **options), build("BERT")[1]
    losses = [model(x[None], labels=x[None]).loss * (len(x) - shift) for x in texts]
    (ids, mask), (labels, _) = padded(texts, side), padded(texts, side, fill=fill)
    loss = isonorm.exact(model, strict=True)(ids, attention_mask=mask, labels=labels).loss
    assert_same_step(model, loss, sum(losses) / sum(len(x) - shift for x in texts))


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "GPT2ForSequenceClassification"])
def test_a_label_for_each_text_with_token_types(kind, side):
    model, texts, labels = small(kind, **WORDS), build("BERT")[1], torch.tensor([0, 1, 1])
    expected = sum(
        model(x[None], token_type_ids=x[None] % 2, labels=y[None]).loss / 3
        for x, y in zip(texts, labels, strict=True)
    )
    ids, mask = padded(texts, side)
    isonorm.exact(model, strict=True)
    loss = model(ids, attention_mask=mask, token_type_ids=ids % 2, labels=labels).loss
    assert_same_step(model, loss, expected)


@pytest.mark.parametrize("side", SIDES)
def test_answers_count_their_positions_in_the_padded_row(side):
    model, texts = small("BertForQuestionAnswering", **WORDS), build("BERT")[1]
    starts, ends = torch.tensor([3, 0, 2]), torch.tensor([12, 4, 2])
    expected = sum(
        model(x[None], start_positions=a[None], end_positions=b[None]).loss / 3
        for x, a, b in zip(texts, starts, ends, strict=True)
    )
    ids, mask = padded(texts, side)
    first = mask.argmax(1)
    isonorm.exact(model, strict=True)
    loss = model(ids, mask, start_positions=starts + first, end_positions=ends + first).loss
    assert_same_step(model, loss, expected)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", ["T5", "BART"])
def test_targets_that_are_padded_to_the_size_of_the_source_are_not_cut(name, side):
    model, texts, _ = build(name)
    targets = [texts[1], texts[0], texts[2][:3]]
    losses = [
        model(x[None], labels=y[None]).loss * len(y) for x, y in zip(texts, targets, strict=True)
    ]
    ids, mask = padded(texts, side)
    loss = isonorm.exact(model)(ids, mask, labels=padded(targets, fill=-100)[0]).loss
    assert_same_step(model, loss, sum(losses) / sum(map(len, targets)))


@torch.no_grad()
def test_a_decoder_with_a_mask_of_its_own():
    model, texts, _ = build("BART")
    pairs = zip(texts, texts[::-1], strict=True)
    expected = [model(x[None], decoder_input_ids=y[None]).logits[0] for x, y in pairs]
    output = isonorm.exact(model)(*padded(texts), *padded(texts[::-1], "left"))
    assert_rows(output.logits, expected, "left")


def test_multiple_choice_has_its_mask_seen_by_the_encoder():
    model, texts = small("BertForMultipleChoice", **WORDS), build("BERT")[1]
    expected = torch.cat([model(x[None, None]).logits for x in texts], 1)
    ids, mask = padded(texts, "left")
    assert_close(isonorm.exact(model)(ids[None], mask[None]).logits, expected, 1e-9)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_a_packed_row(name, has_mask):
    model, texts, _ = build(name)
    each = [model(x[None], labels=x[None]) for x in texts]
    ids, positions = torch.cat(texts)[None], torch.cat([torch.arange(len(x)) for x in texts])[None]
    mask = torch.ones_like(ids) if has_mask else None
    isonorm.exact(model, strict=True)
    output = model(ids, attention_mask=mask, position_ids=positions, labels=ids)
    assert_close(output.logits, torch.cat([y.logits for y in each], 1), 1e-6)
    losses = [y.loss * (len(x) - 1) for x, y in zip(texts, each, strict=True)]
    assert_same_step(model, output.loss, sum(losses) / (ids.numel() - 3))


@pytest.mark.parametrize("side", SIDES)
@torch.no_grad()
def test_attentions_and_hidden_states(side):
    model, texts = small("BertModel", **WORDS, attn_implementation="eager"), build("BERT")[1]
    options = dict(output_attentions=True, output_hidden_states=True)
    each, (ids, mask) = [model(x[None], **options) for x in texts], padded(texts, side, 1)
    output = isonorm.exact(model)(ids, mask, **options)
    assert_rows(output.hidden_states[1], [y.hidden_states[1][0] for y in each], side)
    pairs = (mask[:, None] * mask[..., None]).flatten(1)
    expected = [y.attentions[1][0].flatten(1).T for y in each]
    assert_rows(output.attentions[1].flatten(2).mT, expected, pairs)


@pytest.mark.parametrize("side", SIDES)
@torch.no_grad()
def test_a_decoding_loop_of_the_users_own(side):
    model, texts, _ = build("GPT-2")
    expected = torch.cat([model(F.pad(x, (0, 2), value=7)[None]).logits[:, -2:] for x in texts])
    (ids, mask), steps = padded(texts, side), []
    output = isonorm.exact(model)(ids, attention_mask=mask)
    for _ in range(2):
        mask, cache = F.pad(mask, (0, 1), value=1), output.past_key_values
        output = model(torch.full((3, 1), 7), past_key_values=cache, attention_mask=mask)
        steps.append(output.logits)
    assert_close(torch.cat(steps, 1), expected, 1e-9)
    with pytest.raises(isonorm.PaddingError, match="the cache does not hold"):
        model(
            ids[:, :1], past_key_values=cache, attention_mask=F.pad(mask, (0, 1), value=1).flip(0)
        )


def test_detr_with_its_pixel_mask_and_labels():
    model, images, _ = build("DETR")
    pixels, mask = torch.full((3, 3, 67, 70), torch.nan).double(), torch.zeros(3, 67, 70).long()
    for n, image in enumerate(images):
        _, h, w = image.shape
        pixels[n, :, :h, :w], mask[n, :h, :w] = image, 1
    boxes = torch.tensor([[0.5, 0.4, 0.2, 0.3], [0.3, 0.6, 0.1, 0.2]]).double()
    labels = [{"class_labels": torch.tensor([0, 1]), "boxes": boxes * s} for s in (1, 0.9, 0.8)]
    model.loss_function, loss_function = None, model.loss_function
    each = [model(x[None]) for x in images]
    logits, found = (torch.cat([y[name] for y in each]) for name in ("logits", "pred_boxes"))
    torch.set_default_dtype(torch.float64)
    try:
        expected = loss_function(logits, labels, "cpu", found, model.config)[0]
        model.loss_function = loss_function
        output = isonorm.exact(model)(pixels, pixel_mask=mask, labels=labels)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(output.logits, logits, 1e-6)
    assert_same_step(model, output.loss, expected)


@torch.no_grad()
def test_encodec_reads_its_padding_mask_in_its_own_sense():
    model, waves = small("EncodecModel", **CODEC), build("EnCodec encoder")[1]
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_()
    expected = [model(x[None]).audio_values[0].T for x in waves]
    x, mask = padded([x.T for x in waves])
    assert_rows(isonorm.exact(model)(x.mT, mask.bool()).audio_values.mT, expected)


def vision_language(name):
    """The model, and each sample's inputs as its processor returns them."""
    texts, text = build("BERT")[1], LLAMA | {"eos_token_id": None}
    if name == "LLaVA":
        vision = VIT | {"model_type": "clip_vision_model"}
        options = dict(text_config=text | {"model_type": "llama"}, image_token_index=2)
        model = small("LlavaForConditionalGeneration", vision_config=vision, **options)
        images = [(16, {"pixel_values": torch.randn(1, 3, 32, 32).double()}) for _ in texts]
    else:
        vision = dict(depth=1, embed_dim=8, hidden_size=16, num_heads=2, patch_size=2)
        text |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
        options = dict(text_config=text, image_token_id=2, vision_start_token_id=1)
        model = small("Qwen2VLForConditionalGeneration", vision_config=vision, **options)
        images = [
            (
                h * w // 4,
                {
                    "pixel_values": torch.randn(h * w, 24).double(),
                    "image_grid_thw": torch.tensor([[1, h, w]]),
                },
            )
            for h, w in [(4, 4), (2, 6), (6, 4)]
        ]
    prompts = [
        torch.cat([x[:2], torch.tensor([1, *[2] * count]), x[2:]])
        for x, (count, _) in zip(texts, images, strict=True)
    ]

    def inputs(order, side="right"):
        ids, mask = padded([prompts[n] for n in order], side, fill=0)
        found = {key: torch.cat([images[n][1][key] for n in order]) for key in images[0][1]}
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            found["mm_token_type_ids"] = (ids == 2).int()
        return {"input_ids": ids, "attention_mask": mask, **found}

    return model, inputs


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", ["LLaVA", "Qwen2-VL"])
@torch.no_grad()
def test_images_in_the_text(name, side):
    model, inputs = vision_language(name)
    expected = [model(**inputs([n])).logits[0] for n in range(3)]
    options = dict(max_new_tokens=3, output_scores=True, return_dict_in_generate=True)
    scores = [torch.cat(model.generate(**inputs([n]), **options).scores) for n in range(3)]
    isonorm.exact(model, strict=True)
    assert_rows(model(**inputs(range(3), side)).logits, expected, side)
    actual = model.generate(**inputs(range(3), side), **options).scores
    assert_close(torch.stack(actual, 1), torch.stack(scores), 1e-5)


@pytest.mark.parametrize("kind", ["Wav2Vec2ForCTC", "Wav2Vec2ConformerForCTC"])
def test_spec_augment_leaves_the_layers_batched(kind):
    options = {key: value for key, value in WAVE.items() if key != "mask_time_prob"}
    model, seen = isonorm.exact(small(kind, **options, layerdrop=0.0).train()), []
    model.base_model.encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    x, mask = padded(build("wav2vec2")[1])
    labels = torch.tensor([[1, 2, 3], [4, -100, -100], [5, 6, -100]])
    with pytest.warns(UserWarning, match=r"_mask_hidden_states") as warned:
        model(x, attention_mask=mask, labels=labels).loss.backward()
    (hidden,), _ = seen, warned.pop()
    assert not warned.list
    assert all((x == model.base_model.masked_spec_embed).all(1).any() for x in hidden.unpad())
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
@pytest.mark.parametrize("side", SIDES)
@torch.no_grad()
def test_virtual_tokens(kind, side):
    model, texts, _ = build("Llama")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(model, config).double().eval()
    stock, (ids, mask) = copy.deepcopy(model), padded(texts, side)
    expected = [stock(*padded([x])).logits[0] for x in texts]
    actual = isonorm.exact(model)(ids, mask).logits
    assert_rows(actual, expected, F.pad(mask, (actual.shape[1] - mask.shape[1], 0), value=1))
