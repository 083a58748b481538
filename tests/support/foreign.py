"""Norms as other libraries write them, layers that only look like norms, and a comparison."""

import itertools
import random
import threading
import time
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import isonorm

WIDTH = 8
ROWS, IMAGES = (3, 5, WIDTH), (3, WIDTH, 4, 6)


class Written(nn.Module):
    """A layer whose forward is `formula(self, *inputs)`."""

    def __init__(self, formula):
        super().__init__()
        self.formula, self.eps = formula, 1e-2
        self.weight, self.bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.register_buffer("mean", torch.randn(WIDTH))
        self.register_buffer("var", torch.rand(WIDTH) + 0.5)

    def forward(self, x, *others):
        return self.formula(self, x, *others)


class BatchNormAct(nn.BatchNorm2d):
    def __init__(self, act=None, drop=0.0, **options):
        super().__init__(WIDTH, **options)
        self.drop, self.act = nn.Dropout(drop), act or nn.ReLU(inplace=True)

    def forward(self, x):
        torch._assert(x.is_floating_point(), "as timm's layers check their input")
        return self.act(self.drop(super().forward(x)))


def rms(m, x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + m.eps)


def llama(m, x):
    return m.weight * rms(m, x.float()).to(x.dtype)


def channels_first(m, x):
    u = x.mean(1, keepdim=True)
    x = (x - u) / torch.sqrt((x - u).pow(2).mean(1, keepdim=True) + m.eps)
    return m.weight[:, None, None] * x + m.bias[:, None, None]


def unpacks_its_shape(m, x):
    _, channels, _, _ = x.shape
    var, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    return (x - mean) * (var + m.eps) ** -0.5 * m.weight.view(1, channels, 1, 1)


def permuted(m, x):
    y = F.layer_norm(x.permute(0, 2, 3, 1), m.weight.shape, m.weight, m.bias, m.eps)
    return y.permute(0, 3, 1, 2)


def folded(m, x):
    scale = m.weight * (m.var + m.eps).rsqrt()
    return x * scale.view(1, -1, 1, 1) + (m.bias - m.mean * scale).view(1, -1, 1, 1)


def frozen(m, x):
    mean, var, weight, bias = (t[:, None, None] for t in (m.mean, m.var, m.weight, m.bias))
    return (x - mean) / (var + m.eps).sqrt() * weight + bias


def in_place(m, x):
    y = x - x.mean(-1, keepdim=True)
    y = y / (y.square().mean(-1, keepdim=True) + m.eps).sqrt()
    y = y * m.weight
    y += m.bias
    return y.relu_()


def with_stream(m, x, residual):
    x = x + residual
    return llama(m, x), x


def written(formula):
    return lambda: Written(formula)


class Case(NamedTuple):
    build: object
    shape: tuple
    words: str
    inputs: int = 1


NORMS = {
    "llama": Case(written(llama), ROWS, "rms_norm"),
    "gemma": Case(
        written(lambda m, x: (rms(m, x.float()) * (1.0 + m.weight.float())).type_as(x)),
        ROWS,
        "rms_norm, weight_offset=1",
    ),
    "no weight": Case(written(rms), ROWS, "rms_norm"),
    "sum over size": Case(
        written(lambda m, x: m.weight * x / ((x * x).sum(-1, True) / x.size(-1) + m.eps).sqrt()),
        ROWS,
        "rms_norm",
    ),
    "rms with bias": Case(written(lambda m, x: llama(m, x) + m.bias), ROWS, "rms_norm, shift"),
    "gated": Case(
        written(lambda m, x, gate: llama(m, x) * F.silu(gate)), ROWS, "rms_norm, gate, silu", 2
    ),
    "stream": Case(written(with_stream), ROWS, "rms_norm", 2),
    "1 + weight": Case(
        written(lambda m, x: F.layer_norm(x, (WIDTH,), m.weight + 1, m.bias)),
        ROWS,
        "layer_norm, weight_offset=1",
    ),
    "in place": Case(written(in_place), ROWS, "layer_norm, relu"),
    "channels first": Case(written(channels_first), IMAGES, "layer_norm, dim=1"),
    "unpacks its shape": Case(written(unpacks_its_shape), IMAGES, "layer_norm, dim=1"),
    "permuted": Case(written(permuted), IMAGES, "layer_norm"),
    "permuted + gelu": Case(written(lambda m, x: F.gelu(permuted(m, x))), IMAGES, "layer_norm"),
    "folded": Case(written(folded), IMAGES, "frozen batch_norm"),
    "frozen": Case(written(frozen), IMAGES, "frozen batch_norm"),
    "group + swish": Case(
        written(lambda m, x: (y := F.group_norm(x, 2, m.weight, m.bias)) * y.sigmoid()),
        IMAGES,
        "group_norm, silu",
    ),
    "batch + relu": Case(BatchNormAct, IMAGES, "batch_norm, relu"),
    "batch + leaky": Case(
        lambda: BatchNormAct(nn.LeakyReLU(0.2)), IMAGES, "batch_norm, leaky_relu"
    ),
    "batch + mish": Case(lambda: BatchNormAct(nn.Mish()), IMAGES, "batch_norm"),
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.contiguous()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def counts(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return llama(m, x)


KEPT, LOCAL = [], threading.local()


def keeps(m, x):
    KEPT[:] = [llama(m, x)]
    return KEPT[0]


def tracks(m, x):
    m.mean.add_(1)
    return llama(m, x)


def hooks(m, x):
    y = llama(m, x)
    y.register_hook(torch.neg)
    return y


def by_root(statistic):
    return lambda m, x: m.weight * (x - x.mean(-1, keepdim=True)) / statistic(m, x)


# On rows, each with a part of the reason why it is left alone.
IMPOSTORS = {
    "clamps far out": (lambda m, x: llama(m, x).clamp(-1e4, 1e4), "clamp"),
    "scales slightly": (lambda m, x: llama(m, x) * 1.00001, "more than a norm"),
    "drops in training": (lambda m, x: F.dropout(llama(m, x), 1e-9, m.training), "dropout"),
    "differs in eval": (lambda m, x: llama(m, x) if m.training else -llama(m, x), "neg"),
    "adds noise": (lambda m, x: llama(m, x) + 0 * torch.randn_like(x), "randn_like"),
    "tosses a coin": (lambda m, x: llama(m, x) if random.random() < 2 else x, "random numbers"),
    "reads values": (lambda m, x: llama(m, x) * 1 if x.sum(-1, True).tolist() else x, "values"),
    "unbiased": (by_root(lambda m, x: (x.var(-1, keepdim=True) + m.eps).sqrt()), "var"),
    "eps outside": (by_root(lambda m, x: x.var(-1, False, True).sqrt() + m.eps), "formula"),
    "not centred": (by_root(lambda m, x: x.square().mean(-1, True).sqrt()), "formula"),
    "other axis": (by_root(lambda m, x: x.var(0, False, True).sqrt()), "formula"),
    "detaches": (lambda m, x: x * x.detach().square().mean(-1, True).rsqrt(), "detach"),
    "own backward": (lambda m, x: Reversed.apply(llama(m, x)), "backward"),
    "rounds": (lambda m, x: llama(m, x).half().float(), "rounds"),
    "writes its input": (lambda m, x: llama(m, x.mul_(2)), "more than a norm"),
    "counts": (counts, "attributes"),
    "keeps": (keeps, "keeps a tensor"),
    "tracks": (tracks, "more than a norm"),
    "hooks": (hooks, "register_hook"),
    "activates first": (lambda m, x: llama(m, x.relu()), "more than a norm: relu"),
    "prints": (lambda m, x: print(end="") or llama(m, x), "print"),
    "reads the clock": (lambda m, x: llama(m, x) if time.time() else x, "calls time"),
    "reads a thread's setting": (lambda m, x: x if vars(LOCAL) else llama(m, x), "unnoticed"),
    "twice": (lambda m, x: llama(m, llama(m, x)), "more than one"),
}


@pytest.fixture(autouse=True)
def without_compiling(request):
    """The fallback is called, and saves tensors, as the kernels are. `--thorough` runs those."""
    with isonorm.use_backend("cpu" if request.config.getoption("--thorough") else "fallback"):
        yield


class KernelCalls(TorchDispatchMode):
    """Counts our forward kernels."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.isonorm.forward.default
        return func(*args, **(kwargs or {}))


def kernel_calls(model, *args, **kwargs):
    with KernelCalls() as calls:
        model(*args, **kwargs)
    return calls.count


def observe(run, module, inputs):
    """The outputs, all gradients, the inputs afterwards and the buffers, of one step."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    copies = [leaf.clone() for leaf in leaves]
    outputs = run(*copies)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs)
    sources = [*leaves, *(p for p in module.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(loss, sources, materialize_grads=True)
    return dict(outputs=outputs, grads=grads, inputs=copies, buffers=list(module.buffers()))


def overwriting(run, module, inputs):
    """The gradients of a step whose caller overwrites the inputs before backward."""

    def step(*xs):
        outputs = run(*xs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return tuple(x.add_(sum(outputs)) for x in xs)

    return observe(step, module, inputs)


def layouts(shape):
    """Tensors of this shape: with every order of dimensions, sliced, and expanded."""
    for order in itertools.permutations(range(len(shape))):
        yield torch.empty_permuted(shape, order).normal_()
        yield torch.empty_permuted([2 * size for size in shape], order).normal_()[
            tuple(map(slice, shape))
        ]
    yield torch.randn(shape[1:]).expand(shape)
    yield torch.randn(*shape[:-2], 1, shape[-1]).expand(shape)


def assert_alike(found, wanted, tolerance=1e-5):
    """Relative to the largest value of each tensor, since sums cancel."""
    for kind in wanted:
        for a, b in zip(found[kind], wanted[kind], strict=True):
            atol = tolerance * max(b.detach().abs().max().item(), 1)
            assert_close(a, b, rtol=0, atol=atol, msg=lambda text, kind=kind: f"{kind}: {text}")
