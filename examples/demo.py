"""Pad recordings into one batch, and see what the padding does to each one's normalization."""

import argparse
import statistics
import time
from pathlib import Path

import torch
from audio import BANDS, SAMPLE_CLIPS, load, log_mel
from torch import nn

import isonorm

LAYERS = {
    "BatchNorm1d": lambda library: library.BatchNorm1d(BANDS),
    "InstanceNorm1d": lambda library: library.InstanceNorm1d(BANDS, affine=True),
    "GroupNorm": lambda library: library.GroupNorm(8, BANDS),
}
TIMED_BATCH = 64


def padded(clips):
    batch = isonorm.pad(clips, dim=1)
    return batch.filled(), batch.lengths.tolist()


def unpadded_answers(name, clips):
    """torch's layer in float64: on each clip alone, or for batch norm on the clips joined."""
    layer = LAYERS[name](nn).double()
    if name == "BatchNorm1d":
        return layer(torch.cat(clips, 1).double()[None])[0].split([c.shape[1] for c in clips], 1)
    return [layer(clip.double()[None])[0] for clip in clips]


def errors(outputs, answers):
    pairs = zip(outputs, answers, strict=True)
    return [f"{(y[:, : answer.shape[1]] - answer).abs().max():.1e}" for y, answer in pairs]


def step_times(theirs, ours, clips):
    """Median milliseconds of forward + backward, taken in turn."""
    x, lengths = padded([clips[i % len(clips)][:, :1000] for i in range(TIMED_BATCH)])
    x, grad, times = x.requires_grad_(), torch.randn_like(x), ([], [])
    for _ in range(31):
        for call, taken in zip((theirs, lambda x: ours(x, lengths=lengths)), times, strict=True):
            start = time.perf_counter()
            torch.autograd.grad(call(x), x, grad)
            taken.append(time.perf_counter() - start)
    return [f"{statistics.median(taken) * 1e3:.2f} ms" for taken in times]


def compare_layers(names, clips):
    x, lengths = padded(clips)
    labels = [f"{name} ({n / 100:.1f} s)" for name, n in zip(names, lengths, strict=True)]
    columns = [["", "", *labels, f"training step, {TIMED_BATCH} clips"]]
    for name, build in LAYERS.items():
        theirs, ours, answers = build(nn), build(isonorm), unpadded_answers(name, clips)
        times = step_times(theirs, ours, clips)
        columns.append([name, "torch", *errors(theirs(x), answers), times[0]])
        columns.append(["", "isonorm", *errors(ours(x, lengths=lengths), answers), times[1]])
    print("\nLargest error of each clip in a padded batch, against no padding at all:\n")
    widths = [max(map(len, column)) + 2 for column in columns]
    for row in zip(*columns, strict=True):
        print("".join(map(str.ljust, row, widths)).rstrip())


class MeanOverTime(nn.Module):
    def forward(self, x):
        return x.sum(-1) / x.shape[-1]


def compare_models(clips):
    """A model that knows nothing of padding, on a plain batch and then under `exact`."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(BANDS, 64, 5, stride=2, padding=2),
        nn.GroupNorm(8, 64),
        nn.GELU(),
        nn.Conv1d(64, 32, 3, padding=1),
        MeanOverTime(),
    )
    print("\nAn unmodified model on the plain padded batch, as isonorm.check sees it:\n")
    print(isonorm.check(model, clips, dim=1, run=lambda model, batch: model(batch.filled())))
    print("\nisonorm.exact(model) on isonorm.pad(clips, dim=1):\n")
    print(isonorm.check(isonorm.exact(model), clips, dim=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=SAMPLE_CLIPS, help="WAV or FLAC")
    files = parser.parse_args().files
    clips = [log_mel(load(path)) for path in files]
    print("The first run compiles the kernels, which takes a few seconds.")
    needs_padding = len({clip.shape[1] for clip in clips}) > 1
    if not needs_padding:
        print("Nothing needs padding here: give two or more clips of different lengths.")
    with isonorm.use_backend("cpu"):  # on the kernels, or not at all
        compare_layers([path.name for path in files], clips)
        if needs_padding:
            compare_models(clips)


if __name__ == "__main__":
    main()
