"""The norms of real models on a GPU. Prints each rival's time over isonorm's, for a bug report."""

import argparse
import re
from collections.abc import Callable, Iterator

import torch
import triton

import isonorm

from .harness import Case, report
from .layers import cases_of
from .problems import can_be_padded, of_models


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
        run = graph.replay

    def steps() -> None:
        for _ in range(options.steps):
            run()
        torch.get_device_module(options.device).synchronize()

    return steps


def cases(dtype: str, masked: bool, options: argparse.Namespace) -> Iterator[Case]:
    problems = [
        problem._replace(dtype=getattr(torch, dtype), device=options.device)
        for problem in of_models()
        if re.search(options.match, f"{problem.family} {problem.label}")
        and (can_be_padded(problem) or not masked)
    ]
    for case in cases_of(problems, not (options.quick or masked), masked):
        with torch.set_grad_enabled(case.grad_enabled):
            turns = {name: turn(run, options) for name, run in case.contestants.items()}
        yield case._replace(contestants=turns)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--match", default="", help="only the cases whose names match this regex")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=10, help="in each timed turn")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time for a case")
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs, to omit Python")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    parser.add_argument("--device", default="cuda", help="cpu tries this program, interpreted")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("this needs a CUDA build of torch, and a GPU")

    torch.manual_seed(0)
    is_real = options.device != "cpu"
    hardware = torch.cuda.get_device_name(options.device) if is_real else "Triton's interpreter"
    versions = [f"{module.__name__} {module.__version__}" for module in (torch, triton)]
    versions.append(f"CUDA {torch.version.cuda}")
    print(f"{hardware}, {', '.join(versions)}. Times are for {options.steps} steps.")
    with isonorm.use_backend("triton"):
        for dtype in options.dtypes:
            for masked in False, True:
                print(f"\n## {dtype}{', with lengths from 50% to 100%' * masked}\n")
                for line in report(cases(dtype, masked, options), options.seconds):
                    print(line, flush=True)


if __name__ == "__main__":
    main()
