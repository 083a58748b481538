"""Strip the padding, call torch in float64, and hold our results to the documented bounds."""

import torch

# Output, input gradient and parameter gradients. 16-bit types get one ulp.
BOUNDS = {
    torch.float32: (1e-6, 2e-6, 1e-6),
    torch.float64: (1e-9,) * 3,
    torch.bfloat16: (2**-7,) * 3,
    torch.float16: (2**-10,) * 3,
}


def run(norm, x, weight, bias, mask, grad):
    """Our output, and the gradients of whichever of x, weight and bias there are."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in (x, weight, bias)]
    y = norm.call(*leaves, mask)
    return y.detach(), *torch.autograd.grad(y, [t for t in leaves if t is not None], grad)


def normalized(norm, x, valid):
    """The plain formula's result, and for each element the elements that share its statistic."""
    index = torch.arange(x.numel()).view(x.shape)
    members = [row[keep] for row, keep in zip(norm.rows(index), norm.rows(valid), strict=True)]
    order = torch.cat(members)
    values = [v for v in x.flatten()[order].split([len(m) for m in members]) if len(v)]
    results = torch.cat([norm.formula(v) for v in values]) if values else x.flatten()[order]

    def scattered(pieces):
        return x.new_zeros(x.numel()).index_put((order,), pieces).view(x.shape)

    def per_statistic(function, t):
        pieces = t.detach().flatten()[order].split([len(v) for v in values])
        return scattered(torch.cat([t.new_empty(0), *(function(p).expand(len(p)) for p in pieces)]))

    return scattered(results), per_statistic


def assert_within(name, got, wanted, scale, bound):
    """`got` is within `bound · scale` of `wanted`, or is what `wanted` rounds to."""
    limits = torch.finfo(got.dtype)
    error = (got.double() - wanted).abs().masked_fill(got == wanted.to(got.dtype), 0)
    excess = error / (scale * bound + limits.smallest_normal * limits.eps).clamp_min(1e-300)
    assert (excess <= 1).all(), f"{name} is off by {excess.max():.3g} times its bound of {bound}"


def check(norm, x, mask=None, *, grad=None, parameters=None):
    """Run ours with NaN in all padding, and compare it with torch on the valid values."""
    weight, bias = norm.parameters(x) if parameters is None else parameters
    grad = torch.randn_like(x) if grad is None else grad
    valid = torch.ones(x.shape, dtype=torch.bool) if mask is None else mask.expand(x.shape)
    if mask is not None:
        x.masked_fill_(~valid, torch.nan)
    y, *grads = run(norm, x, weight, bias, mask, grad)

    wide = [
        None if t is None else t.double().contiguous().detach().requires_grad_()
        for t in (x, weight, bias)
    ]
    shape = [-1 if d == (norm.parameter_dim or 0) % x.dim() else 1 for d in range(x.dim())]
    unit, per_statistic = normalized(norm, wide[0], valid)
    gain = 1.0 if weight is None else wide[1].view(shape)
    wanted = unit * gain + (0.0 if bias is None else wide[2].view(shape))
    g = grad.double().where(valid, 0.0)
    wanted_grads = torch.autograd.grad(wanted, [t for t in wide if t is not None], g)
    wanted = wanted.detach().where(valid, norm.fill)

    assert y.dtype == grads[0].dtype == x.dtype
    assert (y[~valid] == norm.fill).all()
    assert (grads[0][~valid] == 0).all()
    bounds, size = BOUNDS[x.dtype], unit.detach().abs().clamp_min(1)
    assert_within("the output", y, wanted, wanted.abs().clamp(1, 1e300), bounds[0])
    if norm.denominator is None:  # a softmax, whose gradient comes from its rounded output
        scale = g.abs() + per_statistic(lambda p: p.abs().sum() if norm.fill else p.abs().max(), g)
    else:
        rstd = per_statistic(lambda v: 1 / norm.denominator(v), wide[0])
        scale = rstd * per_statistic(lambda p: p.abs().max(), g * gain) * size
    assert_within("the input gradient", grads[0], wanted_grads[0], scale, bounds[1])
    for got, exact in zip(grads[1:], wanted_grads[1:], strict=True):
        scale = (g.abs() * size).movedim(norm.parameter_dim, 0).flatten(1).sum(1)
        assert_within("a parameter gradient", got, exact, scale, bounds[2])
    return y
