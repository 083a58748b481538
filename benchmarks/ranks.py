"""Two ranks over gloo on loopback, with a thread each, forward + backward."""

import os
import sys
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

import isonorm
from isonorm.distributed import all_sum, class_range, sharded_cross_entropy, sharded_entropy

from .harness import OURS, Case, report, training_step

RANKS, ROWS, CLASSES = 2, 1024, 128_000
NORM_SHAPES = [(17, 78, 801), (33, 250, 999), (18, 72, 57, 75), (7, 60, 225, 301)]  # per rank


def cross_entropy(dtype) -> Case:
    classes, target = class_range(CLASSES), torch.randint(CLASSES, (ROWS,))
    x, mesh = (
        torch.randn(ROWS, len(classes)).to(dtype).requires_grad_(),
        init_device_mesh("cpu", (RANKS,)),
    )

    def ours():
        torch.autograd.grad(sharded_cross_entropy(x, target, class_offset=classes.start), x)

    def theirs():
        with loss_parallel():
            logits = DTensor.from_local(x, mesh, [Shard(1)], run_check=False)
            torch.autograd.grad(F.cross_entropy(logits, target), x)

    label = f"{ROWS}×{CLASSES} {str(dtype).removeprefix('torch.')}"
    return Case(("cross entropy",), f"cross entropy {label}", {OURS: ours, "loss_parallel": theirs})


def batch_norm(shape, layout) -> Case:
    def noise():
        x = torch.randn(shape)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "last" else x

    x, grad, channels = noise().requires_grad_(), noise(), shape[1]
    lengths = torch.stack([torch.randint((s + 1) // 2, s + 1, shape[:1]) for s in shape[2:]], 1)
    synced, local = (
        isonorm.SyncBatchNorm(channels),
        getattr(isonorm, f"BatchNorm{len(shape) - 2}d")(channels),
    )

    def exchange(width):
        table = torch.zeros(channels * width, dtype=torch.float64)
        dist.all_gather(list(table.repeat(RANKS, 1)), table)

    def local_and_collectives():
        y = local(x, lengths=lengths)
        exchange(4)
        torch.autograd.grad(y, (x, *local.parameters()), grad)
        exchange(2)

    contestants = {
        OURS: training_step(lambda: synced(x, lengths=lengths), (x, *synced.parameters()), grad),
        "local": training_step(lambda: local(x, lengths=lengths), (x, *local.parameters()), grad),
        "local + two collectives": local_and_collectives,
    }
    return Case(
        ("synced batch norm",),
        f"synced batch norm {'×'.join(map(str, shape))} {layout}",
        contestants,
    )


def layer_norm(dim) -> Case:
    """4M elements a rank, split along the sequence (1) or the features (2)."""
    mesh, x = init_device_mesh("cpu", (RANKS,)), torch.randn(4, 1024, 1024, requires_grad=True)
    grad, parameters = torch.randn_like(x), list(torch.nn.LayerNorm(1024).parameters())

    def spread(tensor, placement):
        return DTensor.from_local(tensor.detach(), mesh, [placement]).requires_grad_()

    placement = Shard(0) if dim == 2 else Replicate()
    sharded = spread(x, Shard(dim)), *(spread(p, placement) for p in parameters)

    def step(norm, inputs, grad):
        x, *parameters = inputs
        return training_step(lambda: norm(x, x.shape[-1:], *parameters), inputs, grad)

    ours, sharded_grad = isonorm.functional.layer_norm, spread(grad, Shard(dim)).detach()
    contestants = {
        OURS: step(ours, sharded, sharded_grad),
        "local": step(ours, (x, *parameters), grad),
        "torch's on the DTensor": step(F.layer_norm, sharded, sharded_grad),
    }
    split = "sequence" if dim == 1 else "features"
    return Case((f"split {split}",), f"layer norm of a DTensor, split {split}", contestants)


def entropy() -> Case:
    x = torch.randn(ROWS // 4, len(class_range(CLASSES)), requires_grad=True)

    def plain():
        """The leanest in torch: a maximum and one sum across the ranks."""
        peak = x.detach().amax(1, keepdim=True)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        shifted = x - peak
        powers = shifted.exp()
        mass, moment = all_sum(torch.stack([powers.sum(1), (powers * shifted).sum(1)]))
        return mass.log() - moment / mass

    grad = torch.ones(len(x))
    contestants = {OURS: lambda: sharded_entropy(x), "plain formula": plain}
    steps = {name: training_step(call, [x], grad) for name, call in contestants.items()}
    return Case(("entropy",), f"entropy {len(x)}×{CLASSES}", steps)


def tables() -> Iterator[Iterator[Case]]:
    yield (cross_entropy(dtype) for dtype in (torch.float32, torch.bfloat16))
    yield (batch_norm(shape, layout) for shape in NORM_SHAPES for layout in ("first", "last"))
    yield (layer_norm(dim) for dim in (1, 2))
    yield iter([entropy()])


def work(rank: int, store: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    for cases, rounds in zip(tables(), (7, 31, 31, 7), strict=True):
        for line in report(cases, seconds=0, rounds=rounds):  # a clock would let the ranks disagree
            if rank == 0:
                print(line, flush=True)
    dist.barrier()  # or gloo may abort a process that exits right after a collective
    dist.destroy_process_group()


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (f"{folder}/store",), RANKS)
