"""Padded batches do on a device what they do on the CPU, and refuse the same."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import isonorm
from benchmarks.models import ResNet
from isonorm import PaddingError

from ..padded import architectures
from ..padded.cases import CASES
from ..padded.cases.parts import Parameters, draw
from ..padded.models import Call
from ..padded.oracle import assert_matches_unpadded, rows

LEFT = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1], [0, 1, 1, 1]])


def batch_on(device, lengths=(5, 1, 3)):
    x = torch.randn(len(lengths), 2, 5)
    return isonorm.as_padded(x.to(device), torch.tensor(lengths, device=device), dim=2)


def test_a_plain_tensor_that_meets_moved_positions(device):
    x, mask = torch.randn(3, 4, device=device), LEFT.to(device)
    h = isonorm.as_padded(x, mask=mask, dim=1)
    assert_close((h * mask).sum(1).filled(), (x * mask).sum(1))
    with pytest.raises(PaddingError, match="through as_padded too"):
        h * x


@pytest.mark.parametrize(
    "padding", [{"lengths": [4, 5, 2]}, {"lengths": [4, -1, 2]}, {"mask": LEFT * 2}], ids=str
)
def test_bad_padding_raises_and_fails_no_assertion(padding, device):
    padding = {name: torch.as_tensor(x).to(device) for name, x in padding.items()}
    with pytest.raises(ValueError, match=r"must (lie between|hold only)"):
        isonorm.as_padded(torch.ones(3, 4, device=device), dim=1, **padding)


PICKS = {
    "index": lambda x, at: x[torch.arange(len(x), device=at.device), at],
    "gather": lambda x, at: x.gather(1, at[:, None].to(x.device)),
    "shared index": lambda x, at: x[:, at[1:2]],
    "index_select": lambda x, at: x.index_select(1, at[1:2].to(x.device)),
    "assignment": lambda x, at: written(x, (torch.arange(len(x), device=at.device), at), 7.0),
    "a mask": lambda x, at: written(
        x, (x > x.gather(1, at[:, None].to(x.device))).to(at.device), 7.0
    ),
}


@pytest.mark.parametrize("name", PICKS)
@pytest.mark.parametrize("is_on_host", [False, True])
def test_the_callers_positions_are_checked_on_the_host(name, is_on_host, device):
    x, at = batch_on("cpu", (5, 2, 3))[:, 0], torch.tensor([4, 1, 2])
    wanted, x = PICKS[name](x, at), x.to(device)
    at = at if is_on_host else at.to(device)
    assert_close(rows(PICKS[name](x, at).cpu(), 3), rows(wanted, 3))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        PICKS[name](x, at.clamp(min=2))


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def last_of(x):
    return x[torch.arange(x.shape[0], device=x.device), :, (x[:, 0] > -9).sum(1) - 1]


# None waits for a sample alone.
PROGRAMS = {
    "a sample of one position": lambda x: x + x[..., :1] + x[..., -1:],
    "a size and a tensor": lambda x: (
        x.sum(2) / x.shape[2] + torch.div(x.shape[2], x.cos() + 2).sum(2)
    ),
    "a size as a tensor on the host": lambda x: x * torch.tensor(x.shape[2]).float().rsqrt(),
    "interpolate": lambda x: F.interpolate(x, scale_factor=1.5, mode="linear"),
    "interpolate to a size": lambda x: F.interpolate(x, size=x.shape[2] * 2),
    "the last position": last_of,
    "a write to a slice": lambda x: written(x, (..., slice(1, None)), x[..., :-1]),
    "a write by a mask": lambda x: written(x.mT, x[:, 0] > 0, 2.0),
    "an index of positions": lambda x: x[:, :, torch.arange(x.shape[2], device=x.device).flip(0)],
    "a norm": lambda x: F.group_norm(x, 1).softmax(2),
}


def check_program(name, device):
    model, x = isonorm.exact(Call(PROGRAMS[name]), strict=True), batch_on(device)
    for found, sample in zip(rows(model(x), 3), x.unpad(), strict=True):
        assert_close(found.cpu().squeeze(), PROGRAMS[name](sample[None].cpu()).squeeze())
    return model


@pytest.mark.parametrize("name", PROGRAMS)
def test_with_lengths_on_the_device(name, device, waits_in):
    model, x = check_program(name, device), batch_on(device, (2, 1, 4))
    assert waits_in(lambda: model(x)) == []


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_mps(name, mps):
    check_program(name, mps)


def test_batches_of_either_origin_can_be_joined(device):
    given, samples = batch_on(device), [torch.randn(2, n, device=device) for n in (2, 7, 4)]
    joined = torch.cat([isonorm.pad(samples, 1), given])
    assert_close(joined.unpad(), [*samples, *given.unpad()])
    along_time = [torch.cat(pair, 1) for pair in zip(samples, given.unpad(), strict=True)]
    assert_close(torch.cat([isonorm.pad(samples, 1), given], 2).unpad(), along_time)


def test_check_finds_no_leak_where_torch_would_use_tf32(device):
    """It is CUDA's default for convolutions, and errs by 1e-3 of a ResNet's output."""
    model = ResNet((2, 2), width=32, classes=5).to(device)
    samples = [torch.randn(3, h, w, device=device) for h, w in [(40, 24), (24, 32)]]

    def run(model, x):
        assert not torch.backends.cudnn.enabled
        assert not torch.backends.cuda.matmul.allow_tf32
        return model(x)

    torch.set_float32_matmul_precision("high")
    try:
        report = isonorm.check(isonorm.exact(model), samples, (1, 2), run=run)
        assert torch.backends.cudnn.enabled
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert report.ok, report


QUICK = "Parakeet encoder", "T5", "ResNet"


@pytest.mark.filterwarnings("ignore:.*runs sample by sample")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in architectures.ARCHITECTURES | architectures.OTHERS
    ],
)
def test_an_architecture(name, device, waits_in):
    model, samples, dims = architectures.build(name)
    model, samples = model.to(device), [x.to(device) for x in samples]
    for layer in model.modules():
        if isinstance(layer, torch.nn.RNNBase):  # cuDNN has no backward in eval mode
            layer.train()
    if name == "CvT":  # alone, torch's CPU batch norm has a wrong gradient in this layout
        pytest.skip("the stand-in has no reference for it")
    stock = functools.partial(architectures.call, name, copy.deepcopy(model))
    forward = functools.partial(architectures.call, name, isonorm.exact(model))
    assert_matches_unpadded(
        forward, samples, dims, [p for p in model.parameters() if p.requires_grad]
    )
    if name in QUICK:
        batch = isonorm.pad(samples[::-1], dims)
        x, lengths, dims = batch.filled(), batch.lengths.to(device), [d + 1 for d in dims]
        waits = waits_in(lambda: forward(isonorm.as_padded(x, lengths, dim=dims)))
        assert len(waits) <= 1 + len(waits_in(lambda: stock(x))), waits


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_rule(name, device):
    k, case = CASES[name]
    p, samples = Parameters(), [x.to(device) for x in draw(k, 3, len(name))]
    with device:  # the cases name no device for the tensors that they make
        case(samples[0][None], p)
        model = isonorm.exact(Call(lambda x: case(x, p)), strict=True)
        assert_matches_unpadded(model, samples, range(1, k + 1), p.all(), rtol=1e-9)


def test_the_device_builds_the_tables_of_large_images(device, waits_in):
    """A border of zeros needs the valid positions, and a window without one the nearest."""
    sizes, weight = [(190, 170), (150, 201), (0, 0), (181, 160), (7, 3)], torch.randn(2, 2, 3, 3)
    batch = isonorm.pad([torch.randn(2, *size) for size in sizes], (1, 2))

    def run(x, weight):
        return F.conv2d(F.conv2d(x, weight, padding=1), weight).filled()

    inputs = batch.to(device), weight.to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert waits_in(lambda: run(*inputs)) == []
        assert_close(run(*inputs).cpu(), run(batch, weight), rtol=0, atol=1e-4)
