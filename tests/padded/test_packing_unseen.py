"""What autograd, and calls that no mode sees, make of a packed tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import isonorm
from isonorm import PaddingError
from isonorm._padded.exact.packing.tensor import PackedTensor

from .models import Call, clips
from .oracle import assert_matches_unpadded
from .packing import packing


def hidden_and_loss():
    """A result, a view that has been used, and a loss that depends on both."""
    torch.manual_seed(0)
    conv = nn.Conv1d(4, 4, 3).double()

    def forward(x):
        y = conv(x)
        view = y.mT
        return y, view, view.sin().mT * y.cos()

    y, view, z = isonorm.exact(Call(forward))(isonorm.pad(clips(), 1))
    return (y, view), z.filled().square().sum() + view.filled().sum() + y.filled().exp().sum()


def by_grad(hidden, loss):
    return torch.autograd.grad(loss, hidden)


def by_retaining(hidden, loss):
    for x in hidden:
        x.retain_grad()
    loss.backward(retain_graph=True)
    loss.backward()
    return [x.grad for x in hidden]


def by_hooks(hidden, loss):
    grads = [[] for _ in hidden]
    for x, seen in zip(hidden, grads, strict=True):
        x.register_hook(seen.append)
    loss.backward()
    return [
        isonorm.as_padded(g, x.lengths, dim=d)
        for (g,), x, d in zip(grads, hidden, (2, 1), strict=True)
    ]


def by_backward(hidden, loss):
    loss.backward(inputs=hidden)
    return [x.grad for x in hidden]


@pytest.mark.parametrize("ask", [by_grad, by_retaining, by_hooks, by_backward])
def test_the_gradient_of_a_hidden_state_that_is_asked_for_afterwards(ask, way):
    with packing("never"):
        expected = [grad.filled() for grad in ask(*hidden_and_loss())]
    torch.testing.assert_close([grad.filled() for grad in ask(*hidden_and_loss())], expected)


@pytest.mark.parametrize("hook", [torch.neg, torch.neg_, lambda grad: grad.neg_() is None or None])
def test_a_hook_cannot_change_that_gradient(hook, joined):
    (y, _), loss = hidden_and_loss()
    y.register_hook(hook)
    with pytest.raises(PaddingError, match=r"changes a gradient.*forward hook"):
        loss.backward()


def test_what_would_give_only_a_part_of_that_gradient_raises(joined):
    (y, _), _ = hidden_and_loss()
    with pytest.raises(PaddingError, match="has used it packed"):
        torch.autograd.graph.get_gradient_edge(y)
    y.retain_grad()
    with pytest.raises(PaddingError, match="after the write"):
        y.mul_(2).filled().sum().backward()


def test_a_try_that_has_run_backward_is_not_repeated(joined):
    weight = torch.ones(4, 1, dtype=torch.float64, requires_grad=True)

    def forward(x):
        y = x * weight
        F.mse_loss(y * 2, x).backward(retain_graph=True)
        y.register_hook(torch.neg)

    model = isonorm.exact(Call(forward))
    with pytest.raises(PaddingError, match="backward has run"):
        model(isonorm.pad(clips(), 1))
    model(isonorm.pad(clips(), 1))


def test_a_write_that_fails_on_the_second_sample_is_not_made_twice():
    layer = nn.Linear(4, 1).double()

    def forward(x):
        with torch.no_grad():
            y = layer(F.pad(x, (1, -1)).mT)
        return y.add_(layer.bias)

    results = []
    for way in "apart", "never":
        with packing(way):
            results.append(isonorm.exact(Call(forward))(isonorm.pad(clips((6, 1, 5)), 1)).filled())
    torch.testing.assert_close(*results)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Passenger(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, passenger):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum() * torch.ones(3, 4, 9, dtype=grad.dtype)


def hooked(x, early):
    y = x if early else x.sin()
    x.register_hook(torch.neg)
    return y * x.cos()


def with_inner_gradient(x):
    (slope,) = torch.autograd.grad(x.sin(), x, torch.ones_like(x), create_graph=True)
    return slope * x


def hooked_after_a_write(x):
    y = x * 3
    torch.no_grad()(torch.clamp_)(x, -1, 1)
    x.register_hook(torch.neg)
    return y + x


def by_a_copy_of_an_expansion(x):
    copies = x[:, None].expand(-1, 2, -1, -1)
    first = copies[:, 0]
    return torch.autograd.grad(first, copies, torch.ones_like(x))[0][:, 1] + x


SCRIPT = torch.jit.CompilationUnit("def rows(x: Tensor) -> int:\n    return x.size(1)\n")

UNSEEN = {
    "a write without grad": hooked_after_a_write,
    "a view of an expansion": by_a_copy_of_an_expansion,
    "a size in TorchScript": lambda x: x * SCRIPT.rows(x),
    "a conjugate": lambda x: torch.complex(x, x.sin()).mH.flip(2).imag,
    "a tensor by keyword": lambda x: x.float().type_as(other=x),
    "float8": lambda x: (x > 0).to(torch.float8_e4m3fn).flip(1).double() + x,
    "a function": lambda x: Reversed.apply(x).sin(),
    "a function's unread input": lambda x: x * Passenger.apply(torch.ones(1), x),
    "a checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "a reentrant checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=True).exp(),
    "an early hook": lambda x: hooked(x, early=True),
    "a late hook": lambda x: hooked(x, early=False),
    "a gradient": with_inner_gradient,
    "a split module": lambda x: x.mul_(2) * len(range(x.shape[-1])),
    "no_grad": lambda x: torch.no_grad()(torch.flip)(x, [1]) * x,
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_autograd_does_with_a_packed_tensor(name, way):
    inner = Call(UNSEEN[name])
    model, grads = isonorm.exact(Call(lambda x: inner(x.clone()), inner)), []
    for batch_way in way, way, "never":
        leaf = isonorm.pad(clips(), 1).filled().requires_grad_()
        with packing(batch_way):
            model(isonorm.as_padded(leaf, [9, 4, 6], dim=2)).filled().square().sum().backward()
        grads.append(leaf.grad)
    torch.testing.assert_close(grads[:2], grads[2:] * 2)


class Reversing(nn.Module):
    def forward(self, x):
        return Reversed.apply(x)


def test_only_the_module_with_a_function_stays_padded(joined):
    layers = [m for _ in range(3) for m in (nn.Conv1d(4, 4, 1), Reversing())]
    model, seen = isonorm.exact(nn.Sequential(*layers).double()), []
    for conv in model[::2]:
        conv.register_forward_hook(lambda module, args, output: seen.append(type(output)))
    model(isonorm.pad(clips(), 1))
    assert seen == [PackedTensor] * 3
    assert_matches_unpadded(model, clips(), (1,), model.parameters(), rtol=1e-9)


def test_a_model_can_hook_what_another_model_has_used(joined):
    (y, _), _ = hidden_and_loss()
    seen = []
    model = isonorm.exact(Call(lambda x: (x.register_hook(seen.append), x * 2)[1]))
    model(y).filled().sum().backward()
    assert len(seen) == 1


def test_batched_gradients(way):
    conv, seeds = nn.Conv1d(4, 2, 3).double(), torch.randn(2, 3, 2, 7, dtype=torch.float64)
    y = isonorm.exact(conv)(isonorm.pad(clips(), 1)).filled()
    each = [torch.autograd.grad(y, conv.weight, seed, retain_graph=True)[0] for seed in seeds]
    (together,) = torch.autograd.grad(y, conv.weight, seeds, is_grads_batched=True)
    torch.testing.assert_close(together, torch.stack(each))


def test_a_call_that_no_mode_sees_gets_the_padded_batch(joined):
    seen = []
    isonorm.exact(Call(lambda x: seen.append(torch.Tensor(x.float()))))(isonorm.pad(clips(), 1))
    assert [x.shape for x in seen] == [(3, 4, 9)]
