"""Embed each line of a text file with all-MiniLM-L6-v2, and compute nothing for the padding.

    python examples/embed.py FILE [--query TEXT] [--output FILE.npy] [--compare]

The file is UTF-8. Empty lines are left out, and a line is cut after 256 tokens, as the model's
authors cut it. The first run downloads the model (90 MB). It needs `pip install transformers`.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import isonorm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, MAX_TOKENS = 32, 256


def read_lines(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(
            f"{path}: it is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8."
        )
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        sys.exit(f"{path}: it has no text.")
    return lines


def tokenized(tokenizer, lines):
    options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS}
    return [
        tokenizer(lines[start : start + BATCH_SIZE], return_tensors="pt", **options)
        for start in range(0, len(lines), BATCH_SIZE)
    ]


def means(model, inputs):
    mask = inputs["attention_mask"].unsqueeze(-1)
    return (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)


@torch.no_grad()
def embedded(model, batches):
    """A unit vector for each line, and the seconds that it took."""
    start = time.perf_counter()
    vectors = F.normalize(torch.cat([means(model, inputs) for inputs in batches]))
    return vectors, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="with a sentence or a paragraph on each line")
    parser.add_argument("--query", metavar="TEXT", help="print the five lines nearest to this")
    parser.add_argument("--output", type=Path, metavar="FILE.npy", help="save the vectors here")
    parser.add_argument("--compare", action="store_true", help="also time the stock batches")
    parser.add_argument("--model", default=MODEL, help="a model's name on the Hub, or its folder")
    options = parser.parse_args()

    lines = read_lines(options.file)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = isonorm.exact(AutoModel.from_pretrained(options.model).eval())
    batches = tokenized(tokenizer, lines)
    masks = torch.cat([inputs["attention_mask"].flatten() for inputs in batches])
    print(f"{len(lines)} lines, whose batches are {1 - masks.float().mean():.0%} padding")

    embedded(model, batches[:1])  # the first call reads the weights from disk
    vectors, seconds = embedded(model, batches)
    print(f"isonorm {seconds:7.2f} s")
    if options.compare:
        stock, seconds = embedded(isonorm.revert(model), batches)
        print(f"stock   {seconds:7.2f} s, largest difference {(vectors - stock).abs().max():.1e}")
    if options.query:
        (query,), _ = embedded(model, tokenized(tokenizer, [options.query]))
        for score, n in zip(*(vectors @ query).topk(min(5, len(lines))), strict=True):
            print(f"{score:.3f}  {lines[n]}")
    if options.output:
        try:
            np.save(options.output, vectors.numpy())
        except OSError as error:
            sys.exit(f"{options.output}: {error.strerror}.")


if __name__ == "__main__":
    main()
