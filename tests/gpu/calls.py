"""The calls whose kernels `ahead_of_time.py` compiles."""

import itertools
from unittest import mock

import torch

from isonorm._core.spec import (
    APPLY,
    CHANNEL,
    MERGE,
    OUTPUT_STEPS,
    RECORD,
    REDUCE,
    ROW,
    RUNNING,
    SOFTMAX,
    TRACK,
    Operands,
    Spec,
    table_shape,
)
from isonorm._core.statistics import CENTRED, L2_ADD, L2_CLAMP, RMS
from isonorm._kernels import backends
from isonorm._ops import routing, selfcheck, stages
from isonorm._ops.backward import run
from isonorm._ops.routing import Route
from isonorm._reference.steps import ACTIVATIONS
from isonorm.distributed import _fused_loss
from isonorm.distributed._exchange import Exchange
from isonorm.distributed._fused_loss import FusedLoss, Options

TRITON = Route("triton", as_op=False)
LAYER_NORM = Spec(ROW, (1,), eps=1e-5)
F64, F32, BF16, F16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
MASKS = "none", "coarse", "fine"


def empty(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


def problem(shape, dim, strided, dtype, mask):
    """A 3D input in which `dim` is contiguous, or else the other of its last two dimensions."""
    fastest = 3 - dim if strided else dim
    x = empty(*shape, dtype=dtype).movedim(fastest, 2).contiguous().movedim(2, fastest)
    sizes = [1 if (d == fastest and mask == "coarse") else n for d, n in enumerate(shape)]
    return x, None if mask == "none" else empty(*sizes, dtype=torch.bool)


def widths(strided, dtype, mask, aligned, shrink):
    """The longest statistics that stay on chip, forward and backward, and one that does not."""
    lines = 32 // dtype.itemsize if strided else 1
    forward = 16384 // lines // shrink // (2 if not aligned or (strided and mask == "fine") else 1)
    return [max(width, 16) - (not aligned) for width in (forward, forward // 2, 40_000)]


def forward(spec, x, **operands):
    """The table that it saves."""
    spec = spec if spec.family == SOFTMAX else spec._replace(stages=spec.stages | RECORD)
    return run(spec, Operands(x, **operands), TRITON)[1]


def backward(spec, x, weight=None, grad=None, **operands):
    if spec.family != SOFTMAX:
        operands.setdefault("statistics", empty(*table_shape(spec, x.shape, F32)))
    spec = spec._replace(backward=True, parameter_grads=None if weight is None else weight.dtype)
    run(spec, Operands(x, weight=weight, grad=x if grad is None else grad, **operands), TRITON)


def run_channel(strided, dtype, mask, aligned, shrink, affine):
    size = 16 - (not aligned)
    longest, longest_backward, split = widths(strided, dtype, mask, aligned, shrink)
    grouped = widths(
        strided, dtype, mask, aligned, shrink * (dtype.itemsize // 2 if strided else 16)
    )
    weight = empty(3 * size) if affine else None
    for width, groups, directions in [
        (split, None, (forward, backward)),
        (split, 3, (forward,)),
        (longest, 3 * size, (forward,)),
        (longest_backward, 3 * size, (backward,)),
        (grouped[0], 3, (forward,)),
        (grouped[1], 3, (backward,)),
    ]:
        x, flags = problem((5, 3 * size, width), 2, strided, dtype, mask)
        padding = {"mask": flags}
        if mask == ("coarse" if strided else "fine") and groups != 3:  # the same padding
            padding = {"lengths": empty(5, dtype=torch.int64)}
        for direction in directions:
            bias = {"bias": weight} if direction is forward else {}
            direction(Spec(CHANNEL, groups=groups, eps=1e-5), x, weight=weight, **bias, **padding)


def run_row(strided, dtype, mask, aligned, shrink, affine):
    longest, longest_backward, split = widths(strided, dtype, mask, aligned, shrink)
    if mask == "fine" and not strided:
        longest_backward = (longest_backward + 1) // 2 - (not aligned)
    for rule in CENTRED, RMS, L2_CLAMP, L2_ADD:
        spec = Spec(ROW, (2,), rule=rule, eps=1e-5)
        for width in (longest, longest_backward, split)[: 3 if rule in (CENTRED, RMS) else 2]:
            x, flags = problem((5, 64 - (not aligned), width), 2, strided, dtype, mask)
            weight = empty(width, dtype=dtype) if affine and rule in (CENTRED, RMS) else None
            if width != longest_backward:
                forward(
                    spec, x, mask=flags, weight=weight, bias=weight if rule == CENTRED else None
                )
            if width != longest:
                backward(spec, x, weight, mask=flags)


def run_softmax(strided, dtype, mask, aligned, shrink, affine):
    longest, longest_backward, split = widths(strided, dtype, mask, aligned, shrink)
    for width, log in itertools.product((longest, longest_backward, split), (False, True)):
        x, flags = problem((5, 64 - (not aligned), width), 2, strided, dtype, mask)
        if width != longest_backward:
            forward(Spec(SOFTMAX, (2,), log=log), x, mask=flags)
        if width != longest:
            backward(Spec(SOFTMAX, (2,), log=log), x, mask=flags)
    rows, weight = empty(*x.shape[:2], 1), empty(split) if affine else None
    stages.reduce(TRITON, x, flags, 2, weight, True)
    stages.subtract(TRITON, x, flags, 2, rows, rows)
    stages.distribute(TRITON, Operands(x, flags, weight=weight, grad=x), 2, rows, rows, rows)


def run_the_rest():
    """Common rows, running statistics, boxes, each shape of a merge, and 64-bit line numbers."""
    for dtype, width in (F32, 4096), (BF16, 5120), (F32, 6144):
        run_layer_norm(dtype, width)
    x, boxes = empty(4, 8, 14, 16, dtype=BF16), empty(8, dtype=torch.int64)
    for dtype, momentum, groups in (F32, 0.1, None), (BF16, None, None), (torch.float64, 0.1, 8):
        mean, var = empty(2, 8, dtype=dtype)
        spec = Spec(CHANNEL, groups=groups, stages=REDUCE | APPLY | TRACK, momentum=momentum)
        batches = None if groups else empty(dtype=torch.int64)
        forward(spec, x, lengths=boxes, running_mean=mean, running_var=var, batches=batches)
    frozen = Spec(CHANNEL, stages=APPLY, frozen=True)
    forward(frozen, x, running_mean=empty(8), running_var=empty(8))
    backward(frozen, x)
    for channels in 8, 2048, 16384:
        x = empty(8, channels, 64)
        statistics = stages.moments(TRITON, Operands(x), Spec(CHANNEL, eps=1e-5))
        stages.grad_sums(TRITON, Operands(x, statistics=statistics, grad=x))
        stages.reduce(TRITON, empty(channels, 40_000), None, 1, None, True)
    x = empty(2**31, 128, dtype=BF16)
    backward(LAYER_NORM, x, x[0], mask=empty(2**31, 1, dtype=torch.bool))
    run(Spec(MERGE, eps=1e-5, stages=RECORD | TRACK), Operands(empty(8, 4, 64, dtype=F64)), TRITON)
    running = dict(running_mean=empty(64), running_var=empty(64))
    run(Spec(RUNNING, stages=TRACK, momentum=0.1), Operands(empty(5, 64), **running), TRITON)


def run_layer_norm(dtype, width):
    x = empty(16_384, width, dtype=dtype)
    forward(LAYER_NORM, x, weight=x[0], bias=x[0])
    backward(LAYER_NORM, x, x[0])


def run_fused(thorough):
    """The steps of real models, at the largest tiles."""
    for width in (768, 4096, 5120, 8192, 16384) if thorough else (4096,):
        x = empty(4, 512, width, dtype=BF16)
        spec, weight, own = Spec(ROW, (2,), eps=1e-5), x[0, 0], empty(4, 1, width)
        run_steps(spec._replace(rule=RMS, activation="silu"), x, weight, gate=x)
        run_steps(spec._replace(returns_stream=True), x, weight, residual=x.float())
        if thorough:
            run_steps(spec, x, weight, scale=own, shift=own)
            run_steps(spec._replace(activation="gelu"), x, weight, scale=x, shift=x, gate=x)
    for strided, width in itertools.product((False, True), (256, 512, 4096)) if thorough else ():
        x, weight, own = (
            problem((4, 512, width), 2, strided, BF16, "none")[0],
            empty(512),
            empty(4, 512, 1),
        )
        run_steps(Spec(CHANNEL, eps=1e-5, activation="relu"), x, weight, shift=x)
        run_steps(Spec(CHANNEL, groups=32, activation="silu"), x, weight, scale=own, shift=own)
    x = empty(4, 64, 4096, dtype=BF16)
    for activation in ACTIVATIONS if thorough else ():
        spec = Spec(CHANNEL, groups=64, activation=activation, negative_slope=0.01)
        run_steps(spec, x, empty(64), lengths=empty(4, dtype=torch.int64))


def run_packed(thorough):
    offsets, sizes = empty(257, dtype=torch.int64), (8, 128, 7) if thorough else (128,)
    for channels, total in itertools.product(sizes, (6000, 200_000) if thorough else (6000,)):
        x, weight = empty(total, channels, dtype=BF16), empty(channels)
        spec = Spec(CHANNEL, groups=channels, eps=1e-5)
        backward(spec, x, weight, offsets=offsets, statistics=forward(spec, x, offsets=offsets))
        for direction in forward, backward:
            direction(Spec(SOFTMAX, (0,)), x, offsets=offsets)


def run_steps(spec, x, weight, residual=None, **operands):
    operands["bias"] = weight if spec.rule == CENTRED else None
    forward(spec, x, weight=weight, residual=residual, **operands)
    spec = spec._replace(step_grads=" ".join(name for name in OUTPUT_STEPS if name in operands))
    backward(spec, x if residual is None else residual, weight, x, stream_grad=residual, **operands)


def run_sequences():
    """A batch norm's training steps on every length from 200 to 1,600."""
    weight, lengths = empty(256), empty(16, dtype=torch.int64)
    spec = Spec(CHANNEL, eps=1e-5, stages=REDUCE | APPLY | TRACK, momentum=0.1)
    running = dict(running_mean=weight, running_var=weight, batches=empty(dtype=torch.int64))
    for length in range(200, 1601):
        x = empty(16, 256, length, dtype=BF16)
        forward(spec, x, lengths=lengths, weight=weight, bias=weight, **running)
        backward(Spec(CHANNEL, eps=1e-5), x, weight, lengths=lengths)


def run_loss():
    """On one rank, since more only lengthen a loop."""
    x, target = empty(8, 5000, dtype=BF16).requires_grad_(), empty(8, 1, dtype=torch.int64)
    for weight, smoothing, reduction in (None, 0.0, "mean"), (empty(5000), 0.1, "none"):
        options = Options(0, -100, smoothing, reduction, F32)
        FusedLoss.apply(x, target, weight, Exchange(x, None), options).sum().backward()


def run_smoke():
    """The launches of `make gpu-smoke`, on CPU tensors, whose results are then junk."""
    from benchmarks import gpu, layers

    from ..device import test_models, variants
    from ..support.layers import KINDS, step, training_step

    cpu = torch.device("cpu")
    for family, dtype in itertools.product((CHANNEL, ROW, SOFTMAX), (F32, BF16, F16)):
        with mock.patch.object(selfcheck, "assert_near"):
            assert selfcheck.difference(family, cpu, dtype, "triton") is None
    with (
        mock.patch.object(backends, "triton_obstacle", return_value=None),
        mock.patch.object(routing, "fault_of", return_value=None),
        mock.patch.object(selfcheck, "assert_near"),
        mock.patch.object(_fused_loss, "is_eager_cpu", return_value=False),
        mock.patch.object(torch, "_assert_async"),
        routing.use_backend("triton"),
    ):
        for variant in variants.VARIANTS.values():
            variants.step(variant, variant.operands(), cpu)
        for spec in KINDS:
            step(spec.build(), *spec.inputs())
            training_step(spec.build(), spec.inputs()[0].requires_grad_(), torch.tensor([7, 3, 5]))
        for (make, draw, dims, _), dtype in itertools.product(
            test_models.MODELS.values(), (F32, BF16)
        ):
            model = test_models.made_exact(make().to(dtype), dims)
            inputs = test_models.left_padded([draw(23), draw(9)], dims)
            test_models.run(model, *inputs).sum().backward()
        for problem, masked in gpu.chosen_layers(gpu.parsed(["--few", "--device", "cpu"])):
            for training in True, False:
                with torch.set_grad_enabled(training):
                    layers.build(problem, training, False, masked).contestants[gpu.OURS]()


def settings(target, thorough):
    """(dtype, mask, aligned, by how much the tiles are smaller than the largest, affine)."""
    if thorough:
        yield from itertools.product((F32, BF16, F16), MASKS, (True, False), (1,), (True,))
        yield from itertools.product((BF16,), MASKS, (True,), (2, 16), (True,))
        yield from itertools.product((F32,), MASKS, (False,), (64,), (False,))
        return
    yield F16, "coarse", True, 4, True
    if target != "90":  # which is the one that every run of the tests compiles for
        yield BF16, "fine", True, 1, True
        yield F32, "none", True, 1, True
        yield BF16, "coarse", False, 1, False


def run_all(target, thorough, case):
    """`case` is kept up to date with what is running."""
    for width in 768, 4096:
        case.update(case=f"layer norm {width}")
        run_layer_norm(BF16, width)
    case.update(case="sequences")
    run_sequences()
    case.update(case="the rest")
    run_the_rest()
    run_loss()
    case.update(case="fused")
    run_fused(thorough)
    case.update(case="packed")
    run_packed(thorough)
    chosen = settings(target, thorough)
    for setting, strided in itertools.product(chosen, (False, True)):
        case.update(case=repr(setting), aligned=setting[2])
        for family in run_channel, run_row, run_softmax:
            family(strided, *setting)

    case.update(case="other sizes", aligned=True)
    for index, shape in enumerate([(16, 64, 4000), (1, 48, 2064), (7, 1, 3000)]):
        case.update(recompiled=index > 0)
        x, flags = problem(shape, 2, False, F16, "fine")
        forward(Spec(CHANNEL, groups=shape[1], eps=1e-5), x, mask=flags)
