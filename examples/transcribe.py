"""Transcribe clips with a wav2vec2 pipeline: one by one, as a stock batch, and under exact.

    python examples/transcribe.py [FILE ...]

The first run downloads the model (380 MB). It needs `pip install '.[demo]'`.
"""

import argparse
import time
from pathlib import Path

from audio import RATE, SAMPLE_CLIPS, load
from transformers import pipeline

import isonorm

MODEL = "facebook/wav2vec2-base-960h"


def timed(pipe, waves, batch_size):
    start = time.perf_counter()
    results = pipe(waves, batch_size=batch_size)
    return [result["text"] for result in results], time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, help="default: examples/speech, and a cut")
    parser.add_argument("--model", default=MODEL, help="a model's name on the Hub, or its folder")
    options = parser.parse_args()

    clips = [(path.name, load(path).numpy()) for path in options.files or SAMPLE_CLIPS]
    if not options.files:
        clips.append((f"the start of {clips[1][0]}", clips[1][1][: int(1.2 * RATE)]))
    waves = [wave for _, wave in clips]
    pipe = pipeline("automatic-speech-recognition", options.model)
    pipe(waves[0])  # the first call reads the weights from disk

    results = {"one by one": timed(pipe, waves, 1), "stock batch": timed(pipe, waves, 8)}
    results["exact batch"] = timed(isonorm.exact(pipe), waves, 8)

    for n, (name, wave) in enumerate(clips):
        print(f"{name}, {len(wave) / RATE:.1f} s")
        for method, (texts, _) in results.items():
            print(f"  {method:13}{texts[n] or '(empty)'}")
    print(", ".join(f"{method}: {seconds:.1f} s" for method, (_, seconds) in results.items()))


if __name__ == "__main__":
    main()
