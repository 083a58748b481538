"""Norms and softmax of DTensors: one process's numbers, the input's placements, few collectives."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import _functional_collectives
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close

import isonorm
from isonorm import distributed, functional

from ..support import oracle, steps
from ..support.inputs import laid_out, make_mask
from ..support.meshes import every_cut, expect_on_mesh, mesh_of, placements, spread, spread_like
from ..support.norms import BY_NAME, NORMS
from ..support.ranks import from_all, leaf, on_ranks

SHAPE = (3, 6, 5)  # two ranks cut every dimension unevenly but the channels, and four leave none
LINE_AND_SQUARE = [
    2,
    pytest.param(3, marks=pytest.mark.slow),
    pytest.param(4, marks=pytest.mark.slow),
]
EXACT = {"rtol": 1e-9, "atol": 1e-9}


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
@pytest.mark.parametrize("shape", [(1, 2, 70_001), (40, 6, 701), (1, 2, 1)], ids=str)
@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
def test_long_rows_empty_shards_and_extreme_values(rank, size, shape, scale):
    for name in "layer", "layer-of-channels", "rms", "l2", "l2-add-of-samples":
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


@on_ranks(*LINE_AND_SQUARE)
@pytest.mark.parametrize("backend_name", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_fused_steps(rank, size, backend_name):
    mesh, extents = mesh_of(size), dict(residual="whole", scale="sample", shift="shared")
    for name in steps.CALLS:
        for index, cuts in enumerate(every_cut(mesh, 3)[1:]):
            operands = steps.operands_for(name, torch.randn(SHAPE), extents | {"gate": "whole"})
            options = {"activation": torch.sin if index % 3 == 1 else "silu"}
            options |= {"weight_offset": 1.0} if name in ("layer", "rms") else {}
            call = with_steps_on_mesh(name, mesh, cuts, whole_parameters=index % 2)
            with isonorm.use_backend(backend_name):
                mask = make_mask("holes", SHAPE)
                steps.check_steps(name, operands, mask, call=call, return_residual=True, **options)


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


@on_ranks(2)
def test_second_derivatives(rank, size):
    """The shard is cut out by hand, since DTensor's own redistribution has none."""
    mesh, x, mask = mesh_of(size), torch.randn(3, 6, 4).double(), make_mask("holes", (3, 6, 4))
    for norm in NORMS:
        for dim in 1, 2:
            parameters = norm.parameters(x)

            def call(local, dim=dim, norm=norm, parameters=parameters):
                sharded = DTensor.from_local(local, mesh, [Shard(dim)])
                return norm.call(sharded, *parameters, mask).to_local()

            got = derivatives(call, x.chunk(2, dim)[rank])
            y, *grads = derivatives(lambda x, n=norm, p=parameters: n.call(x, *p, mask), x)
            wanted = y.chunk(2, dim)[rank], *((grad.chunk(2, dim)[rank],) for (grad,) in grads)
            assert_close(got, wanted, **EXACT)


def agrees(call, mesh, cuts, x, *others):
    """`call` gives a DTensor what it gives the whole, and so do its gradients."""

    def run(place):
        inputs = [leaf(t) for t in (x, *others)]
        results = call(place(inputs[0]), *inputs[1:])
        results = results if isinstance(results, tuple) else (results,)
        results = [t.full_tensor() if isinstance(t, DTensor) else t for t in results]
        loss = sum(t.sin().sum() for t in results if t.requires_grad)
        return results, torch.autograd.grad(loss, inputs)

    assert_close(run(lambda x: spread(x, mesh, cuts)), run(lambda x: x), **EXACT)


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


class LlamaRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(
            x.dtype
        )


def saved_bytes(call):
    storages = {}

    def note(tensor):
        storage = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(storages.values())


@on_ranks(2)
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, LlamaRMSNorm])
def test_sequence_parallel_runs_on_the_kernels_and_saves_what_a_local_norm_saves(rank, size, kind):
    mesh, x = mesh_of(size), torch.randn(2, 8, 32)
    local = isonorm.convert(nn.Sequential(kind(32)))
    parallel = parallelize_module(copy.deepcopy(local), mesh, {"0": SequenceParallel()})
    mine, whole, parts = leaf(x.chunk(2, 1)[rank].contiguous()), leaf(x), []
    with isonorm.use_backend("cpu"), expect_on_mesh(mesh, 0):
        saved = saved_bytes(lambda: parts.append(parallel(mine)))
        parts[0].to_local().sin().sum().backward()
    assert saved == saved_bytes(lambda: local(mine)) < 1.5 * mine.nbytes
    local(whole).sin().sum().backward()
    assert_close(mine.grad, whole.grad.chunk(2, 1)[rank])
    assert parallel[0].weight.grad.placements == (Partial(),)
    assert_close(parallel[0].weight.grad.full_tensor(), local[0].weight.grad)


@on_ranks(2)
def test_pending_sums_and_pending_collectives_reach_the_kernels(rank, size):
    mesh, terms = mesh_of(size), torch.randn(2, 4, 8)
    wanted = nn.functional.layer_norm(terms.sum(0), (8,))
    partial = DTensor.from_local(terms[rank], mesh, [Partial()])
    with isonorm.use_backend("cpu"):
        with expect_on_mesh(mesh, 1):
            y = functional.layer_norm(partial, (8,))
        assert y.placements == (Replicate(),)
        assert_close(y.to_local(), wanted)
        pending = partial.redistribute(placements=[Shard(0)], async_op=True)
        assert_close(functional.layer_norm(pending, (8,)).full_tensor(), wanted)
        pending = _functional_collectives.all_reduce(terms[rank], "sum", mesh)
        assert_close(functional.layer_norm(pending, (8,)), wanted)


@on_ranks(2)
def test_a_shard_that_a_reshape_has_scattered(rank, size):
    mesh, mask = mesh_of(size), torch.arange(12) % 5 > 0
    x, weight = torch.randn(3, 4, 8).double(), torch.randn(8).double()
    agrees(
        lambda x, w: functional.layer_norm(x.flatten(0, 1), (8,), w, mask=mask),
        mesh,
        [1],
        x,
        weight,
    )


@on_ranks(2)
def test_faults_raise_alike_on_every_rank(rank, size):
    mesh, x = mesh_of(size), torch.randn(4, 6)
    by_rows, by_features = spread(x, mesh, [0]), spread(x, mesh, [1])
    one_bad_value = spread(torch.ones(4, 6).index_fill(1, torch.tensor(5), 2.0), mesh, [1])
    for call, message in [
        (lambda: functional.layer_norm(by_features, (3,)), r"input of shape \(4, 6\)"),
        (lambda: functional.rms_norm(by_features, (6,), torch.ones(3)), r"shape \(6,\)"),
        (lambda: functional.rms_norm(by_rows, (6,), mask=torch.ones(2)), "mask must have shape"),
        (lambda: functional.rms_norm(by_rows, (6,), gate=x[:2]), "gate must have"),
        (lambda: functional.rms_norm(by_rows, (6,), mask=torch.arange(4)), "only 1"),
        (lambda: functional.rms_norm(by_features, (6,), mask=one_bad_value), "on rank 1: a mask"),
        (lambda: functional.softmax(by_features, 1, mask=one_bad_value), "on rank 1: a mask"),
        (lambda: functional.group_norm(by_rows[..., None], 2, lengths=[1, 1, 1, 2]), "lengths"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            call()
        assert len(set(from_all(str(caught.value)))) == 1


@pytest.mark.slow
@on_ranks(4)
def test_a_synced_batch_norm_refuses_a_mesh_that_lacks_some_of_its_ranks(rank, size):
    x = spread(torch.randn(4, 6), mesh_of(size)["tp"], [0])
    with pytest.raises(ValueError, match="mesh of 2 for a group of 4"):
        isonorm.SyncBatchNorm(6)(x)
    assert distributed.sync_rms_norm(x, (6,)).placements == x.placements


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dim", [0, 1])
def test_compiled_as_one_graph(rank, size, compiler, dim):
    torch.compiler.reset()
    mesh, mask = mesh_of(size), torch.rand(4, 6) > 0.2

    def forward(x, weight):
        y = functional.layer_norm(x, (6,), weight, mask=mask, activation="silu")
        return functional.softmax(functional.rms_norm(y, (6,), weight, residual=x), 1)

    def run(call):
        inputs = leaf(spread(x, mesh, [dim])), leaf(spread_like(weight, [dim], mesh, {1: 0}))
        y = call(*inputs)
        return [t.full_tensor() for t in (y, *torch.autograd.grad(y, inputs, y.detach()))]

    x, weight = torch.randn(4, 6), torch.randn(6)
    assert_close(run(torch.compile(forward, fullgraph=True, backend=compiler)), run(forward))
