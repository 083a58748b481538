"""Test and time isonorm on a GPU in a few minutes, and end with a report in Markdown."""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import gpu
from benchmarks.harness import header, row

from .timings import options_for

FOLDER = Path(__file__).parent
# Each process compiles kernels on its own core. Inductor would start a pool in each.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def tested(arguments):
    """Whether all tests passed, and the lines of the report."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", FOLDER, "-v", "--tb=short", "-m", "not slow"]
        command += ["-p", "no:cacheprovider", "--junitxml", results, *arguments]
        status = subprocess.run(command, env=os.environ | ENVIRONMENT).returncode
        if not results.exists():
            sys.exit(status)
        tests = ElementTree.parse(results).findall(".//testcase")
    counts, failures = collections.defaultdict(collections.Counter), []
    for test in tests:
        fault = next((part for part in test if part.tag in ("failure", "error")), None)
        is_skipped = test.find("skipped") is not None
        outcome = "failed" if fault is not None else "skipped" if is_skipped else "passed"
        counts[test.get("classname").rpartition(".")[2]][outcome] += 1
        if fault is not None:
            message = " ".join(fault.get("message", "").split())[:300]
            failures.append(f"- `{test.get('name')}`: {message}")
    outcomes = "passed", "failed", "skipped"
    table = [
        row(name, *[str(own[key]) for key in outcomes]) for name, own in sorted(counts.items())
    ]
    return status == 0, ["### Tests\n", *header("File", *outcomes), *table, "", *failures]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.device", description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="without a GPU, at tiny sizes")
    parser.add_argument("--processes", default="auto", help="for the tests (default: all cores)")
    arguments, for_pytest = parser.parse_known_args()
    start, options = time.perf_counter(), options_for(arguments.stand_in)
    for_pytest += ["--numprocesses", arguments.processes, "--maxprocesses", "16"]
    ok, lines = tested(["--stand-in" if arguments.stand_in else "--cuda", *for_pytest])
    middle = time.perf_counter()
    try:
        for line in gpu.tables(options):
            print(line, flush=True)
            lines.append(line)
    except Exception as error:  # the tests' results are still worth reporting
        traceback.print_exc()
        ok, lines = False, [*lines, f"\nThe timings stopped: {error!r}"]
    seconds = (
        f"Tests took {middle - start:.0f} s, and timings {time.perf_counter() - middle:.0f} s."
    )
    print(f"\n\n## isonorm's GPU smoke test {'passed' if ok else 'FAILED'}\n")
    print(f"{gpu.versions(options.device)}. {seconds}\n", *lines, sep="\n")
    return int(not ok)


if __name__ == "__main__":
    sys.exit(main())
