"""Where a sample's own value and the batch's could be taken for each other."""

import copy
import itertools
import math
import operator
import pickle

import pytest
import torch
from torch import nn

import isonorm

from .models import Call
from .oracle import assert_matches_unpadded

pytestmark = pytest.mark.filterwarnings("ignore:.*runs sample by sample")


def draw(lengths=(5, 3, 2)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(n, 4, generator=generator, dtype=torch.float64) for n in lengths]


def written_by_sample(x):
    x, z = x.clone(), torch.zeros_like(x)
    for i in range(len(x)):
        z[i, -1] = 7 * x[i, 0]
        x[i, 1:].mul_(2)
        x[i] -= x[i].mean(0)
    return x + z


def forces(x):
    x = x if x.requires_grad else x.requires_grad_()
    return torch.autograd.grad(x.square().mean(), x, create_graph=True)[0]


OWN = {
    "numel and epsilon": lambda x: x - x.sum() / (x.numel() + 1e-6),
    "numel less one": lambda x: x / (x.square().sum() / (x.numel() - 1)),
    "all by a count": lambda x: x * (torch.ones_like(x).sum() == x.numel()),
    "the rest of a count": lambda x: x * (x.numel() - (x > 0).sum()),
    "a branch on a count": lambda x: x if (x > -9).sum() >= x.numel() else -x,
    "a count read as a number": lambda x: x * ((x > -9).sum().item() == x.numel()),
    "a mean from a number": lambda x: x - x.sum().item() / x.numel(),
    "equal numbers, other counts": lambda x: x * ((x[:, :2] > -9).sum().item() == x.numel()),
    "a branch on a share": lambda x: x * 2 if (x[:, :2] > -9).sum() > 0.7 * x.numel() else x,
    "numel as a limit": lambda x: x * (x.square().sum() * 9).clamp(max=x.numel()),
    "root of numel": lambda x: x * math.sqrt(x.numel()) / x.norm(),
    "flat mean and gain": lambda x: x - x.flatten().mean() * torch.arange(4),
    "len for the batch size": lambda x: x / torch.ones(len(x), x.shape[1]).sum(),
    "len in the result": lambda x: torch.ones(len(x), x.shape[1], dtype=x.dtype).sum(1),
    "loop and size": lambda x: torch.stack([x[i].sum(0) / x.shape[1] for i in range(len(x))]),
    "writes by sample": written_by_sample,
    "gradient by the input": forces,
}


@pytest.mark.parametrize("lengths", [(5, 3, 2), (3, 3, 3), (4,)])
@pytest.mark.parametrize("name", OWN)
def test_each_sample_gets_its_own(name, lengths):
    samples = draw(lengths)
    output = isonorm.exact(Call(OWN[name]))(isonorm.pad(samples, 0))
    parts = output.unpad() if isinstance(output, isonorm.PaddedTensor) else output
    for part, x in zip(parts, samples, strict=True):
        torch.testing.assert_close(part, OWN[name](x[None].clone())[0])


def test_writes_by_sample_have_gradients():
    model = isonorm.exact(Call(written_by_sample), strict=True)
    assert_matches_unpadded(model, draw(), [0], [], rtol=1e-9)


def test_a_position_must_fit_only_the_sample_that_is_picked():
    samples = draw()
    x = isonorm.pad(samples, 0)
    for i, sample in enumerate(samples):
        assert torch.equal(x[i, len(sample) - 1], sample[-1])


def test_a_write_to_a_sample_of_a_view_reaches_its_source():
    x = isonorm.pad(draw(), 0)
    x[:, 1:][1] = 7
    assert (x.unpad()[1][1:] == 7).all()


def test_a_mask_from_the_longest_length():
    class Masked(nn.Module):
        def forward(self, x, lengths):
            return (x * (torch.arange(lengths.max())[None] < lengths[:, None])[..., None]).sum(1)

    samples = draw()
    x = isonorm.pad(samples, 0)
    expected = torch.stack([sample.sum(0) for sample in samples])
    torch.testing.assert_close(isonorm.exact(Masked(), strict=True)(x, x.lengths), expected)


def test_a_masked_loss_after_the_model():
    samples = draw()
    x, rows = isonorm.pad(samples, 0), torch.cat(samples)
    mask = torch.arange(x.shape[1])[None] < x.lengths[:, None]
    assert ((x[..., 0] * mask).sum() / mask.sum()).item() == pytest.approx(rows[:, 0].mean())
    assert (x.sum() / (x.numel() + 1)).item() == pytest.approx(rows.sum() / 41)
    assert x[x >= rows.max()].max().item() == rows.max()
    with pytest.raises(isonorm.PaddingError, match="one number for all samples"):
        x - x.sum() / (x.numel() + 1)


def test_a_loss_that_an_exact_model_returns():
    samples, weight = draw(), torch.ones((), dtype=torch.float64, requires_grad=True)
    loss = isonorm.exact(Call(lambda x: (x * weight).square().mean()))(isonorm.pad(samples, 0))
    expected = torch.cat(samples).square().mean()
    for kept in loss, loss.mean(), copy.deepcopy(loss), pickle.loads(pickle.dumps(loss.detach())):
        assert kept.item() == pytest.approx(expected)
    loss.backward()
    torch.testing.assert_close(weight.grad, 2 * expected)


@pytest.mark.parametrize("start", [int, lambda: torch.zeros(())])
def test_a_split_method_cannot_count_its_samples(start):
    class Counting(nn.Module):
        def forward(self, x):
            self.seen += x.shape[0]
            return sum(x[:, t] for t in range(x.shape[1]))

    model = Counting()
    model.seen = start()
    with pytest.raises(isonorm.PaddingError, match="counts the samples"):
        isonorm.exact(model)(isonorm.pad(draw(), 0))


@pytest.mark.parametrize(
    "name", ["clamp", "max", "where", "addcmul", "atan2", "fill", "eq", "lt", "remainder", "div"]
)
def test_a_value_for_each_sample_promotes_as_a_0_d_tensor(name):
    def call(a, b):
        return getattr(torch, name)(*{"where": [a > 2], "addcmul": [a]}.get(name, []), a, b)

    samples = [torch.tensor([1.1, 2.2, 3.3]), torch.tensor([4.4, 0.5])]
    for first, second in itertools.product([torch.int32, torch.half, torch.float], repeat=2):
        plain = torch.tensor(2.1, dtype=torch.double).to(second)
        for program in (
            lambda x, a=first, b=second: call(x.to(a), x.max().to(b)),
            lambda x, a=first, plain=plain: call(x.max().to(a), plain),
        ):
            expected = [program(x[None]).squeeze() for x in samples]
            actual = [y.squeeze() for y in program(isonorm.pad(samples)).unpad()]
            torch.testing.assert_close(actual, expected)


def test_backward_takes_any_collection_of_inputs():
    weight = torch.ones((), requires_grad=True)
    for inputs in weight, iter([weight]), {"weight": weight}:
        (isonorm.pad([torch.ones(2), torch.ones(3)]) * weight).sum().backward(inputs=inputs)
    assert weight.grad == 15


@pytest.mark.parametrize("name", ["eq", "lt", "sub", "mod", "mul", "truediv", "floordiv"])
def test_a_length_that_bfloat16_cannot_hold_is_rounded_where_torch_rounds_it(name):
    def program(x):
        call = getattr(operator, name)
        return torch.stack([call(x, x.shape[1]), call(x.shape[1], x)], 2)

    samples = [torch.arange(1, n + 1).bfloat16() for n in (259, 515)]
    expected = [program(x[None])[0] for x in samples]
    torch.testing.assert_close(list(program(isonorm.pad(samples)).unpad()), expected)
