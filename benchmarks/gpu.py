"""The Triton kernels, forward + backward. Prints each rival's time over isonorm's.

Forward + backward must move five tensors, so "device copy" copies two and a half, and its ratio is
isonorm's share of the measured copy bandwidth.
"""

import argparse
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import isonorm
from isonorm import functional

from .channel import masked_formula
from .harness import OURS, Case, compiled, report, training_step

GROUPS = 32
# A sample's shape. The batch is as large as the wanted size takes. Odd sizes cannot load vectors.
CHANNEL_SHAPES = [(512, 1000), (256, 1501), (128, 56, 56), (1024, 14, 14)]
ROW_SHAPES = [(768,), (4096,), (4099,), (16_384,), (128_000,)]

# name: (the number of parameters, the call on either library's functions)
CHANNEL_CALLS = {
    "batch": (2, lambda f, x, w, b, **mask: f.batch_norm(x, None, None, w, b, True, **mask)),
    "instance": (2, lambda f, x, w, b, **mask: f.instance_norm(x, weight=w, bias=b, **mask)),
    "group": (2, lambda f, x, w, b, **mask: f.group_norm(x, GROUPS, w, b, **mask)),
}
ROW_CALLS = {
    "layer": (2, lambda f, x, w, b: f.layer_norm(x, w.shape, w, b)),
    "rms": (1, lambda f, x, w: f.rms_norm(x, w.shape, w, 1e-6)),
    "l2": (0, lambda f, x: f.normalize(x)),
    "softmax": (0, lambda f, x: f.softmax(x, 1)),
    "log_softmax": (0, lambda f, x: f.log_softmax(x, 1)),
}
CALLS = CHANNEL_CALLS | ROW_CALLS


class Problem:
    def __init__(self, name, sample, dtype, layout, options):
        samples = math.ceil(options.megabytes * 2**20 / math.prod(sample) / dtype.itemsize)
        shape, (count, self.call) = (max(samples, 2), *sample), CALLS[name]
        x, self.grad = torch.randn(2, *shape, dtype=dtype, device=options.device)
        if layout == "last":
            x, self.grad = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, self.grad))
        real = torch.float32 if name == "batch" else dtype  # as cuDNN wants
        parameters = (torch.randn(sample[0], dtype=real, device=x.device) for _ in range(count))
        self.inputs = [t.requires_grad_() for t in (x, *parameters)]
        self.name, self.options = name, options
        self.label = f"{'×'.join(map(str, shape))} {str(dtype).removeprefix('torch.')} {layout}"

    def step(self, function: Callable) -> Callable[[], object]:
        return training_step(lambda: function(*self.inputs), self.inputs, self.grad)

    def case(self, rivals: dict[str, Callable], **mask: torch.Tensor) -> Case:
        source = self.grad.new_empty(self.grad.numel() * 5 // 2)
        target = torch.empty_like(source)
        contestants = {
            OURS: self.step(lambda *inputs: self.call(functional, *inputs, **mask)),
            "device copy": lambda: target.copy_(source),
            **{name: self.step(function) for name, function in rivals.items()},
        }
        turns = {name: turn(run, self.options) for name, run in contestants.items()}
        return Case(self.name, self.label, turns)

    def torchs(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(F, *inputs)


def turn(run: Callable[[], object], options: argparse.Namespace) -> Callable[[], None]:
    """Several steps, queued as training queues them, and one wait for the GPU."""
    if options.graphs:
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                run()
        with torch.cuda.graph(graph, stream=side):
            run()
        replay = graph.replay

    def steps() -> None:
        for _ in range(options.steps):
            replay() if options.graphs else run()
        torch.get_device_module(options.device).synchronize()

    return steps


def problems(names, options) -> Iterator[Problem]:
    for name in filter(options.norms.__contains__, names):
        is_row = name in ROW_CALLS
        shapes, layouts = (ROW_SHAPES, [""]) if is_row else (CHANNEL_SHAPES, ["first", "last"])
        for case in itertools.product(shapes[: options.shapes], options.dtypes, layouts):
            yield Problem(name, *case, options)


def masked(options) -> Iterator[Case]:
    """Masked, with lengths from 50% to 100% along each dimension."""
    for problem in problems(CHANNEL_CALLS, options):
        samples, channels, *sizes = problem.grad.shape
        lengths = torch.stack([torch.randint((s + 1) // 2, s + 1, (samples,)) for s in sizes], 1)
        mask = isonorm.lengths_to_mask(lengths, sizes).unsqueeze(1).to(options.device)
        groups = {"batch": None, "instance": channels, "group": GROUPS}[problem.name]

        def formula(x, weight, bias, mask=mask, groups=groups):
            return masked_formula(x, mask, weight, bias, groups)

        rivals = {"torch, unmasked": problem.torchs, "masked formula, eager": formula}
        if not options.quick:
            rivals["masked formula, compiled"] = compiled(formula)
        yield problem.case(rivals, mask=mask)


def unmasked(options) -> Iterator[Case]:
    """Unmasked."""
    for problem in problems(CALLS, options):
        rivals = {"torch, eager": problem.torchs}
        if not options.quick:
            rivals["torch, compiled"] = compiled(problem.torchs)
        yield problem.case(rivals)


def against_liger(options) -> Iterator[Case]:
    """Against Liger Kernel, on the rows that it takes."""
    from liger_kernel.transformers import functional as liger

    calls = {
        "group": lambda x, w, b: liger.liger_group_norm(x, w, b, x.shape[1], GROUPS, 1e-5),
        "layer": lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
        "rms": lambda x, w: liger.liger_rms_norm(x, w, 1e-6, in_place=False),
        "softmax": liger.liger_softmax,
    }
    for problem in problems(calls, options):
        if problem.grad.shape[1] <= 65_536:
            yield problem.case({"Liger Kernel": calls[problem.name]})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("norms", nargs="*", default=[*CALLS], help=f"any of {', '.join(CALLS)}")
    parser.add_argument("--megabytes", type=float, default=256, help="of each input")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--shapes", type=int, help="only the first few of each family")
    parser.add_argument("--steps", type=int, default=10, help="in each timed turn")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time for a case")
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs, to omit Python")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    parser.add_argument("--device", default="cuda", help="cpu tries this program, interpreted")
    options = parser.parse_args()
    options.dtypes = [getattr(torch, name) for name in options.dtypes]
    if unknown := set(options.norms) - set(CALLS):
        parser.error(f"unknown norm {unknown.pop()!r}: choose from {', '.join(CALLS)}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("this needs a CUDA build of torch, and a GPU")

    torch.manual_seed(0)
    suites, hardware = [masked, unmasked], "Triton's interpreter"
    if options.device != "cpu":
        hardware = torch.cuda.get_device_name(options.device)
        suites += [against_liger] if importlib.util.find_spec("liger_kernel") else []
    print(f"{hardware}, torch {torch.__version__}. Times are for {options.steps} steps.")
    with isonorm.use_backend("triton"):
        for suite in suites:
            print(f"\n## {suite.__doc__}\n")
            for line in report(suite(options), options.seconds):
                print(line, flush=True)


if __name__ == "__main__":
    main()
