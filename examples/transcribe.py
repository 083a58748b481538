"""Transcribe clips with pretrained wav2vec2: one by one, as a stock batch, and under exact.

    python examples/transcribe.py [--pad-to SECONDS] [FILE ...]

The first run downloads the model (380 MB). It needs `pip install '.[demo]' transformers`.
"""

import argparse
import time
from pathlib import Path

import torch
from audio import RATE, SAMPLE_CLIPS, load
from transformers import AutoModelForCTC, AutoProcessor

import isonorm

MODEL = "facebook/wav2vec2-base-960h"


def standardized(wave, processor):
    return processor(wave.numpy(), sampling_rate=RATE, return_tensors="pt").input_values[0]


def padded(clips, seconds):
    batch = isonorm.pad(clips)
    extra = max(round(seconds * RATE) - batch.filled().shape[1], 0)
    tensor = torch.nn.functional.pad(batch.filled(), (0, extra))
    return isonorm.as_padded(tensor, batch.lengths, dim=1)


@torch.no_grad()
def logits_by_method(model, batch):
    """Each clip's logits, and the seconds that each method took for all clips.

    The logits of the stock batches are cut to the clip's own frames.
    """
    frames = model(batch).logits.lengths  # this first call also loads isonorm's kernels
    methods = {
        "alone": lambda: [model(clip[None]).logits[0] for clip in batch.unpad()],
        "stock": lambda: model(batch.filled()).logits,
        "stock, masked": lambda: model(batch.filled(), attention_mask=batch.mask.long()).logits,
        "isonorm": lambda: model(batch).logits.unpad(),
    }
    logits, seconds = {}, {}
    for method, run in methods.items():
        start = time.perf_counter()
        logits[method] = [row[:count] for row, count in zip(run(), frames, strict=True)]
        seconds[method] = time.perf_counter() - start
    return logits, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "files", nargs="*", type=Path, default=SAMPLE_CLIPS, help="default: examples/speech"
    )
    parser.add_argument("--pad-to", type=float, default=15, metavar="SECONDS", help="default: 15")
    parser.add_argument(
        "--model", default=MODEL, help="a CTC model's name on the Hub, or its folder"
    )
    options = parser.parse_args()

    waves = [load(path) for path in options.files]
    processor = AutoProcessor.from_pretrained(options.model)
    clips = [standardized(wave, processor) for wave in waves]
    model = isonorm.exact(AutoModelForCTC.from_pretrained(options.model).eval())
    results, seconds = logits_by_method(model, padded(clips, options.pad_to))

    for n, path in enumerate(options.files):
        print(f"\n{path.name}, {len(clips[n]) / RATE:.1f} s")
        print(f"  {'':14}{'logit error':>12}{'relative':>10}{'all clips':>11}  transcript")
        alone = results["alone"][n]
        for method, logits in results.items():
            error = (logits[n] - alone).abs().max()
            text = processor.decode(logits[n].argmax(-1)) or "(empty)"
            figures = f"{error:12.2g}{error / alone.abs().max():10.1e}{seconds[method]:9.2f} s"
            print(f"  {method:14}{figures}  {text}")


if __name__ == "__main__":
    main()
