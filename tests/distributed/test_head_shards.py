"""What takes a head's shard for the whole gets the right result, or an error on every rank."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.testing import assert_close

from isonorm.distributed import ShardedLinearHead, clip_grad_norm_

from ..support.ranks import EXACT, from_all, on_ranks, raises_alike, run_on_ranks

CLASSES, WIDTH = 8, 4  # a shard is square, so only the arguments say what a reduction is over
WHOLE = "needs a head's whole gradient"


def batch(step=0):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(6, WIDTH, generator=generator, dtype=torch.float64)
    return x, torch.randint(CLASSES, (6,), generator=generator)


def build(cut=False):
    """With `cut`, FSDP holds the head's parameters as DTensors."""
    options = {"batch": "replicated", "dtype": torch.float64}
    if not cut:
        return ShardedLinearHead(WIDTH, CLASSES, **options)
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    head = ShardedLinearHead(WIDTH, CLASSES, process_group=mesh.get_group("tp"), **options)
    return fully_shard(head, mesh=mesh["dp"])


def with_gradient(head):
    head(*batch()).backward()
    return head


def linear_like(head):
    linear = nn.Linear(WIDTH, CLASSES).double()
    linear.load_state_dict(head.full_state_dict())
    return linear


def train(model, optimizer, steps, step=None):
    for x, target in map(batch, steps):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            is_plain = isinstance(model, nn.Linear)
            (F.cross_entropy(model(x), target) if is_plain else model(x, target)).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.2)
        (step or optimizer.step)()


class Momentum(torch.optim.Optimizer):
    """As another library would write it. With `trust`, it scales the update as LAMB does."""

    def __init__(self, parameters, trust=False, foreach=False):
        super().__init__(parameters, {"lr": 0.1})
        self.trust, self.foreach = trust, foreach

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        moments = [self.state[p].setdefault("moment", torch.zeros_like(p)) for p in parameters]
        if self.foreach:
            torch._foreach_lerp_(moments, [p.grad for p in parameters], 0.1)
        for p, moment in zip(parameters, moments, strict=True):
            if not self.foreach:
                moment.mul_(0.9).add_(p.grad, alpha=0.1)
            update = moment + 0.01 * p
            p.sub_(update * (p.norm() / update.norm() if self.trust else 1), alpha=0.1)


each_holder = pytest.mark.parametrize("cut", [False, True], ids=["plain", "fsdp"])


@on_ranks(2)
@each_holder
def test_a_norm_of_one_shard_is_refused(rank, size, cut):
    head = with_gradient(build(cut))
    before = head.weight.grad.clone()
    for foreach in None, False, True:
        raises_alike(
            lambda f=foreach: nn.utils.clip_grad_norm_(head.parameters(), 0.01, foreach=f), WHOLE
        )
    assert torch.equal(head.weight.grad, before)
    for foreach in False, True:
        raises_alike(Momentum(head.parameters(), trust=True, foreach=foreach).step, WHOLE)
    clip_grad_norm_(head, 0.01)
    torch.optim.SGD(head.parameters(), 0.1).step()
    raises_alike(lambda: nn.utils.clip_grad_norm_(head.parameters(), 0.01), WHOLE)


@on_ranks(2)
def test_a_gradient_refuses_only_what_needs_other_classes(rank, size):
    late = ShardedLinearHead(WIDTH, CLASSES, device="meta").double().to_empty(device="cpu")
    late.reset_parameters()
    for head in build(), copy.deepcopy(with_gradient(build())), late:
        grad = with_gradient(head).weight.grad
        for reduce in (
            lambda g: g.data.float().pow(2).sum(),
            lambda g: g.abs().max(),
            lambda g: g.mean(-2),
            lambda g: torch.cat([torch.ones(3), g.flatten()]).norm(),
            lambda g: g.view(1, -1).norm(dim=1),
            lambda g: torch.linalg.vector_norm(copy.deepcopy(g), 2, (0, 1)),
            lambda g: g.T @ g,
        ):
            raises_alike(lambda r=reduce, g=grad: r(g), WHOLE)
    plain = grad.as_subclass(torch.Tensor)
    for local in (
        lambda g: g.norm(2, 1),
        lambda g: g - g.mean(dim=-1, keepdim=True),
        lambda g: torch.max(g, -g),
        lambda g: g.isfinite().all(),
        lambda g: g.split(2)[1],
        F.normalize,
    ):
        assert torch.equal(local(grad), local(plain))
    assert repr(grad).startswith("HeadShard([[")
    torch.save(grad, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()))) is torch.Tensor

    other = nn.Linear(2, 2).double()  # it shares foreach calls with the head, and stays unmarked
    other(torch.ones(2).double()).sum().backward()
    optimizer = Momentum([*head.parameters(), *other.parameters()], foreach=True)
    optimizer.step()
    assert type(optimizer.state[other.weight]["moment"]) is torch.Tensor


@on_ranks(2)
def test_averaging_a_gradient_across_shards_is_refused(rank, size):
    grad = with_gradient(build()).weight.grad
    raises_alike(lambda: dist.all_reduce(grad.data), "Leave out the head")
    raises_alike(lambda: dist.all_reduce(torch.cat([grad.view(-1)]) / size), "Leave out the head")
    raises_alike(lambda: all_reduce(grad, "sum", dist.group.WORLD), "Leave out the head")
    replicas = [dist.new_group([r]) for r in range(size)][rank]
    dist.all_reduce(grad, group=replicas)
    assert torch.equal(all_reduce(grad, "sum", replicas), grad)


@on_ranks(2)
def test_shards_that_were_made_alike_are_refused(rank, size):
    def local_sgd(head):
        inner = torch.optim.SGD(with_gradient(head).parameters(), 0.1)
        PostLocalSGDOptimizer(inner, PeriodicModelAverager(2)).step()

    for mix in (
        local_sgd,
        lambda head: dist.broadcast(head.weight.data, 0),
        lambda head: nn.init.normal_(head.weight),
    ):
        mix(head := build())
        raises_alike(lambda h=head: h(*batch()), "same weights on ranks 0 and 1")
    nn.init.zeros_(head.weight)
    train(head, torch.optim.Adam(head.parameters(), eps=1e-30), range(3))


@on_ranks(2)
def test_replicated_features_must_be_the_same_up_to_rounding(rank, size):
    head, (x, target) = build(), batch()
    other = x.clone()
    other[5, 3] += 1e-3 * rank
    raises_alike(lambda: head(other, target), "other features")
    raises_alike(lambda: head.topk(other, 1), "other features")
    assert_close(head(x * (1 + 1e-14 * rank), target), head(x, target), **EXACT)
    target[5] = -100
    assert_close(head(other, target), head(x, target), **EXACT)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, foreach=True),
    "adam": lambda p: torch.optim.Adam(p, 0.01, eps=1e-4, fused=True),
    "foreign": Momentum,
    "foreign foreach": lambda p: Momentum(p, foreach=True),
}


@on_ranks(2)
@each_holder
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_elementwise_optimizers_train_and_resume(rank, size, kind, cut):
    head = build(cut)
    linear, optimizer = linear_like(head), OPTIMIZERS[kind](head.parameters())
    train(linear, OPTIMIZERS[kind](linear.parameters()), range(4))
    train(head, optimizer, range(2))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer = OPTIMIZERS[kind](head.parameters())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(head, optimizer, range(2, 4))
    assert_close(head.full_state_dict(), dict(linear.state_dict()), **EXACT)


@on_ranks(2)
def test_optimizer_state_of_plain_shards_loads_and_another_ranks_does_not(rank, size):
    head = build()
    linear, optimizer = linear_like(head), OPTIMIZERS["sgd"](head.parameters())
    train(linear, OPTIMIZERS["sgd"](linear.parameters()), range(2))
    train(head, optimizer, range(1))
    torch.save(state := optimizer.state_dict(), file := io.BytesIO())
    state["state"] = copy.deepcopy(dict(enumerate(optimizer.state.values())))
    optimizer.load_state_dict(torch.load(io.BytesIO(from_all(file.getvalue())[1 - rank])))
    with pytest.raises(ValueError, match=f"shard of rank {rank} of 2"):
        optimizer.step()
    optimizer.load_state_dict(state)
    train(head, optimizer, range(1, 2))
    assert_close(head.full_state_dict(), dict(linear.state_dict()), **EXACT)


def torchs_state(model, optimizer):
    names = "model_state_dict", "optim_state_dict"
    return dict(zip(names, get_state_dict(model, optimizer), strict=True))


def save_and_load(rank, size, cut, folder):
    head = build(cut)
    optimizer = torch.optim.Adam(head.parameters(), 0.01, eps=1e-4)
    train(
        linear := linear_like(head), torch.optim.Adam(linear.parameters(), 0.01, eps=1e-4), range(4)
    )
    train(head, optimizer, range(2))
    dcp.save(optimizer.state_dict(), checkpoint_id=folder / "own")
    dcp.save(torchs_state(head, optimizer), checkpoint_id=folder / "torch's")

    train(head, optimizer, range(9, 10))  # which the checkpoints must undo
    dcp.load(state := optimizer.state_dict(), checkpoint_id=folder / "own")
    optimizer.load_state_dict(state)
    twin = build(cut)
    fresh = torch.optim.Adam(twin.parameters())
    dcp.load(state := torchs_state(twin, fresh), checkpoint_id=folder / "torch's")
    set_state_dict(twin, fresh, **state)
    head.load_state_dict(twin.full_state_dict())
    for model, stepping in (head, optimizer), (twin, fresh):
        train(model, stepping, range(2, 4))
        assert_close(model.full_state_dict(), dict(linear.state_dict()), **EXACT)

    optimizer.state[head.weight]["per class"] = torch.ones(len(head.classes))
    with pytest.raises(dcp.CheckpointException, match="one rank's"):
        dcp.save(optimizer.state_dict(), checkpoint_id=folder / "refused")


@pytest.mark.parametrize(
    ("size", "cut"), [(2, False), (2, True), pytest.param(4, True, marks=pytest.mark.slow)]
)
def test_torchs_own_checkpoints_keep_every_shard(size, cut, tmp_path):
    run_on_ranks(size, save_and_load, cut=cut, folder=tmp_path)


@on_ranks(pytest.param(4, marks=pytest.mark.slow))
@pytest.mark.parametrize("views", [False, True])
def test_ddp_over_the_replicas_of_each_shard(rank, size, views):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    options = {"process_group": mesh.get_group("tp"), "batch": "replicated"}
    head = ShardedLinearHead(WIDTH, CLASSES, **options).double()
    linear = linear_like(head)
    wrapped = nn.parallel.DistributedDataParallel(
        head, process_group=mesh.get_group("dp"), gradient_as_bucket_view=views
    )
    for model in linear, wrapped:
        train(model, OPTIMIZERS["adam"](model.parameters()), range(3))
    assert_close(head.full_state_dict(), dict(linear.state_dict()), **EXACT)
    head.zero_grad()
    with_gradient(wrapped)
    raises_alike(lambda: nn.utils.clip_grad_norm_(head.parameters(), 0.01), WHOLE)


@on_ranks(2)
def test_a_grad_scaler(rank, size):
    head, scaler = ShardedLinearHead(WIDTH, CLASSES, batch="replicated"), torch.GradScaler("cpu")
    twin, (x, target) = copy.deepcopy(head), batch()
    scaler.scale(head(x.float(), target)).backward()
    scaler.step(torch.optim.SGD(head.parameters(), 0.1))
    scaler.update()
    twin(x.float(), target).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_close(head.full_state_dict(), twin.full_state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("kind", ["sgd", "adam", "foreign"])
def test_a_compiled_model_and_step(rank, size, kind):
    head = build()
    linear, optimizer = linear_like(head), OPTIMIZERS[kind](head.parameters())
    train(linear, OPTIMIZERS[kind](linear.parameters()), range(3))
    model, step = (torch.compile(f, backend="aot_eager") for f in (head, optimizer.step))
    train(model, optimizer, range(3), step)
    assert_close(head.full_state_dict(), dict(linear.state_dict()), **EXACT)
    lamb = Momentum(head.parameters(), trust=True)
    with pytest.raises(ValueError, match=WHOLE):
        torch.compile(lamb.step, backend="aot_eager")()


@on_ranks(2)
def test_a_gradient_is_marked_however_it_is_reached(rank, size):
    def clip(*_):
        nn.utils.clip_grad_norm_(head.parameters(), 0.1)

    head = build()
    (grad,) = torch.autograd.grad(head(*batch()), head.weight)
    raises_alike(grad.norm, WHOLE)
    optimizer = torch.optim.SGD(with_gradient(head).parameters())
    optimizer.register_step_pre_hook(clip)
    raises_alike(optimizer.step, WHOLE)
    for name, hook in ("register_hook", torch.norm), ("register_post_accumulate_grad_hook", clip):
        head = build()
        head.weight = nn.Parameter(head.weight.detach())  # so that the user's hook is the older
        getattr(head.weight, name)(hook)
        raises_alike(head(*batch()).backward, WHOLE)
