"""convert on transformers' own models, with small configurations."""

import copy
import pickle

import pytest
import torch
import transformers

import isonorm

from .support.foreign import assert_alike, kernel_calls, without_compiling  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:isonorm")

DECODER = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
DECODER |= dict(num_attention_heads=2, num_key_value_heads=1, head_dim=16)


def decoder(name):
    config = getattr(transformers, f"{name}Config")(**DECODER)
    return getattr(transformers, f"{name}ForCausalLM")(config), {"input_ids": tokens()}


def t5():
    sizes = dict(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    inputs = {"input_ids": tokens(), "decoder_input_ids": tokens()}
    return transformers.T5ForConditionalGeneration(config), inputs


def convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ConvNextForImageClassification(config), images()


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
    )
    sizes = dict(d_model=32, encoder_ffn_dim=32, decoder_ffn_dim=32, num_queries=5)
    config = transformers.DetrConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes
    )
    return transformers.DetrForObjectDetection(config), images()


def tokens():
    return torch.randint(3, 50, (2, 7))


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


MODELS = {name: lambda name=name: decoder(name) for name in ("Llama", "Gemma2", "Qwen3")}
MODELS |= {"T5": t5, "ConvNeXt": convnext, "DETR": detr}


def norms_of(model):
    """By transformers' own naming, which `convert` does not use."""
    names = ("RMSNorm", "LayerNorm", "BatchNorm2d")
    return [name for name, m in model.named_modules() if type(m).__name__.endswith(names)]


def with_uneven_norms(model):
    for name in norms_of(model):
        for tensor in model.get_submodule(name).state_dict().values():
            tensor += 0.5 * torch.rand_like(tensor)
    return model


def step(model, inputs):
    torch.manual_seed(1)  # for dropout
    logits = model(**inputs).logits
    parameters = [p for p in model.parameters() if p.requires_grad]
    grads = torch.autograd.grad(logits.square().mean(), parameters, materialize_grads=True)
    return dict(logits=[logits], grads=grads)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in ("Llama", "Qwen3"))) for n in MODELS]
)
def test_every_norm_is_replaced(name):
    theirs, inputs = MODELS[name]()
    report = isonorm.survey(with_uneven_norms(theirs))
    assert (list(report.converted), report.left) == (norms_of(theirs), {})
    ours, calls = isonorm.convert(copy.deepcopy(theirs)), []
    for norm in report.converted:
        ours.get_submodule(norm).register_forward_hook(lambda *_: calls.append(1))
    assert kernel_calls(ours, **inputs) == len(calls) >= len(report.converted)
    for training in True, False:
        assert_alike(step(ours.train(training), inputs), step(theirs.train(training), inputs))


def test_generating_saving_and_pickling(tmp_path):
    model, inputs = decoder("Gemma2")
    settings = dict(**inputs, max_new_tokens=5, do_sample=False)
    wanted, state = with_uneven_norms(model).eval().generate(**settings), model.state_dict()
    isonorm.convert(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)
    for twin in model, pickle.loads(pickle.dumps(model)), loaded:
        assert torch.equal(twin.generate(**settings), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "Gemma2", "T5", "DETR"])
def test_the_backend_finds_the_same_norms(name):
    model, inputs = MODELS[name]()
    torch.compiler.reset()
    compiled = torch.compile(with_uneven_norms(model), backend="isonorm")
    assert_alike(step(compiled, inputs), step(model, inputs))
    with torch.profiler.profile() as profile:
        compiled(**inputs)
    assert not {"aten::rsqrt", "aten::layer_norm"} & {event.name for event in profile.events()}


@pytest.mark.slow
def test_pretrained_t5_generates_the_same_text():
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    prompts = ["translate English to German: The house is wonderful.", "cola sentence: He go."]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    wanted = model.generate(**inputs, max_new_tokens=20)
    assert len(isonorm.survey(model).converted) == 32
    assert torch.equal(isonorm.convert(model).generate(**inputs, max_new_tokens=20), wanted)
    assert tokenizer.decode(wanted[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
