"""The settings with which `make gpu-smoke` runs the GPU benchmark."""

from benchmarks import gpu


def options_for(is_stand_in):
    if not is_stand_in:
        return gpu.parsed(["--few"])
    from .stand_in import NAME

    return gpu.parsed(f"--few --tiny --quick --steps 1 --seconds 0 --device {NAME}".split())
