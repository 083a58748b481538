"""Device meshes over the test's ranks, and DTensors that autograd links to plain tensors."""

import contextlib
import functools
import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

from .ranks import EXACT, leaf


@functools.cache
def mesh_of(size):
    """2 × 2 for four ranks, and otherwise a line."""
    if size == 4:
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return init_device_mesh("cpu", (size,))


def placements(cuts):
    """From the tensor dimension that each mesh dimension cuts, or None."""
    return tuple(Replicate() if d is None else Shard(d) for d in cuts)


def every_cut(mesh, dims):
    return list(itertools.product([None, *range(dims)], repeat=mesh.ndim))


def spread(whole, mesh, cuts):
    """Every rank has the same `whole`, and gets its whole gradient."""
    if whole is None:
        return None
    same = DTensor.from_local(whole, mesh, placements([None] * mesh.ndim), run_check=False)
    return same.redistribute(placements=placements(cuts))


def spread_like(operand, x_cuts, mesh, dims):
    """Cut with the input along `dims`, which maps the input's dimensions to the operand's."""
    return spread(operand, mesh, [dims.get(d) for d in x_cuts])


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


@contextlib.contextmanager
def expect_on_mesh(mesh, count):
    """So many collectives on the mesh's groups and the world together, by their own counters."""
    groups = {*mesh.get_all_groups(), dist.group.WORLD}

    def issued():
        return sum(group._get_sequence_number_for_group() for group in groups)

    before = issued()
    yield
    assert issued() - before == count, f"{issued() - before} collectives, for {count}"
