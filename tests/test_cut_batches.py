"""Offsets, moments and causal norms with the rest of torch: errors, autograd and compilers."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import isonorm
from isonorm import functional as ours
from isonorm._core.offsets import checked_offsets

OFFSETS = [0, 4, 4, 9]
CALLS = {
    "group": lambda x, offsets: ours.group_norm(x, 2, offsets=offsets),
    "softmax": lambda x, offsets: ours.softmax(x, 0, offsets=offsets),
    "moments": lambda x, offsets: ours.group_norm(
        x.cos(), 2, offsets=offsets, moments=ours.moments(x, 2, offsets=offsets)
    ),
    "causal": lambda x, offsets: ours.causal_group_norm(x, 1, offsets=offsets),
}
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 4, 9], "start at 0: got 1"),
        ([0, 5, 4, 9], "never fall: got 4"),
        ([0, 4, 11], "packed size 10: got 11"),
        ([0.0, 4.0], "integers"),
        ([[0, 4]], r"shape \(1, 2\)"),
        ([], r"N \+ 1 integers"),
    ],
    ids=str,
)
def test_bad_offsets_are_refused_before_anything_changes(offsets, message):
    layer, x = isonorm.BatchNorm1d(4), torch.randn(10, 4)
    for call in lambda x, offsets: layer(x, offsets=offsets), *CALLS.values():
        with pytest.raises(ValueError, match=message):
            call(x, offsets)
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)


def test_offsets_that_cannot_be_read_are_made_safe_for_the_kernels():
    """As on a GPU, where a kernel may run before the assertion stops the program."""

    def clamped(offsets):
        return checked_offsets(offsets, torch.empty(10, 4), 0, lambda *_: None)

    safe = torch.compile(clamped, backend="eager", fullgraph=True)(torch.tensor([3, 7, -2, 99, 5]))
    assert safe.tolist() == [0, 7, 7, 10, 10]


X, MOMENTS = torch.ones(10, 4), isonorm.Moments(*torch.ones(3, 3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.group_norm(X, 2, offsets=OFFSETS, mask=X > 0), "one of mask, lengths and"),
        (lambda: ours.group_norm(X[None], 2, offsets=OFFSETS), r"\(total, C\)"),
        (lambda: ours.group_norm(X, 2, offsets=OFFSETS, scale=X), r"shape \(3, 4\), with a row"),
        (lambda: ours.softmax(X, offsets=OFFSETS), "dim must name"),
        (lambda: ours.group_norm(X, 2, moments=MOMENTS), r"\(10, 2\) or \(2,\)"),
        (lambda: ours.group_norm(X, 2, moments=tuple(MOMENTS)), "isonorm.Moments"),
        (lambda: ours.instance_norm(X, X[0], X[1], moments=MOMENTS), "running statistics"),
        (lambda: MOMENTS.merge(ours.moments(X, 2)), r"shape \(3, 2\)"),
        (lambda: ours.moments(X, 3), "num_groups must divide"),
        (lambda: ours.causal_group_norm(X, 2), r"\(N, C, T"),
        (lambda: ours.causal_group_norm(X[..., None], 2, past=MOMENTS), "past must have shape"),
        (
            lambda: ours.group_norm(torch.nested.nested_tensor([X, X[:3]], layout=torch.jagged), 2),
            r"transpose\(1, 2\)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@each_call
def test_higher_derivatives(name):
    """Finite differences judge the reference, which then judges the kernels' way back."""
    x = torch.randn(10, 4, dtype=torch.float64, requires_grad=True)

    def second(x):
        (first,) = torch.autograd.grad(CALLS[name](x, OFFSETS).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    with isonorm.use_backend("reference"):
        assert torch.autograd.gradgradcheck(CALLS[name], (x, OFFSETS), fast_mode=True)
        wanted = second(x)
    assert_close(second(x.float()), wanted.float(), rtol=0, atol=1e-5 * wanted.abs().max().item())
    assert_close(
        torch.func.grad(lambda x: CALLS[name](x, OFFSETS).sin().sum())(x),
        torch.autograd.grad(CALLS[name](x.float(), OFFSETS).sin().sum(), x)[0],
        rtol=0,
        atol=1e-5,
    )


@each_call
@pytest.mark.parametrize(
    "backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_once_for_any_offsets(name, backend_name):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], backend=backend_name, fullgraph=True, dynamic=True)
    for index, (total, offsets) in enumerate([(10, [0, 4, 4, 6, 9]), (40, [0, 2, 5, 5, 11, 40])]):
        x, offsets = torch.randn(total, 4, requires_grad=True), torch.tensor(offsets)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            y, wanted = compiled(x, offsets), CALLS[name](x, offsets)
        assert_close(y, wanted)
        assert_close(*(torch.autograd.grad(t.sin().sum(), x) for t in (y, wanted)))
    with pytest.raises(RuntimeError, match="offsets must"):
        compiled(x, torch.tensor([0, 2, 5, 5, 11, 10**9]))


@pytest.mark.slow
def test_a_compiled_stream_and_a_jagged_tensor():
    def step(chunk, past):
        return ours.causal_group_norm(chunk, 2, past=past), ours.moments(chunk, 2).merge(past)

    def graph_norm(x):
        return ours.layer_norm(ours.instance_norm(x.transpose(1, 2)).transpose(1, 2), (4,)).values()

    x = torch.randn(2, 4, 5)
    jagged = torch.nested.nested_tensor([x[0].T, x[1].T[:3]], layout=torch.jagged)
    for function, inputs in (step, (x, ours.moments(x * 2, 2))), (graph_norm, (jagged,)):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert_close(compiled(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "name", ["group", *(pytest.param(name, marks=pytest.mark.slow) for name in list(CALLS)[1:])]
)
def test_exported(name):
    class Model(nn.Module):
        def forward(self, x, offsets):
            return CALLS[name](x, offsets)

    x, other = torch.randn(10, 4), torch.tensor([0, 2, 7, 10])
    exported = torch.export.export(Model(), (x, torch.tensor(OFFSETS))).module()
    assert_close(exported(x, other), CALLS[name](x, other))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_causal_norm_takes_longer_samples():
    traced = torch.jit.trace(CALLS["causal"], (torch.randn(4, 4), torch.tensor([0, 1, 4])))
    inputs = torch.randn(40, 4), torch.tensor([0, 3, 40])
    with isonorm.use_backend("reference"):
        assert_close(traced(*inputs), CALLS["causal"](*inputs))


def test_padded_tensors():
    clips = [torch.randn(4, length) for length in (9, 4)]
    batch = isonorm.pad(clips, dim=1)
    with isonorm.use_backend("reference"):
        found = ours.moments(batch, 2)
        normalized = ours.group_norm(batch, 2, moments=found)
        assert found.count.tolist() == [[18, 18], [8, 8]]
        assert_close(normalized.unpad(), ours.group_norm(batch, 2).unpad())
        assert_close(found.denormalize(normalized).unpad(), clips)
        alone = [ours.causal_group_norm(clip[None], 2)[0] for clip in clips]
        assert_close(ours.causal_group_norm(batch, 2).unpad(), alone)


def test_moments_are_a_pytree_that_can_be_saved():
    torch.save(MOMENTS, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert type(torch.utils._pytree.tree_map(torch.clone, loaded)) is isonorm.Moments
    assert_close(loaded, MOMENTS)
