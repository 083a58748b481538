"""One property for every rule: each sample gets the outputs and gradients of its own run."""

import itertools

import pytest
import torch

import isonorm
from isonorm._padded.registry import named
from isonorm._padded.rules import elementwise

from .cases import CASES
from .cases.parts import Parameters, draw
from .models import Call
from .oracle import as_tuple, assert_close, assert_matches_unpadded, gradients, rows


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_every_executor_of_a_rule_equals_the_loop(name, way):
    k, case = CASES[name]
    for seed, count in enumerate((4, 2, 1)):
        p, samples = Parameters(), draw(k, count, seed + len(name))
        case(samples[0][None], p)
        model = isonorm.exact(Call(lambda x, p=p: case(x, p)), strict=True)
        assert_matches_unpadded(model, samples, range(1, k + 1), p.all(), rtol=1e-9)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_nothing_depends_on_the_grad_mode_or_on_spare_padding(name):
    k, case = CASES[name]
    for count, mode in (3, torch.no_grad), (1, torch.inference_mode):
        p, samples = Parameters(), draw(k, count, len(name))
        expected = [as_tuple(case(x[None].clone(), p)) for x in samples]
        batch = isonorm.pad(samples, range(1, k + 1))
        wider = torch.nn.functional.pad(batch.filled(torch.inf), (0, 3) * k, value=torch.nan)
        model = isonorm.exact(Call(lambda x, p=p: case(x, p)), strict=True)
        with mode():
            outputs = model(isonorm.as_padded(wider, batch.lengths, dim=range(2, k + 2)))
        for i, output in enumerate(as_tuple(outputs)):
            for part, alone in zip(rows(output, count), expected, strict=True):
                assert_close(part, alone[i], 1e-9)


class WithLengths(Call):
    def forward(self, x, lengths):
        return super().forward(x)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_plain_tensors_get_the_stock_shapes_also_if_the_samples_are_equally_long(name):
    k, case = CASES[name]
    p, samples = Parameters(), draw(k, 2, len(name))
    for own in samples, [samples[0], -samples[0]], samples[1:]:
        batch = isonorm.pad(own, range(1, k + 1))
        x = torch.nn.functional.pad(batch.filled(), (0, 4) * k)
        try:
            stock = as_tuple(case(x.clone(), p))
        except (RuntimeError, IndexError):  # the case needs a sample's own size
            continue
        options = dict(lengths="lengths", dim=range(2, k + 2), strict=True)
        model = isonorm.exact(WithLengths(lambda x: case(x, p)), **options)
        outputs = as_tuple(model(x.clone(), batch.lengths))
        assert [y.shape for y in outputs] == [y.shape for y in stock]
        expected = as_tuple(isonorm.exact(Call(lambda x: case(x, p)))(batch))
        for y, wanted in zip(outputs, expected, strict=True):
            values = wanted.unpad() if isinstance(wanted, isonorm.PaddedTensor) else [wanted]
            assert_close((y * 1.0).abs().sum(), sum((z * 1.0).abs().sum() for z in values), 1e-9)


RANDOM = "dropout", "rrelu", "normal", "uniform", "exponential", "bernoulli"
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
