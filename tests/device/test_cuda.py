"""What takes a real GPU to see: the kernels' launches, streams and graphs."""

import subprocess
import sys

import pytest
import torch
from torch.profiler import profile
from torch.testing import assert_close

import isonorm

from ..support.layers import KINDS, each_layer, step, training_step

pytestmark = pytest.mark.skipif("not config.getoption('--cuda')", reason="runs only with --cuda")


def problem(spec, device="cuda"):
    x, mask = spec.inputs()
    return spec.build().to(device), x.to(device), mask.to(device)


@each_layer(KINDS)
def test_cuda_tensors_run_on_the_kernels_and_agree_with_the_cpu(spec):
    (x, mask), layer = spec.inputs(), spec.build().cuda()
    with isonorm.use_backend("reference"):
        wanted = step(spec.build(), x, mask)
    step(spec.build().cuda(), x.cuda(), mask.cuda())  # the self-check runs the reference
    with profile() as profiler:
        got = step(layer, x.cuda(), mask.cuda())
    assert not any(event.name in ("aten::where", "aten::sum") for event in profiler.events())
    assert_close(got, wanted, check_device=False, rtol=1e-5, atol=1e-5)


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


def test_a_graph_refuses_lengths_on_the_host():
    layer, x, _ = problem(KINDS[2])
    batch = isonorm.as_padded(x, [7, 3, 5], dim=2)
    for call in lambda: layer(x, lengths=[7, 3, 5]), batch.filled:
        call()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.add(1)
            with pytest.raises(RuntimeError, match="cannot hold lengths that are on the host"):
                call()


def test_work_on_a_busy_stream_is_not_overtaken():
    """A launch or a copy on the wrong stream would run before its input is written."""
    layer, x, _ = problem(KINDS[2])

    def run(x):
        return layer(x, lengths=[7, 3, 5]), isonorm.as_padded(x, [7, 3, 5], dim=2).cos().filled()

    wanted, side, late = run(x), torch.cuda.Stream(), torch.zeros_like(x)
    with torch.cuda.stream(side):  # allocating memory for the first time may wait
        run(x), run(x)
    run(x), run(x), torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2 * 10**9)
        found = run(late.copy_(x))
    assert not side.query(), "the host has waited for the side stream"
    meanwhile = run(x)
    torch.cuda.synchronize()
    assert_close((found, meanwhile), (wanted, wanted), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_layer(KINDS)
def test_a_device_that_is_not_the_current_one(spec):
    layer, x, mask = problem(spec, "cuda:1")
    assert_close(layer(x, mask).cpu(), spec.build()(x.cpu(), mask.cpu()))
    assert torch.cuda.current_device() == 0


@each_layer(
    [KINDS[2], *[pytest.param(spec, marks=pytest.mark.slow) for spec in KINDS[3:] + KINDS[:2]]]
)
def test_inductor_with_cuda_graphs(spec):
    torch.compiler.reset()
    layer, x, mask = problem(spec)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):  # to warm up, to record, and to replay
            assert_close(compiled(x, mask).clone(), spec.build().cuda()(x, mask))


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("lengths=t([[3, 5], [0, 2]])", "lengths=t([[3, 5], [4, 2]])"),
        ("lengths=t([[3, 5], [0, 2]]).int()", "lengths=t([[3, -1], [0, 2]]).int()"),
        ("mask=x[:, 0] * 0 + 1", "mask=x[:, 0] * 0 + 0.5"),
    ],
)
def test_bad_padding_fails_on_the_device_in_a_prepared_call(good, bad):
    program = f"""
import functools, torch, isonorm
t = functools.partial(torch.tensor, device="cuda")
layer, x = isonorm.GroupNorm(1, 2).cuda(), torch.randn(2, 2, 3, 5, device="cuda")
first, *later = (layer(x, {good}) for _ in range(3))
print(all(torch.equal(first, y) for y in later), flush=True)
layer(x, {bad}).sum().item()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.startswith("True")
    assert "must lie between 0 and the padded size" in result.stderr
    assert result.returncode
