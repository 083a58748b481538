"""Models from `transformers`, unmodified: each is exact, or raises, or is caught by `check`."""

import importlib
from pathlib import Path

import pytest
import torch
import transformers

import isonorm

from .architectures import ARCHITECTURES, build, main_output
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
def test_exact(name):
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


@pytest.mark.parametrize("tracked_mask", [False, True])
@pytest.mark.parametrize(
    "name", ["wav2vec2", "wav2vec2, eager attention", "wav2vec2, layer norm", "WavLM"]
)
def test_with_an_attention_mask(name, tracked_mask):
    model, samples, dims = build(name)

    def masked(x):
        mask = torch.ones_like(x, dtype=torch.long) if tracked_mask else x.mask.long()
        return model(x, attention_mask=mask).logits

    assert_matches_unpadded(
        masked, samples, dims, model.parameters(), alone=lambda x: model(x).logits
    )


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_fine_tuning_with_ctc(reentrant, monkeypatch):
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
    loss = model(poisoned(samples, dims)[1], labels=labels).loss
    loss.backward()
    assert_close(loss, expected, 1e-9)
    assert_gradients_close([parameter.grad for parameter in parameters], grads, 1e-9)


def test_pretrained_wav2vec2_on_a_clip_padded_to_15_seconds(monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    transcribe = importlib.import_module("transcribe")
    processor = transformers.AutoProcessor.from_pretrained(transcribe.MODEL)
    model = transformers.AutoModelForCTC.from_pretrained(transcribe.MODEL).eval()
    wave = transcribe.load(examples / "speech" / "0880.flac")
    batch = transcribe.padded([transcribe.standardized(wave, processor)], 15)
    results = {
        method: logits for method, (logits,) in transcribe.logits_by_method(model, batch).items()
    }
    with torch.no_grad():
        (masked,) = model(batch, attention_mask=batch.mask.long()).logits.unpad()
    for ours in results["isonorm"], masked:
        assert_close(ours, results["alone"], 1e-4)
        assert processor.decode(ours.argmax(-1)).startswith("HE WAS NOT AN ILL DISPOSED")
    assert (results["stock"] - results["alone"]).abs().max() > 10
    assert processor.decode(results["stock, masked"].argmax(-1)) == ""
