"""Derivatives of every order and mode, against finite differences and written-out formulas."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import isonorm
from isonorm import functional as F

from .support.inputs import each_dtype, each_layout, laid_out, make_mask
from .support.layers import KINDS, each_layer, finite
from .support.norms import BY_NAME, NORMS, SOFTMAXES, Norm, each
from .support.oracle import run

MEAN, VAR = (
    torch.tensor([0.5, -1.0], dtype=torch.float64),
    torch.tensor([2.0, 0.3], dtype=torch.float64),
)
FROZEN = Norm(
    "frozen", lambda x, w, b, m: F.batch_norm(x, MEAN, VAR, w, b, mask=m), None, None, None, 1, True
)
P_NORMS = [
    Norm(f"p={p}", lambda x, w, b, m, p=p: F.normalize(x, p, -1, mask=m), None, None)
    for p in (1, 3, torch.inf)
]


def problem(norm, kind="holes", layout="first"):
    x = laid_out(torch.randn(2, 2, 5, dtype=torch.float64), layout)
    mask, parameters = make_mask(kind, x.shape), [p for p in norm.parameters(x) if p is not None]

    def function(x, weight=None, bias=None):
        return finite(norm.call(x, weight, bias, mask))

    return function, [t.requires_grad_() for t in (x, *parameters)]


@each([*NORMS, FROZEN, *P_NORMS])
@each_layout
@pytest.mark.parametrize("kind", ["none", "holes", "elements"])
@pytest.mark.sampled
def test_first_and_second_derivatives(norm, layout, kind):
    function, inputs = problem(norm, kind, layout)
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(
        function, inputs, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True
    )


@each()
def test_third_derivative(norm):
    function, inputs = problem(norm)

    def gradient(*inputs):
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)

    assert gradgradcheck(gradient, inputs, fast_mode=True)


@each([*NORMS, FROZEN])
def test_torch_func_agrees_with_the_kernels(norm):
    function, (x, *parameters) = problem(norm)

    def loss(x):
        return function(x, *parameters).sin().sum()

    (gradient,), direction = torch.autograd.grad(loss(x), x), torch.randn_like(x)
    assert_close(torch.func.grad(loss)(x), gradient)
    assert_close(torch.func.jvp(loss, (x,), (direction,))[1], (gradient * direction).sum())
    hessian = torch.autograd.functional.hessian(loss, x)
    assert_close(torch.func.hessian(loss)(x), hessian)
    assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(x), hessian)


@each()
def test_vmap_over_inputs_masks_and_parameters(norm):
    x, masks = torch.randn(3, 2, 4, 5), (torch.rand(3, 2, 1, 5) < 0.7).long()
    weights = norm.parameter_dim and torch.rand(3, x[0].shape[norm.parameter_dim])
    dims = 0, None if weights is None else 0, None, 0
    looped = [
        norm.call(x[i], None if weights is None else weights[i], None, masks[i]) for i in range(3)
    ]
    assert_close(torch.vmap(norm.call, dims)(x, weights, None, masks), torch.stack(looped))
    with pytest.raises(ValueError, match="got 2"):
        torch.vmap(norm.call, dims)(x, weights, None, masks * 2)


@pytest.mark.parametrize("call", [lambda x: F.layer_norm(x, (5,)), F.instance_norm])
def test_jvp_of_jvp_equals_the_written_out_formula(call):
    def formula(x):
        return (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()

    def twice(function):
        return torch.func.jvp(lambda x: torch.func.jvp(function, (x,), (u,))[1], (x,), (v,))[1]

    x, u, v = torch.randn(3, 2, 4, 5, dtype=torch.float64)
    assert_close(twice(call), twice(formula))


@each_layer(KINDS)
def test_a_tangent_on_the_upstream_gradient_is_carried(spec):
    x, mask = spec.inputs(torch.float64)
    y = spec.build(dtype=torch.float64)(x.requires_grad_(), mask)
    grad, tangent = torch.randn(2, *x.shape, dtype=torch.float64)
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(y, x, forward_ad.make_dual(grad, tangent), retain_graph=True)
        carried = forward_ad.unpack_dual(dual).tangent
    assert_close(carried, torch.autograd.grad(y, x, tangent)[0])


@pytest.mark.parametrize("name", ["group", "layer"])
def test_parameters_that_depend_on_the_input_are_counted_once(name):
    def function(x):
        weight = x[0, 0].sin()
        return BY_NAME[name].call(x, weight, weight, None)

    x = torch.randn(2, 4, 4, dtype=torch.float64, requires_grad=True)
    plain, graphed = (
        torch.autograd.grad(function(x).sum(), x, create_graph=c) for c in (False, True)
    )
    assert_close(graphed, plain)
    assert gradgradcheck(function, [x], fast_mode=True)


def test_double_backward_updates_running_statistics_once():
    layer, x = isonorm.BatchNorm1d(4, momentum=0.5), torch.randn(3, 4, 5, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    gradient.square().sum().backward()
    assert_close(layer.running_mean, x.detach().mean((0, 2)) / 2)
    assert layer.num_batches_tracked == 1


@each_dtype
@each_layout
@pytest.mark.parametrize("eps_mode", ["clamp", "add"])
@pytest.mark.parametrize("eps", [1e-12, 1e-3])
def test_normalize_at_a_zero_vector(dtype, layout, eps_mode, eps, backend):
    x = laid_out(torch.zeros(2, 4, 3, dtype=dtype), layout).requires_grad_()
    y, grad = F.normalize(x, eps=eps, eps_mode=eps_mode), torch.randn_like(x)
    assert (y == 0).all()
    for create_graph in False, True:
        (first,) = torch.autograd.grad(y, x, grad, retain_graph=True, create_graph=create_graph)
        assert_close(first, (grad.double() / eps).to(dtype))
    assert (torch.autograd.grad(first, x, torch.randn_like(x))[0] == 0).all()


@each(SOFTMAXES)
@each_layout
def test_minus_infinity_is_padding(norm, layout, backend):
    x, grad = (laid_out(torch.randn(2, 4, 19), layout) for _ in range(2))
    mask = torch.rand(x.shape) < 0.7
    mask[0, 1] = False
    grad[1] *= mask[1]  # torch's log-softmax passes a gradient through a single −inf
    grad[0, [0, 2, 3]] *= mask[0, [0, 2, 3]]
    filled = run(norm, x.masked_fill(~mask, -torch.inf), None, None, None, grad)
    assert_close(filled, run(norm, x, None, None, mask, grad))


@each_layer(KINDS)
def test_transforms_over_a_backward_pass(spec):
    x, mask = spec.inputs(torch.float64)
    layer, grads = spec.build(dtype=torch.float64), torch.randn(3, *x.shape, dtype=torch.float64)
    y = layer(x.requires_grad_(), mask)

    def backward(grad):
        return torch.autograd.grad(y, [x, *layer.parameters()], grad, retain_graph=True)

    assert_close(
        torch.vmap(backward)(grads),
        tuple(map(torch.stack, zip(*map(backward, grads), strict=True))),
    )
    assert_close(torch.func.jvp(backward, (grads[0],), (grads[1],))[1], backward(grads[1]))
