"""Models from `transformers`, unmodified. All are exact under `exact`, and many without it."""

import copy
import functools
import importlib
from pathlib import Path

import pytest
import torch
import transformers

import isonorm

from .architectures import ARCHITECTURES, OTHERS, build, call, main_output
from .oracle import assert_close, assert_gradients_close, assert_matches_unpadded, poisoned

# The operation that each stops at.
REFUSED = {
    "wav2vec2-Conformer, relative": "view",
    "Parakeet encoder": "view",
    "SegFormer, segmentation head": "interpolate",
    "CvT": "cat",
    "DINOv2": "cat",
    "MobileViT": "reshape",
    "Swin": "view",
}
# The module in which each pads or crops by an amount that it computes from x.shape.
CAUGHT = {
    "SEW": "sew.encoder",
    "SEW-D": "sew_d.encoder",
    "EnCodec encoder": "layers.3",
    "EnCodec decoder": "layers.3",
    "MobileNetV2, TensorFlow padding": "mobilenet_v2.conv_stem.first_conv",
    "FocalNet, any size": "focalnet.embeddings.patch_embeddings",
}


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in REFUSED | CAUGHT])
def test_exact_by_the_rules_alone(name):
    model, samples, dims = build(name)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert_matches_unpadded(lambda x: main_output(model(x)), samples, dims, parameters)
    assert isonorm.check(model, samples, dims).ok


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    model, samples, dims = build(name)
    with pytest.raises(isonorm.PaddingError, match=f"through {REFUSED[name]}:"):
        model(isonorm.pad(samples, dims))


@pytest.mark.parametrize("name", CAUGHT)
def test_caught_by_check(name):
    assert isonorm.check(*build(name)).first_leak == CAUGHT[name]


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
    assert_close(decoded(isonorm.pad(prompts)), expected, 1e-6)


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("wrap", [isonorm.exact, lambda model: model], ids=["exact", "rules"])
def test_trainer(task, wrap, tmp_path):
    config = build("BERT")[0].config
    model, lengths = getattr(transformers, f"BertFor{task}")(config).double(), (5, 9, 3, 7, 7, 4, 2)
    stock, per_token = copy.deepcopy(model), task == "TokenClassification"
    data = [
        {
            "input_ids": torch.randint(3, 30, (n,)).tolist(),
            "labels": torch.randint(2, (n,) * per_token).tolist(),
        }
        for n in lengths
    ]
    sizes = {"per_device_train_batch_size": 7, "per_device_eval_batch_size": 2, "max_steps": 1}
    steps = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
    }
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, save_strategy="no", **sizes, **steps
    )
    trainer = transformers.Trainer(
        wrap(model),
        arguments,
        isonorm.pad,
        data,
        data,
        compute_metrics=lambda p: {"labels": int((p.label_ids != -100).sum())},
    )

    def logits():
        return [stock(torch.tensor([row["input_ids"]])).logits.view(-1, 2) for row in data]

    trainer.train()
    labels = torch.cat([torch.tensor(row["labels"]).view(-1) for row in data])
    torch.nn.functional.cross_entropy(torch.cat(logits()), labels).backward()
    torch.optim.SGD(stock.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert trainer.evaluate()["eval_labels"] == len(labels)
    for row, own in zip(trainer.predict(data).predictions, logits(), strict=True):
        row = torch.from_numpy(row).view(-1, 2)
        assert_close(row[: len(own)], own, 1e-9)
        assert (row[len(own) :] == -100).all()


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
        assert_close(model(**batch).last_hidden_state.mean(1), torch.cat(expected), 1e-5)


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


@pytest.mark.slow
def test_pretrained_wav2vec2_on_a_clip_padded_to_15_seconds(monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    transcribe = importlib.import_module("transcribe")
    processor = transformers.AutoProcessor.from_pretrained(transcribe.MODEL)
    model = transformers.AutoModelForCTC.from_pretrained(transcribe.MODEL).eval()
    wave = transcribe.load(examples / "speech" / "0880.flac")
    batch = transcribe.padded([transcribe.standardized(wave, processor)], 15)
    by_method, _ = transcribe.logits_by_method(model, batch)
    results = {method: logits for method, (logits,) in by_method.items()}
    with torch.no_grad():
        (masked,) = model(batch, attention_mask=batch.mask.long()).logits.unpad()
    for ours in results["isonorm"], masked:
        assert_close(ours, results["alone"], 1e-4)
        assert processor.decode(ours.argmax(-1)).startswith("HE WAS NOT AN ILL DISPOSED")
    assert (results["stock"] - results["alone"]).abs().max() > 10
    assert processor.decode(results["stock, masked"].argmax(-1)) == ""
