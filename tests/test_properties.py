"""Any shape, strides, mask and dtype give the oracle's answer."""

import pytest
import torch

from .support.inputs import DTYPES, permuted, with_gaps
from .support.norms import NORMS
from .support.oracle import check

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


@st.composite
def strided(draw, values):
    order = draw(st.permutations(range(values.dim())))
    return draw(st.sampled_from([lambda x: x, with_gaps]))(permuted(values, order))


def test_any_shape_strides_mask_and_dtype(backend, pytestconfig):
    is_slow = backend == "triton" and not (pytestconfig.option.cuda or pytestconfig.option.thorough)

    @hypothesis.given(st.data())
    @hypothesis.settings(max_examples=20 if is_slow else 200)
    def holds(data):
        check_drawn_case(data.draw, backend)

    holds()


def check_drawn_case(draw, backend):
    torch.manual_seed(draw(st.integers(0, 999)))
    dtypes = [dtype for dtype in DTYPES if backend != "triton" or dtype != torch.float64]
    norm, dtype = draw(st.sampled_from(NORMS)), draw(st.sampled_from(dtypes))
    sizes = [*draw(st.lists(st.integers(1, 3), max_size=2)), draw(st.integers(2, 40))]
    shape = (draw(st.integers(1, 3)), 2 * draw(st.integers(1, 10)), *sizes)
    x, grad = (draw(strided(torch.randn(shape).to(dtype))) for _ in range(2))
    mask = None
    if draw(st.booleans()):
        mask_shape = [draw(st.sampled_from([size, 1])) for size in shape]
        mask = torch.rand(mask_shape) < draw(st.sampled_from([0.1, 0.6, 0.98]))
        mask = permuted(mask, draw(st.permutations(range(len(shape)))))
    parameter_dtype = draw(st.sampled_from([dtype, torch.promote_types(dtype, torch.float32)]))
    parameters = [p if draw(st.booleans()) else None for p in norm.parameters(x, parameter_dtype)]
    check(norm, x, mask, grad=grad, parameters=parameters)
