"""A layer's first call, forward + backward, in a new process."""

import os
import subprocess
import sys
import tempfile

LAYERS = [
    "BatchNorm1d(32)",
    "GroupNorm(4, 32)",
    "GroupNorm(4, 32, activation='silu')",
    "LayerNorm(50)",
    "Softmax(-1)",
]
PROGRAM = """
import time, torch, isonorm
x = torch.randn(4, 32, 50)
x = (x.mT.contiguous().mT if {channels_last} else x).requires_grad_()
layer, start = isonorm.{layer}, time.perf_counter()
layer(x).sum().backward()
print(time.perf_counter() - start)
"""


def run() -> None:
    print("| Layer | Cold cache, s | Warm cache, s |\n| --- | ---: | ---: |")
    for layer in LAYERS:
        for channels_last in False, True:
            program = PROGRAM.format(layer=layer, channels_last=channels_last)
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"NUMBA_CACHE_DIR": cache}
                cold, warm = (
                    float(subprocess.check_output([sys.executable, "-c", program], env=environment))
                    for _ in range(2)
                )
            print(
                f"| {layer}{', channels last' * channels_last} | {cold:.1f} | {warm:.2f} |",
                flush=True,
            )
