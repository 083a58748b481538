"""What autograd, and calls that no mode sees, make of a batch."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import isonorm
from isonorm import PaddingError

from .models import Call, clips
from .oracle import assert_matches_unpadded

pytestmark = pytest.mark.filterwarnings("ignore:.*runs sample by sample")


def hidden_and_loss(x):
    """A result, a view that has been used, and a loss that depends on both."""
    torch.manual_seed(0)
    conv = nn.Conv1d(4, 4, 3).double()

    def forward(x):
        y = conv(x)
        view = y.mT
        return y, view, view.sin().mT * y.cos()

    y, view, z = isonorm.exact(Call(forward))(x)
    return (y, view), z.square().sum() + view.sum() + y.exp().sum()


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
    return [grad for (grad,) in grads]


def by_backward(hidden, loss):
    loss.backward(inputs=hidden)
    return [x.grad for x in hidden]


def by_a_hook_that_changes_it(hidden, loss):
    hidden[1].register_hook(lambda grad: -grad / grad.shape[1])
    return torch.autograd.grad(loss, hidden[0])


@pytest.mark.parametrize(
    "ask", [by_grad, by_retaining, by_hooks, by_backward, by_a_hook_that_changes_it]
)
def test_the_gradient_of_a_hidden_state_that_is_asked_for_afterwards(ask):
    actual = [grad.unpad() for grad in ask(*hidden_and_loss(isonorm.pad(clips(), 1)))]
    for n, x in enumerate(clips()):
        torch.testing.assert_close(
            [own[n] for own in actual], [g[0] for g in ask(*hidden_and_loss(x[None]))]
        )


def test_a_try_that_has_run_backward_is_not_repeated():
    weight = torch.ones(4, 1, dtype=torch.float64, requires_grad=True)
    inner = Call(lambda x: ((x * weight).sum().backward(), x * len(range(x.shape[-1])))[1])
    with pytest.raises(PaddingError, match="backward has run"):
        isonorm.exact(inner)(isonorm.pad(clips(), 1))
    torch.testing.assert_close(weight.grad[:, 0], torch.cat(clips(), 1).sum(1))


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
        ctx.save_for_backward(passenger)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones_like(ctx.saved_tensors[0])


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
def test_what_autograd_does_with_a_batch(name):
    inner = Call(UNSEEN[name])
    model = isonorm.exact(Call(lambda x: inner(x.clone()), inner))
    leaves = [x.requires_grad_() for x in clips()]
    grads = []
    for outputs in (
        lambda: model(isonorm.pad(leaves, 1)).unpad(),
        lambda: [model(x[None]) for x in leaves],
    ):
        sum(y.square().sum() for y in outputs()).backward()
        grads.append([x.grad for x in leaves])
        for x in leaves:
            x.grad = None
    torch.testing.assert_close(*grads)


def test_batched_gradients(way):
    conv, seeds = nn.Conv1d(4, 2, 3).double(), torch.randn(2, 3, 2, 7, dtype=torch.float64)
    y = isonorm.exact(conv)(isonorm.pad(clips(), 1)).filled()
    each = [torch.autograd.grad(y, conv.weight, seed, retain_graph=True)[0] for seed in seeds]
    (together,) = torch.autograd.grad(y, conv.weight, seeds, is_grads_batched=True)
    torch.testing.assert_close(together, torch.stack(each))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "call", [lambda x: torch.Tensor(x.float()), torch.tensor, torch.jit.script(nn.Softmax(-1))]
)
def test_a_call_that_no_subclass_sees_raises_or_gets_each_sample(call):
    with pytest.raises(RuntimeError, match="would drop the lengths"):
        call(isonorm.pad(clips(), 1)).as_subclass(torch.Tensor)
    assert_matches_unpadded(isonorm.exact(Call(lambda x: x * call(x.detach()))), clips(), (1,), [])
