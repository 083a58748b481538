"""`exact` on the device, with masks that are there too."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import isonorm
from benchmarks.models import ResNet
from isonorm._padded.rules import varlen

from ..padded.architectures import LLAMA, WAVE, WORDS
from ..padded.models import Tagger

WIDE = {"hidden_size": 128, "num_attention_heads": 2}


class Masked(nn.Module):
    """It leaves the mask to `exact`."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, mask=None):
        return self.body(x)


def of_transformers(name, **options):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**options)).eval()


def tokens(n):
    return torch.randint(3, 30, (n,))


# name: (the model, a sample of some size, its padded dimensions, the attention layers)
MODELS = {
    "BERT": (lambda: of_transformers("BertModel", **WORDS | WIDE), tokens, (1,), 2),
    "Llama": (
        lambda: of_transformers("LlamaForCausalLM", **LLAMA | WIDE | {"head_dim": 64}),
        tokens,
        (1,),
        2,
    ),
    "wav2vec2": (
        lambda: of_transformers("Wav2Vec2ForCTC", **WAVE | WIDE),
        lambda n: torch.randn(40 * n),
        (1,),
        2,
    ),
    "ResNet": (
        lambda: Masked(ResNet((1, 1), width=8, classes=5)).eval(),
        lambda n: torch.randn(3, n + 10, 50 - n),
        (2, 3),
        0,
    ),
    "LSTM": (lambda: Masked(Tagger()), lambda n: torch.randn(n, 6), (1,), 0),  # cuDNN must train
}
each_model = pytest.mark.parametrize("name", MODELS)


def made_exact(model, dims):
    options = {"mask": "mask", "dim": dims} if isinstance(model, Masked) else {}
    return isonorm.exact(copy.deepcopy(model), strict=True, **options)


def left_padded(samples, dims):
    own = [d - 1 for d in dims]
    batch = isonorm.pad([x.flip(own) for x in samples], own)
    mask = batch.mask.flip(dims).reshape(len(samples), *[batch.mask.shape[d] for d in dims])
    return batch.filled().flip(dims), mask.long()


def run(model, x, mask=None):
    x = x.to(next(model.parameters()).dtype) if x.is_floating_point() else x
    output = model(x, **{"mask" if isinstance(model, Masked) else "attention_mask": mask})
    return output if torch.is_tensor(output) else output[0]


def step(model, outputs):
    """The samples' outputs and the parameters' gradients, each as one vector on the CPU."""
    y = torch.cat([output.flatten() for output in outputs])
    weights = (torch.arange(len(y)) % 7 / 4 - 0.75).to(y)
    grads = torch.autograd.grad(y, list(model.parameters()), weights, materialize_grads=True)
    return [x.detach().cpu().double() for x in (y, torch.cat([g.flatten() for g in grads]))]


def check(name, device, dtype):
    """The batch may be three times as far from float64 as each sample is alone on the device."""
    make, draw, dims, _ = MODELS[name]
    stock, samples = make().to(dtype), [draw(n) for n in (23, 9, 40, 16)]
    samples = [x.to(dtype) if x.is_floating_point() else x for x in samples]
    wide = copy.deepcopy(stock).double()
    alone = [run(wide, x[None])[0] for x in samples]
    wanted = step(wide, alone)
    usual = step(stock.to(device), [run(stock, x[None].to(device))[0] for x in samples])

    model = made_exact(stock, dims)
    output = run(model, *[x.to(device) for x in left_padded(samples, dims)])
    assert (output.device, output.dtype) == (device, dtype)
    found = step(model, [row[-len(y) :] for row, y in zip(output, alone, strict=True)])
    for ours, theirs, exact in zip(found, usual, wanted, strict=True):
        assert (ours - exact).norm() <= 3 * (theirs - exact).norm() + 1e-5 * exact.norm()


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_each_sample_gets_what_it_gets_alone(name, dtype, device):
    with (
        mock.patch.object(varlen, "from_data", wraps=varlen.from_data) as kernel_results,
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        check(name, device, dtype)
    assert kernel_results.call_count == (MODELS[name][3] if dtype is torch.bfloat16 else 0)


@each_model
def test_on_mps(name, mps):
    check(name, mps, torch.float32)


@each_model
@pytest.mark.parametrize("has_autocast", [False, True])
def test_a_forward_waits_once_more_than_stock(name, has_autocast, device, waits_in):
    make, draw, dims, layers = MODELS[name]
    stock = make().to(device)
    model = made_exact(stock, dims)
    first, second = (
        [x.to(device) for x in left_padded([*map(draw, sizes)], dims)]
        for sizes in ((23, 9, 40), (12, 31, 18))
    )
    with torch.autocast(device.type, torch.bfloat16, enabled=has_autocast):
        run(stock, *first), run(model, *first)  # self-checks wait
        usual = waits_in(lambda: run(stock, *second))
        with mock.patch.object(varlen, "from_data", wraps=varlen.from_data) as kernel_results:
            waits = waits_in(lambda: run(model, *second))
    assert 1 <= len(waits) <= 1 + len(usual), (waits, usual)
    assert kernel_results.call_count == layers * has_autocast


def test_all_arguments_that_say_where_the_padding_is_are_read_at_once(device, waits_in):
    stock = of_transformers("BertForQuestionAnswering", **WORDS).to(device)
    model, (ids, mask) = made_exact(stock, (1,)), left_padded([tokens(9), tokens(5)], (1,))
    answers = dict.fromkeys(["start_positions", "end_positions"], torch.tensor([6, 7]))
    inputs = dict(input_ids=ids, attention_mask=mask, position_ids=mask.cumsum(1), **answers)
    wanted = copy.deepcopy(model).cpu()(**inputs).loss
    inputs = {name: x.to(device) for name, x in inputs.items()}
    assert model(**inputs).loss.item() == pytest.approx(wanted.item(), rel=1e-4)
    assert len(waits_in(lambda: model(**inputs))) <= 1 + len(waits_in(lambda: stock(**inputs)))


def test_generate(device, waits_in):
    stock = of_transformers("LlamaForCausalLM", **LLAMA).to(device)
    prompts, steps = [tokens(n) for n in (9, 4, 6)], 5
    options = dict(max_new_tokens=steps, min_new_tokens=steps, repetition_penalty=1.5)
    model, (ids, mask) = made_exact(stock, (1,)), left_padded(prompts, (1,))
    inputs = dict(input_ids=ids.to(device), attention_mask=mask.to(device), **options)
    alone = [stock.generate(x[None].to(device), **options)[0, -steps:] for x in prompts]
    assert torch.equal(model.generate(**inputs)[:, -steps:], torch.stack(alone))
    waits, usual = (waits_in(lambda m=m: m.generate(**inputs)) for m in (model, stock))
    assert len(waits) <= len(usual) + steps + 2, (waits, usual)  # the loop's set-up reads it twice
