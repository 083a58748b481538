"""Few calls that reach every Triton kernel, flag and dtype, as `test_compilation.py` checks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from isonorm import BatchNorm1d, use_backend
from isonorm import functional as F
from isonorm._core.spec import CHANNEL, Operands, Spec
from isonorm._core.statistics import MEAN, RSTD
from isonorm._ops import stages
from isonorm._ops.routing import route
from isonorm._reference.steps import ACTIVATIONS
from isonorm.distributed import sharded_cross_entropy, sharded_entropy, sharded_log_softmax

from ..support.inputs import laid_out, make_mask
from ..support.oracle import BOUNDS, assert_within

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
LONG = 20_000  # more than one program holds


class Variant(NamedTuple):
    call: Callable
    shape: tuple[int, ...]
    dtype: torch.dtype
    padding: str = "none"  # "lengths", "offsets", or a kind of `make_mask`
    layout: str = "first"
    tensors: dict | None = None  # the shapes of further operands, where None is the input's

    def operands(self):
        """On the CPU, by name."""
        shapes = {"input": None, **(self.tensors or {})}
        tensors = {name: torch.randn(shape or self.shape) + 0.5 for name, shape in shapes.items()}
        tensors = {name: x.to(self.dtype) for name, x in tensors.items()}
        tensors["input"] = laid_out(tensors["input"], self.layout)
        samples, _, *sizes = self.shape
        if self.padding == "lengths":
            columns = [torch.randint(size // 2, size + 1, (samples,)) for size in sizes]
            return tensors | {"lengths": torch.stack(columns, 1)}
        if self.padding == "offsets":
            return tensors | {"offsets": torch.tensor([0, 5, 5, samples // 2, samples - 3])}
        mask = make_mask(self.padding, self.shape)
        return tensors if mask is None else tensors | {"mask": mask}


def step(variant, operands, device, dtype=None):
    """The results of the call, and the gradients of its floating operands."""
    given = {name: x.to(device, copy=True) for name, x in operands.items()}
    floating = [name for name, x in given.items() if x.is_floating_point()]
    given |= {name: given[name].to(dtype or variant.dtype).requires_grad_() for name in floating}
    results = variant.call(**given)
    results = [results] if torch.is_tensor(results) else list(results)
    outputs = [y for y in results if y.requires_grad]
    # With the input's seed, the gradient would be the input, which a norm's backward cancels.
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(1))
    upstream = [draw(y.shape).to(variant.dtype).to(y) for y in outputs]
    grads = torch.autograd.grad(outputs, [given[name] for name in floating], upstream)
    return [x.detach() for x in (*results, *grads)]


def check(variant, device):
    """Twice, since only a plan's first call goes through Triton's launcher."""
    operands = variant.operands()
    with use_backend("reference"):
        wanted = step(variant, operands, "cpu", torch.float64)
    first, second = (step(variant, operands, device) for _ in range(2))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    for i, (found, exact) in enumerate(zip(first, wanted, strict=True)):
        scale = exact.nan_to_num(neginf=0).abs().max().clamp_min(1)
        assert_within(f"result {i}", found.cpu(), exact, scale, BOUNDS[variant.dtype][1])


def tracking(norm, dtype=None, **options):
    def call(input, **operands):
        mean, var = (input.new_full(input.shape[1:2], value, dtype=dtype) for value in (0.5, 2.0))
        return norm(input, mean, var, **operands, **options), mean, var

    return call


def cumulative(input, **operands):
    layer = BatchNorm1d(input.shape[1], momentum=None).to(input.device, input.dtype)
    return layer(input, **operands), layer.running_var, layer.num_batches_tracked.float()


def by_moments(input, **operands):
    return F.group_norm(input, 2, **operands, moments=F.moments(input, 2, **operands))


def as_two_ranks(input):
    """The merge of a synced norm, which one rank alone would skip."""
    spec, chosen = Spec(CHANNEL, eps=1e-5), route(CHANNEL, input)
    tables = [stages.moments(chosen, Operands(half), spec) for half in input.detach().chunk(2)]
    table = stages.merge(torch.stack(tables), spec, input)
    return input.clone(), table[MEAN], table[RSTD]


def loss(input, **options):
    target = torch.arange(len(input), device=input.device) * 5 % input.shape[1]
    target[1:2] = -100
    return sharded_cross_entropy(input, target, class_offset=0, **options)


def weighted_loss(input):
    weight = (torch.arange(input.shape[1], device=input.device) % 4 + 1).to(input.dtype)
    return loss(input, weight=weight, label_smoothing=0.1, reduction="none")


def last(norm, **options):
    return lambda input, **operands: norm(input, input.shape[-1:], **operands, **options)


def affine(size, **others):
    return {"weight": (size,), "bias": (size,), **others}


batch, frozen = tracking(F.batch_norm, training=True), tracking(F.batch_norm)
instance, group = tracking(F.instance_norm), partial(F.group_norm, num_groups=2)
layer, rms = last(F.layer_norm), last(F.rms_norm, eps=1e-5)
softmax, log_softmax = partial(F.softmax, dim=-1), partial(F.log_softmax, dim=-1)

VARIANTS = {
    "batch": Variant(batch, (5, 16, 300), F32, "lengths", tensors=affine(16)),
    "batch, channels last": Variant(batch, (3, 16, 9, 12), BF16, "lengths", "last", affine(16)),
    "batch, a mask for channels": Variant(batch, (5, 8, 48), F16, "elements"),
    "batch, cumulative": Variant(cumulative, (64, 24), F32),
    "batch, frozen": Variant(frozen, (3, 16, 64), BF16, "right", tensors=affine(16)),
    "instance, float64 statistics": Variant(
        tracking(F.instance_norm, torch.float64), (3, 8, 24), F32
    ),
    "batch, float64 tables of two ranks": Variant(as_two_ranks, (64, 24), F32),
    "instance": Variant(instance, (3, 6, 3, 5, 7), F32, "lengths", tensors=affine(6)),
    "instance, 16 bits": Variant(instance, (3, 8, 64), BF16),
    "instance, long": Variant(instance, (2, 2, LONG), F16, "holes"),
    "group": Variant(group, (3, 8, 64), F16, "lengths", tensors=affine(8)),
    "group, long": Variant(group, (2, 4, LONG), BF16, "lengths", tensors=affine(4)),
    "group, channels last": Variant(group, (2, 32, 40, 40), F32, "none", "last", affine(32)),
    "group, modulated": Variant(
        partial(group, activation="silu"),
        (3, 8, 64),
        BF16,
        tensors=affine(8, scale=(3, 8, 1), shift=(3, 8, 1)),
    ),
    "group, packed": Variant(group, (200, 16), BF16, "offsets", tensors=affine(16)),
    "group, by moments": Variant(by_moments, (3, 8, 100), F32, "lengths"),
    "layer": Variant(layer, (4, 6, 768), BF16, tensors=affine(768)),
    "layer, odd": Variant(layer, (4, 6, 77), F16, "holes", tensors=affine(77)),
    "layer, long": Variant(layer, (2, 2, LONG), F32, tensors=affine(LONG)),
    "layer, strided": Variant(layer, (3, 32, 48), F32, "channels", "last", affine(48)),
    "layer, with a residual": Variant(
        last(F.layer_norm, return_residual=True),
        (4, 6, 256),
        F32,
        tensors=affine(256, residual=None),
    ),
    "layer, modulated": Variant(
        layer, (4, 6, 128), F16, tensors={"scale": (4, 1, 128), "shift": (4, 1, 128)}
    ),
    "layer, scaled and shifted": Variant(
        layer, (4, 6, 128), BF16, tensors={"scale": None, "shift": None}
    ),
    "rms": Variant(rms, (4, 6, 5120), BF16, tensors={"weight": (5120,)}),
    "rms, long": Variant(rms, (2, 2, LONG), F16, tensors={"weight": (LONG,)}),
    "rms, gated": Variant(
        last(F.rms_norm, eps=1e-5, activation="silu"),
        (4, 6, 128),
        BF16,
        tensors={"gate": None, "shift": None},
    ),
    "l2": Variant(F.normalize, (3, 32, 40), BF16, "holes"),
    "l2, added": Variant(partial(F.normalize, eps=0.1, eps_mode="add"), (2, LONG), BF16),
    "softmax": Variant(softmax, (3, 4, 128), BF16, "right"),
    "softmax, strided": Variant(partial(F.softmax, dim=1), (3, 20, 33), F32, "elements"),
    "softmax, long": Variant(softmax, (2, 2, LONG), F32),
    "softmax, packed": Variant(partial(F.softmax, dim=0), (200, 8), BF16, "offsets"),
    "log softmax": Variant(log_softmax, (3, 4, 100), F16),
    "log softmax, long": Variant(log_softmax, (2, 2, LONG), F16, "holes"),
    "sharded log softmax": Variant(sharded_log_softmax, (6, 500), F16),
    "sharded entropy": Variant(sharded_entropy, (6, 500), F32),
    "sharded loss": Variant(loss, (6, 500), BF16),
    "sharded loss, weighted": Variant(weighted_loss, (6, 500), F32),
    **{
        name: Variant(partial(group, activation=name), (3, 8, 64), F32, tensors=affine(8))
        for name in ACTIVATIONS
    },
}
