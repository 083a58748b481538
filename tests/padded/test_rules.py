"""One property for every rule: each sample gets the outputs and gradients of its own run."""

import itertools

import pytest
import torch

import isonorm
from isonorm import PaddedTensor
from isonorm._padded import tensor as tracking
from isonorm._padded.registry import named
from isonorm._padded.rules import elementwise

from .cases import CASES
from .cases.parts import Parameters, draw
from .oracle import as_tuple, assert_close, assert_matches_unpadded, gradients, poisoned, rows


def source(x, p, kind):
    """What comes before the operation decides what its padding holds, and what it may send back."""
    if kind == "raw":
        return x
    scale = p(4, *[1] * (x.dim() - 2))
    if kind == "open":
        return x * scale + scale
    return torch.nn.functional.group_norm(x, 1, scale.flatten())


@pytest.mark.parametrize("name", CASES)
def test_each_sample_gets_its_unpadded_result(name):
    k, case = CASES[name]
    settings = [(kind, count) for kind in ("raw", "open", "zeroed") for count in (4, 2, 1)]
    for seed, (kind, count) in enumerate(settings):
        p, samples = Parameters(), draw(k, count, seed + len(name))

        def forward(x, p=p, kind=kind):
            return case(source(x, p, kind), p)

        forward(samples[0][None])
        assert_matches_unpadded(forward, samples, range(1, k + 1), p.all(), rtol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_nothing_depends_on_the_grad_mode_or_on_spare_padding(name):
    k, case = CASES[name]
    for count, mode in (3, torch.no_grad), (1, torch.inference_mode):
        p, samples = Parameters(), draw(k, count, len(name))
        expected = [as_tuple(case(x[None].clone(), p)) for x in samples]
        batch = isonorm.pad(samples, range(1, k + 1))
        wider = torch.nn.functional.pad(batch.filled(torch.inf), (0, 3) * k, value=torch.nan)
        with mode():
            outputs = case(isonorm.as_padded(wider, batch.lengths, dim=range(2, k + 2)), p)
        for i, output in enumerate(as_tuple(outputs)):
            for part, alone in zip(rows(output, count), expected, strict=True):
                assert_close(part, alone[i], 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_a_zeroed_result_has_zero_padding_and_discards_its_gradient(name):
    k, case = CASES[name]
    p = Parameters()
    leaf, batch = poisoned(draw(k, 3, len(name)), range(1, k + 1))
    for output in as_tuple(case(source(batch, p, "zeroed"), p)):
        if isinstance(output, PaddedTensor) and tracking.has_zero_padding(output):
            data = output.as_subclass(torch.Tensor)
            assert torch.equal(data, output.filled(0))
            if data.requires_grad:
                upstream = torch.zeros_like(data).masked_fill(~output.mask, torch.nan)
                grads = torch.autograd.grad(
                    data, [leaf, *p.all()], upstream, retain_graph=True, materialize_grads=True
                )
                assert not any(grad.any() for grad in grads)


RANDOM = "dropout", "rrelu", "normal", "uniform", "exponential"
FORMS = {
    f"{getattr(f, '__qualname__', '')} {getattr(f, '__module__', '')} {f.__name__}": f
    for f in named(elementwise.NAMES)
    if not any(name in f.__name__ for name in RANDOM)
}
ARGUMENTS = [
    lambda x, w: (x,),
    lambda x, w: (x, w),
    lambda x, w: (x, x.cos(), w),
    lambda x, w: (x > 0.5, x, w),
    lambda x, w: (x, x > 0.5, w),
    lambda x, w: (x, x > 0.5, 2.0),
    lambda x, w: (x, 0.5),
    lambda x, w: (x, 0.5, 2.0),
    lambda x, w: ((x * 8).long(), (w * 4).long()),
    lambda x, w: ((x * 8).long(),),
]


@pytest.fixture
def integers_promote_to_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("integers_promote_to_float64")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_every_elementwise_function(name):
    """With each list of arguments that torch takes, differentiated wherever torch can."""
    shift = 1 if "cosh" in name else 0
    samples = [x.sigmoid() + shift for x in draw(1, 3, 0)]
    weight = torch.rand(4, 1, dtype=torch.float64, requires_grad=True)
    tested = 0
    for arguments, grad in itertools.product(ARGUMENTS, (True, False)):

        def forward(x, arguments=arguments):
            return FORMS[name](*arguments(x.clone(), weight))

        with torch.set_grad_enabled(grad):
            try:
                x = samples[0][None].requires_grad_()
                gradients([output := forward(x)], [x, weight])
            except (TypeError, RuntimeError, AttributeError, ValueError):
                continue
            if output.shape == x.shape:
                assert_matches_unpadded(forward, samples, (1,), [weight], rtol=1e-9)
                tested += 1
    assert tested
