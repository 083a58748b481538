"""Norms and softmax of DTensors: one process's numbers, the input's placements, few collectives."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module
from torch.testing import assert_close

import isonorm
from isonorm import functional

from ..support import oracle, steps
from ..support.inputs import laid_out, make_mask
from ..support.meshes import (
    agrees,
    every_cut,
    expect_on_mesh,
    mesh_of,
    placements,
    spread,
    spread_like,
)
from ..support.norms import BY_NAME, NORMS
from ..support.ranks import EXACT, leaf, on_ranks
from ..support.versions import needs_torch

SHAPE = (3, 6, 5)  # two ranks cut every dimension unevenly but the channels, and four leave none
LINE_AND_SQUARE = 2, *(pytest.param(size, marks=pytest.mark.slow) for size in (3, 4))


def on_mesh(norm, mesh, cuts, plain_mask=False):
    """`norm`, with its plain arguments cut up and its result joined."""
    own = {} if norm.parameter_dim is None else {norm.parameter_dim % 3: 0}

    def call(x, weight, bias, mask):
        if not (plain_mask or mask is None):
            dims = {d: d for d in range(3) if mask.shape[d] > 1}
            mask = spread_like(mask, cuts, mesh, dims)
        parameters = (spread_like(t, cuts, mesh, own) for t in (weight, bias))
        y = norm.call(spread(x, mesh, cuts), *parameters, mask)
        assert y.placements == placements(cuts)
        return y.full_tensor()

    return norm._replace(call=call)


@pytest.mark.slow
@on_ranks(*LINE_AND_SQUARE)
def test_every_norm_cut_in_every_way_is_as_accurate_as_one_process(rank, size):
    mesh = mesh_of(size)
    for norm in NORMS:
        for index, cuts in enumerate(every_cut(mesh, 3)):
            mask = make_mask("holes", SHAPE) if index % 2 else None
            with isonorm.use_backend("cpu"):
                oracle.check(
                    on_mesh(norm, mesh, cuts, index % 3 == 0), torch.randn(SHAPE) + 9, mask
                )


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("backend_name", ["cpu", "fallback", "reference", "triton"])
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_backends_layouts_and_dtypes(rank, size, backend_name, layout, dtype):
    if backend_name == "triton":
        pytest.importorskip("triton")
    for norm in NORMS:
        for cuts in (1,), (2,):
            x = laid_out((torch.randn(SHAPE) + 3).to(dtype), layout)
            with isonorm.use_backend(backend_name):
                oracle.check(on_mesh(norm, mesh_of(size), cuts), x, make_mask("holes", SHAPE))


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("shape", [(1, 2, 70_001), (1, 4100, 3), (9, 6, 41), (1, 2, 1)], ids=str)
@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
def test_long_rows_empty_shards_and_extreme_values(rank, size, shape, scale):
    for name in "layer", "layer-of-channels", "rms", "l2", "l2-add-of-samples":
        if len(BY_NAME[name].rows(torch.empty(shape))) > 1000:  # the oracle takes them one by one
            continue
        for cuts in every_cut(mesh_of(size), 3)[1:]:
            oracle.check(on_mesh(BY_NAME[name], mesh_of(size), cuts), torch.randn(shape) * scale)


def with_steps_on_mesh(name, mesh, cuts, whole_parameters):
    def call(x, mask=None, **options):
        for key, t in options.items():
            if key in ("weight", "bias"):
                dims = {} if whole_parameters else {steps.parameter_dim(name) % 3: 0}
                options[key] = spread_like(t, cuts, mesh, dims)
            elif isinstance(t, torch.Tensor) and key != "shift":  # which stays plain
                options[key] = spread_like(
                    t, cuts, mesh, {d: d for d in range(3) if t.shape[d] > 1}
                )
        results = steps.CALLS[name](spread(x, mesh, cuts), mask=mask, **options)
        assert all(t.placements == placements(cuts) for t in results)
        return tuple(t.full_tensor() for t in results)

    return call


def check_fused_steps(name, mesh, cuts, whole_parameters=False, activation="silu"):
    extents = dict(residual="whole", scale="sample", shift="shared", gate="whole")
    operands = steps.operands_for(name, torch.randn(SHAPE), extents)
    options = {"activation": activation, "return_residual": True}
    options |= {"weight_offset": 1.0} if name in ("layer", "rms") else {}
    call = with_steps_on_mesh(name, mesh, cuts, whole_parameters)
    steps.check_steps(name, operands, make_mask("holes", SHAPE), call=call, **options)


@on_ranks(*LINE_AND_SQUARE)
def test_fused_steps(rank, size):
    mesh = mesh_of(size)
    for name in steps.CALLS:
        for index, cuts in enumerate(every_cut(mesh, 3)[1:]):
            with isonorm.use_backend("reference"):
                check_fused_steps(name, mesh, cuts, index % 2, "silu" if index % 3 else torch.sin)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("backend_name", ["cpu", "fallback", "triton"])
@pytest.mark.parametrize(("name", "dim"), [("layer", 2), ("rms", 2), ("layer-of-channels", 1)])
def test_fused_steps_of_split_rows_on_the_kernels(rank, size, backend_name, name, dim):
    if backend_name == "triton":
        pytest.importorskip("triton")
    with isonorm.use_backend(backend_name):
        check_fused_steps(name, mesh_of(size), [dim])


@needs_torch("2.13", "torch gathers an uneven gradient to store it")
@on_ranks(*LINE_AND_SQUARE)
def test_one_collective_each_way_for_each_mesh_dimension_that_cuts_the_statistic(rank, size):
    mesh = mesh_of(size)
    spans = {"batch": (0, 2), "instance": (2,), "group": (2,), "layer-of-channels": (1,)}
    spans |= {"l2": (1,), "l2-add-of-samples": (1, 2)}
    for norm in NORMS:
        own = {} if norm.parameter_dim is None else {norm.parameter_dim % 3: 0}
        for cuts in every_cut(mesh, 3):
            count = sum(d in spans.get(norm.name, (2,)) for d in cuts)
            if norm.name == "group" and (size == 3 or cuts == (1, 1)):  # shards cut the two groups
                count += cuts.count(1)
            x = leaf(spread(whole := torch.randn(SHAPE), mesh, cuts))
            parameters = [
                t if t is None else leaf(spread_like(t, cuts, mesh, own))
                for t in norm.parameters(whole)
            ]
            with expect_on_mesh(mesh, count):
                y = norm.call(x, *parameters, make_mask("holes", SHAPE))
            with expect_on_mesh(mesh, count):
                y.backward(y.detach())
            assert x.grad.placements == x.placements
            wanted = [
                Replicate() if d is None else Shard(0) if d in own else Partial() for d in cuts
            ]
            assert all(list(t.grad.placements) == wanted for t in parameters if t is not None)


def derivatives(call, *wholes):
    """The result, and first and second derivatives."""
    inputs = [leaf(t) for t in wholes]
    y = call(*inputs)
    loss = y.nan_to_num(neginf=0.0).sin().sum()
    plain = torch.autograd.grad(loss, inputs, retain_graph=True)
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    return y, plain, first, torch.autograd.grad(first[0].square().sum(), inputs[0])


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="this torch has them")
@on_ranks(2)
def test_an_older_torch_refuses_second_derivatives(rank, size):
    x = leaf(spread(torch.randn(4, 6), mesh_of(size), [0]))
    y = isonorm.functional.layer_norm(x, (6,))
    with pytest.raises(ValueError, match=r"needs torch 2\.13"):
        torch.autograd.grad(y, x, y.detach(), create_graph=True)


@needs_torch("2.13", "to_local has no second derivative")
@on_ranks(2)
@pytest.mark.parametrize("backend_name", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_second_derivatives(rank, size, backend_name):
    """The shard is cut out by hand, since DTensor's own redistribution has none."""
    mesh, x, mask = mesh_of(size), torch.randn(3, 6, 4).double(), make_mask("holes", (3, 6, 4))
    for norm in NORMS:
        for dim in 1, 2:
            parameters = norm.parameters(x)

            def call(local, dim=dim, norm=norm, parameters=parameters):
                sharded = DTensor.from_local(local, mesh, [Shard(dim)])
                return norm.call(sharded, *parameters, mask).to_local()

            with isonorm.use_backend(backend_name):
                got = derivatives(call, x.chunk(2, dim)[rank])
            with isonorm.use_backend("reference"):
                y, *grads = derivatives(lambda x, n=norm, p=parameters: n.call(x, *p, mask), x)
            wanted = y.chunk(2, dim)[rank], *((grad.chunk(2, dim)[rank],) for (grad,) in grads)
            assert_close(got, wanted, **EXACT)


@on_ranks(*LINE_AND_SQUARE)
def test_lengths_moments_and_the_causal_norm(rank, size):
    mesh, lengths = mesh_of(size), torch.tensor([[5, 2], [0, 1], [3, 3]])
    x, earlier, weight = (
        torch.randn(3, 6, 5, 3).double(),
        torch.randn(SHAPE).double(),
        torch.randn(6).double(),
    )
    moments = functional.moments
    for index, cuts in enumerate(every_cut(mesh, 4)[1:]):
        own = spread_like(lengths, cuts, mesh, {0: 0}) if index % 2 else lengths.tolist()

        def padded(function, x, *args, own=own, **options):
            return function(x, *args, lengths=own if isinstance(x, DTensor) else lengths, **options)

        for groups in 1, 3, 6:
            for call, *others in [
                (lambda x, w, g=groups: padded(functional.group_norm, x, g, w), weight),
                (lambda x, g=groups: tuple(padded(moments, x, g)),),
                (lambda x, g=groups: tuple(padded(moments, x, g, per_sample=False)),),
                (lambda x, g=groups: functional.group_norm(x, g, moments=moments(x, g)),),
                (lambda x, g=groups: moments(x, g).merge(moments(x * x, g)).denormalize(x),),
                (
                    lambda x, e, g=groups: functional.group_norm(x, g, moments=moments(e, g)),
                    earlier,
                ),
                (
                    lambda x, w, e, g=groups: padded(
                        functional.causal_group_norm, x, g, w, past=moments(e, g)
                    ),
                    weight,
                    earlier,
                ),
            ]:
                with isonorm.use_backend("reference"):
                    agrees(call, mesh, cuts, x, *others)


@on_ranks(2, pytest.param(4, marks=pytest.mark.slow))
def test_packed_batches(rank, size):
    mesh, offsets = mesh_of(size), [0, 2, 2, 8]
    x, scale = torch.randn(9, 6).double(), torch.randn(3, 6).double()
    calls = [
        lambda x, s: functional.group_norm(x, 3, offsets=offsets, scale=s),
        lambda x, s: functional.batch_norm(x, None, None, training=True, offsets=offsets, shift=s),
        lambda x, s: functional.causal_group_norm(x, 2, offsets=offsets, scale=s),
        lambda x, s: (*functional.moments(x, 2, offsets=offsets), s),
    ]
    with isonorm.use_backend("reference"):
        for cuts in every_cut(mesh, 2):
            for call in calls:
                agrees(call, mesh, cuts, x, scale)
            if 0 not in cuts:
                agrees(lambda x: functional.softmax(x, 0, offsets=offsets), mesh, cuts, x)
    with pytest.raises(ValueError, match="needs dim 0 whole"):
        functional.softmax(spread(x, mesh, [0] * mesh.ndim), 0, offsets=offsets)


@on_ranks(*LINE_AND_SQUARE)
def test_running_statistics_stay_those_of_one_process(rank, size):
    mesh = mesh_of(size)
    for kind in isonorm.BatchNorm1d, isonorm.InstanceNorm1d, isonorm.SyncBatchNorm:
        for cuts in every_cut(mesh, 3):
            for held in "plain", "replicated", "sharded":
                options = {"track_running_stats": True, "dtype": torch.float64}
                theirs = getattr(nn, kind.__name__.replace("SyncBatchNorm", "BatchNorm1d"))
                ours, theirs = kind(6, affine=False, **options), theirs(6, affine=False, **options)
                if held != "plain":
                    distribute_module(ours, mesh)
                if held == "sharded":
                    for name in "running_mean", "running_var":
                        setattr(
                            ours,
                            name,
                            spread_like(getattr(theirs, name).clone(), cuts, mesh, {1: 0}),
                        )
                x = torch.randn(SHAPE).double()
                for training in True, False:
                    with isonorm.use_backend("reference"):
                        y = ours.train(training)(spread(x, mesh, cuts))
                    assert_close(y.full_tensor(), theirs.train(training)(x), **EXACT)
                state = {
                    n: t if held == "plain" else t.full_tensor()
                    for n, t in ours.state_dict().items()
                }
                assert_close(state, dict(theirs.state_dict()), **EXACT)
