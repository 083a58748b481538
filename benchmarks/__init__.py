"""Speed, as ratios from interleaved runs. Run `python -m benchmarks --help`."""
