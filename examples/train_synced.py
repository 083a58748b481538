"""DDP on unevenly split, padded batches follows the loss curve of a single process.

torchrun --nproc-per-node 2 examples/train_synced.py
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from audio import BANDS, SAMPLE_CLIPS, load, log_mel
from torch import nn

import isonorm
from isonorm.distributed import all_sum

STEPS, BATCH = 30, 8


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Conv1d(BANDS, 64, 3, padding=1, bias=False)
        self.norm = isonorm.BatchNorm1d(64)
        self.decode = nn.Conv1d(64, BANDS, 3, padding=1)

    def forward(self, x, lengths):
        # The norm leaves zeros in the padding, which is what the convolution after it needs.
        return self.decode(self.norm(self.encode(x), lengths=lengths).relu())


def draw_batch(clips):
    """Pairs of noisy and clean excerpts, of 0.4 to 2 s."""
    batch = []
    for _ in range(BATCH):
        clip, length = clips[torch.randint(len(clips), ())], torch.randint(40, 200, ())
        start = torch.randint(clip.shape[1] - length, ())
        clean = clip[:, start : start + length]
        batch.append((clean + torch.randn_like(clean) / 2, clean))
    return batch


def summed_loss(model, batch):
    """The sum of the valid frames' errors, and how many they are. The batch may be empty."""
    lengths = [clean.shape[1] for _, clean in batch]
    pairs = torch.zeros(2, len(batch), BANDS, max(lengths, default=1), dtype=torch.float64)
    for index, pair in enumerate(batch):
        pairs[:, index, :, : lengths[index]] = torch.stack(pair)
    errors = (model(pairs[0], lengths) - pairs[1]).square().mean(1)
    valid = isonorm.lengths_to_mask(lengths, errors.shape[1])
    return errors[valid].sum(), valid.sum()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main():
    if "RANK" not in os.environ:
        sys.exit("Start it with: torchrun --nproc-per-node 2 examples/train_synced.py")
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank draws the same batches, and keeps its own part
    clips = [log_mel(load(path)).double() / 4 + 1 for path in SAMPLE_CLIPS]

    single = Denoiser().double()
    synced = nn.parallel.DistributedDataParallel(isonorm.convert(copy.deepcopy(single), sync=True))
    optimizers = [torch.optim.Adam(model.parameters(), 3e-3) for model in (single, synced)]
    worst = 0.0
    for step in range(STEPS):
        batch = draw_batch(clips)
        total, frames = summed_loss(single, batch)
        descend(optimizers[0], wanted := total / frames)

        cuts = [0, *sorted(torch.randint(BATCH + 1, (ranks - 1,)).tolist()), BATCH]
        total, frames = summed_loss(synced, batch[cuts[rank] : cuts[rank + 1]])
        # Divide by the frames of all ranks: a mean of each rank's mean would overweight the ranks
        # that have few. Multiply by the number of ranks, because DDP averages the gradients.
        share = total / all_sum(frames)
        descend(optimizers[1], share * ranks)

        loss = all_sum(share.detach())
        worst = max(worst, abs(loss - wanted).item())
        if rank == 0 and step % 5 == 0:
            sizes = torch.tensor(cuts).diff().tolist()
            print(f"step {step:2}  clips {sizes}  synced {loss:.9f}  one process {wanted:.9f}")
    if rank == 0:
        print(f"largest difference in {STEPS} steps: {worst:.1e}")
    # If DDP outlives the group, or a collective has only just ended, gloo can hang at exit.
    del synced
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
