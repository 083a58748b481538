"""Layouts are kept, common ones are never copied, and backward saves little."""

import itertools

import pytest
import torch
from torch.profiler import profile

import isonorm

from .support.inputs import each_layout, laid_out, make_mask, permuted, with_gaps
from .support.norms import BY_NAME, CHANNEL_NORMS, each
from .support.oracle import check, run


def count_copies(norm, x, grad, mask=None):
    parameters = norm.parameters(x)
    with profile(record_shapes=True) as profiler:
        run(norm, x, *parameters, mask, grad)
    copies = [e for e in profiler.profiler.kineto_results.events() if e.name() == "aten::copy_"]
    sizes = [torch.Size(event.shapes()[0]) for event in copies if event.dtypes()[0] == "float"]
    return sum(size.numel() == x.numel() for size in sizes)


@each()
@pytest.mark.parametrize("start", [0, *(pytest.param(n, marks=pytest.mark.large) for n in (1, 2))])
@pytest.mark.sampled
def test_every_dense_layout_is_kept(norm, start, backend):
    for order in list(itertools.permutations(range(4)))[start::3]:
        x = permuted(torch.randn(2, 4, 3, 5), order)
        assert check(norm, x, make_mask("holes", x.shape)).stride() == x.stride()
        assert norm.call(x, None, None, None).stride() == x.stride()


@each()
@each_layout
@pytest.mark.parametrize("shape", [(3, 4, 21), (3, 4, 5, 7)], ids=str)
@pytest.mark.fused
def test_both_layouts_run_without_a_copy(norm, layout, shape, kernels):
    x, grad = (laid_out(torch.randn(shape), layout) for _ in range(2))
    assert count_copies(norm, x, grad, make_mask("right", shape)) == 0


@each()
@pytest.mark.fused
def test_other_strides_get_one_copy(norm, kernels):
    assert count_copies(norm, with_gaps(torch.randn(3, 4, 21)), torch.randn(3, 4, 21)) == 1


@each()
@each_layout
@pytest.mark.sampled
def test_upstream_gradient_in_any_layout(norm, layout, kernels):
    shape = (1, 4, 5, 7)
    for grad in (
        laid_out(torch.randn(shape), "first"),
        laid_out(torch.randn(shape), "last"),
        with_gaps(torch.randn(shape)),
        torch.randn(4, 1, 1).expand(shape),
        torch.tensor(1.0).expand(shape),
        torch.randn(shape, dtype=torch.complex64).conj().imag,  # negated lazily
    ):
        before = grad.clone()
        check(norm, laid_out(torch.randn(shape), layout), grad=grad)
        assert torch.equal(grad, before)


@each()
def test_expanded_and_lazily_negated_inputs(norm, kernels):
    check(norm, torch.randn(1, 4, 9).expand(3, 4, 9))
    check(norm, torch._neg_view(torch.randn(3, 4, 9)))


@each()
@each_layout
def test_saved_tensors_may_come_back_in_another_layout(norm, layout, kernels):
    with torch.autograd.graph.saved_tensors_hooks(
        torch.clone, lambda t: permuted(t, [*range(t.dim())][::-1])
    ):
        check(norm, laid_out(torch.randn(3, 4, 9), layout), make_mask("right", (3, 4, 9)))


@each(CHANNEL_NORMS)
@each_layout
def test_a_masked_layer_saves_its_input_its_mask_and_statistics(norm, layout, kernels):
    x, mask = (
        laid_out(torch.randn(3, 4, 500), layout).requires_grad_(),
        make_mask("right", (3, 4, 500)),
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        norm.call(x, *norm.parameters(x), mask)
    others = [t for t in saved if t.data_ptr() not in (x.data_ptr(), mask.data_ptr())]
    assert len(saved) - len(others) == 2
    assert sum(t.numel() for t in others) <= 5 * 3 * 4


@pytest.mark.parametrize("name", ["batch", "group"])
def test_input_without_positions(name, backend):
    check(BY_NAME[name], torch.randn(37, 20))
    check(BY_NAME[name], torch.randn(37, 20), torch.rand(37, 1) < 0.7)


def test_channels_last_input_that_needs_no_gradient(kernels):
    x, grad = laid_out(torch.randn(2, 8, 5, 5), "last"), torch.randn(2, 8, 5, 5)
    ours, theirs = isonorm.GroupNorm(2, 8), torch.nn.GroupNorm(2, 8)
    ours(x).backward(grad)
    theirs(x.contiguous()).backward(grad)
    torch.testing.assert_close(
        [p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()]
    )


@each(CHANNEL_NORMS)
def test_bias_without_weight(norm, backend):
    check(norm, torch.randn(2, 4, 9), parameters=(None, torch.rand(4)))
