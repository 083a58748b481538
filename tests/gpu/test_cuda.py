"""What takes a real GPU to see. These run under `make test-gpu`."""

import pytest
import torch
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import isonorm

from ..support.layers import KINDS, each_layer, step

pytestmark = pytest.mark.skipif("not config.getoption('--cuda')", reason="runs only with --cuda")


def problem(spec, device="cuda"):
    x, mask = spec.inputs()
    return spec.build().to(device), x.to(device), mask.to(device)


def training_step(layer, x, lengths):
    """With lengths where the layer takes them, and their mask elsewhere. Nothing leaves the GPU."""
    if isinstance(layer, (isonorm.BatchNorm1d, isonorm.InstanceNorm1d, isonorm.GroupNorm)):
        y = layer(x, lengths=lengths)
    else:
        y = layer(x, isonorm.lengths_to_mask(lengths, x.shape[-1])[:, None])
    return y.detach(), torch.autograd.grad(y, [x, *layer.parameters()], x.detach().cos())


@each_layer(KINDS)
def test_cuda_tensors_run_on_the_kernels_and_agree_with_the_cpu(spec):
    (x, mask), layer = spec.inputs(), spec.build().cuda()
    wanted = step(spec.build(), x, mask)
    with profile() as profiler:
        got = step(layer, x.cuda(), mask.cuda())
    assert not any(event.name in ("aten::where", "aten::sum") for event in profiler.events())
    assert_close(got, wanted, check_device=False, rtol=1e-5, atol=1e-5)


@each_layer(KINDS)
def test_float64_runs_on_the_reference(spec):
    (x, mask), layer = spec.inputs(torch.float64), spec.build(dtype=torch.float64)
    wanted = layer(x, mask)
    assert_close(layer.cuda()(x.cuda(), mask.cuda()).cpu(), wanted)


@each_layer(KINDS)
def test_a_step_never_waits_for_the_gpu(spec):
    (layer, x, _), lengths = problem(spec), torch.tensor([7, 3, 5], device="cuda")
    wanted = training_step(layer, x.requires_grad_(), lengths)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = training_step(layer, x, lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(got, wanted, rtol=0, atol=0)


@each_layer(KINDS)
def test_a_captured_step_follows_new_lengths(spec):
    (layer, x, _), lengths = problem(spec), torch.tensor([7, 3, 5], device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # the kernels compile, on a stream that is not the default
        training_step(layer, x.requires_grad_(), lengths)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = training_step(layer, x, lengths)
    lengths.copy_(torch.tensor([2, 7, 0]))
    graph.replay()
    assert_close(captured, training_step(layer, x, lengths), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_layer(KINDS)
def test_a_device_that_is_not_the_current_one(spec):
    layer, x, mask = problem(spec, "cuda:1")
    assert_close(layer(x, mask).cpu(), spec.build()(x.cpu(), mask.cpu()))
    assert torch.cuda.current_device() == 0


@each_layer(KINDS)
def test_inductor_with_cuda_graphs(spec):
    torch.compiler.reset()
    layer, x, mask = problem(spec)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):  # to warm up, to record, and to replay
            assert_close(compiled(x, mask).clone(), spec.build().cuda()(x, mask))


def test_checkpointing_recomputes_on_the_chosen_backend():
    layer, x, mask = problem(KINDS[2])
    with isonorm.use_backend("reference"):
        wanted = step(layer, x, mask)
        got = step(layer, x, mask, call=lambda *a: checkpoint(layer, *a, use_reentrant=False))
    assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_exact_on_a_batch_that_is_large_enough_to_pack(dtype):
    """In bfloat16, attention takes torch's variable-length kernel."""
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0.0, batch_first=True)
    layer = isonorm.exact(layer.to("cuda", dtype))
    samples = [torch.randn(n, 1024, device="cuda", dtype=dtype) for n in [1024, 200, 311, 77] * 4]
    report = isonorm.check(layer, samples)
    assert report.ok, report
