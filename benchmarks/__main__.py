"""Print Markdown tables of each rival's time over isonorm's: above 1×, isonorm is faster."""

import argparse
import importlib
import re

import torch

from .harness import report

SUITES = (
    "layers",
    "fused",
    "masked",
    "packed",
    "causal",
    "bfloat16",
    "awkward",
    "onnx_runtime",
    "converted",
    "backend",
    "startup",
    "interfaces",
    "padded",
    "host",
    "compiled",
    "ranks",
    "heads",
    "fallback",
    "without_gpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least time for a case")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    parser.add_argument("--match", default="", help="only the cases whose names match this regex")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}: choose from {', '.join(SUITES)}")

    torch.set_num_threads(options.threads)
    for name in options.suites or SUITES:
        torch.manual_seed(0)
        suite = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {suite.__doc__}\n")
        instructions = torch.backends.cpu.get_cpu_capability()
        print(f"torch {torch.__version__}, {options.threads} threads, {instructions}\n")
        if hasattr(suite, "run"):  # it prints a table of its own
            suite.run()
            continue
        cases, pause = suite.cases(not options.quick), getattr(suite, "PAUSE", 0.0)
        cases = (case for case in cases if re.search(options.match, case.label))
        for line in report(cases, options.seconds, getattr(suite, "ROUNDS", 5), pause):
            print(line, flush=True)


if __name__ == "__main__":
    main()
