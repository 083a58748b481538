"""Hugging Face's `Trainer`, whose updates must be those of a loop over the samples."""

import copy

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import isonorm

from .architectures import LLAMA, WAVE, WORDS, small
from .plain import padded

pytestmark = pytest.mark.filterwarnings("error:.*has run as stock")
LENGTHS = [13, 5, 9, 4, 11, 6, 8, 12]


def texts():
    torch.manual_seed(0)
    return [torch.randint(3, 30, (n,)).tolist() for n in LENGTHS]


def tokenizer(side="right"):
    words = Tokenizer(models.WordLevel({str(n): n for n in range(30)}, "1"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", padding_side=side
    )


def trainer(model, rows, collator, folder, size, steps, **options):
    # These models take `num_items_in_batch` and ignore it, so Trainer must average by itself.
    model.accepts_loss_kwargs = isinstance(model, peft.PeftModel)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        gradient_accumulation_steps=steps,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    return transformers.Trainer(model, arguments, collator, rows, rows)


def assert_trains_as_the_loop(model, rows, collator, folder, ours=None, **options):
    """Two updates on all rows: accumulated over batches of four, and over single rows."""
    stock, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    loop = trainer(stock, rows, collator, folder, 1, len(rows), **options)
    batched = trainer(isonorm.exact(model), rows, ours or collator, folder, 4, 2, **options)
    losses = [own.train().training_loss for own in (batched, loop)]
    assert losses[0] == pytest.approx(losses[1], 1e-5)
    steps = [
        torch.cat([(x - start[name]).flatten() for name, x in own.state_dict().items()])
        for own in (model, stock)
    ]
    assert steps[1].abs().max() > 1e-4
    torch.testing.assert_close(*steps, rtol=0, atol=1e-5 * steps[1].abs().max())
    return batched, loop


NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("collator", ["left", "right", isonorm.pad])
def test_classification(collator, smoothing, tmp_path):
    model = small("ConvBertForSequenceClassification", **WORDS, **NO_DROPOUT, embedding_size=16)
    rows = [{"input_ids": x, "label": len(x) % 2} for x in texts()]
    usual = transformers.DataCollatorWithPadding(
        tokenizer("left" if collator == "left" else "right")
    )
    ours = collator if callable(collator) else None
    trainers = assert_trains_as_the_loop(
        model, rows, usual, tmp_path, ours, label_smoothing_factor=smoothing
    )
    actual, expected = (own.predict(rows) for own in trainers)
    torch.testing.assert_close(actual.predictions, expected.predictions, rtol=1e-5, atol=1e-6)
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["padded", "packed", "pad"])
def test_lora_on_a_language_model(kind, checkpointing, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(small("LlamaForCausalLM", **LLAMA), config)
    model.enable_input_require_grads()
    rows = [{"input_ids": x, "labels": [-100, *x[1:]]} for x in texts()]
    usual = transformers.DataCollatorForSeq2Seq(tokenizer("left"))
    ours = {"packed": transformers.DataCollatorWithFlattening(), "pad": isonorm.pad}.get(kind)
    assert_trains_as_the_loop(
        model, rows, usual, tmp_path, ours, gradient_checkpointing=checkpointing
    )


@pytest.mark.parametrize("ours", [None, isonorm.pad])
def test_label_smoothing_and_predictions_for_each_token(ours, tmp_path):
    model = small("ConvBertForTokenClassification", **WORDS, **NO_DROPOUT, embedding_size=16)
    rows = [
        {"input_ids": x, "labels": [n % 2 for n in x[:4]] + [-100] * len(x[4:])} for x in texts()
    ]
    usual = transformers.DataCollatorForTokenClassification(tokenizer())
    trainers = assert_trains_as_the_loop(
        model, rows, usual, tmp_path, ours, label_smoothing_factor=0.1
    )
    trainers[0].data_collator = usual  # Trainer joins its predictions as plain tensors
    actual, expected = (own.predict(rows) for own in trainers)
    assert (actual.label_ids == expected.label_ids).all()
    valid = (expected.predictions != -100).all(2)
    torch.testing.assert_close(
        actual.predictions[valid], expected.predictions[valid], rtol=1e-5, atol=1e-6
    )


def test_ctc_with_its_usual_collator(tmp_path):
    def collator(rows):
        x, mask = padded([row["input_values"] for row in rows], fill=0)
        labels = padded([row["labels"] for row in rows], fill=-100)[0]
        return {"input_values": x, "attention_mask": mask, "labels": labels}

    names = "hidden_dropout attention_dropout activation_dropout final_dropout layerdrop"
    model = small(
        "Wav2Vec2ForCTC", **WAVE, **dict.fromkeys(names.split(), 0.0), ctc_loss_reduction="mean"
    )
    rows = [
        {"input_values": torch.randn(100 * len(x)).double(), "labels": torch.tensor(x[:3]) % 8 + 1}
        for x in texts()
    ]
    assert_trains_as_the_loop(model, rows, collator, tmp_path)
