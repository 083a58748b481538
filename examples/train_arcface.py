"""Train a small network with an ArcFace head on scikit-learn's handwritten digits.

python examples/train_arcface.py
torchrun --nproc-per-node 2 examples/train_arcface.py --epochs 20

Each run resumes from the last one's checkpoint, on any number of ranks.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from resuming import resume, save
from sklearn.datasets import load_digits
from torch import nn

import isonorm
from isonorm.distributed import (
    ShardedMarginHead,
    all_sum,
    clip_grad_norm_,
    exclude_from_ddp,
)

BATCH, HELD_OUT = 128, 360


class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            *(nn.Linear(64, 256, bias=False), isonorm.SyncBatchNorm(256), nn.ReLU()),
            nn.Linear(256, 32),
        )
        self.head = ShardedMarginHead(32, 10, scale=16.0)

    def forward(self, images, labels):
        return self.head(self.backbone(images), labels)


def shuffled(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def evaluate(model, images, labels):
    """Top-1 and top-5 accuracy over the rows of all ranks."""
    _, best = model.head.topk(model.eval().backbone(images), 5)
    hits = best == labels[:, None]
    return (all_sum(torch.stack([hits[:, 0].sum(), hits.sum()])) / HELD_OUT).tolist()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=10, help="in all, with those of earlier runs")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"), help="a folder")
    options = parser.parse_args()
    rank, ranks = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda text: None

    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    test, train = shuffled(len(images), seed=0).tensor_split([HELD_OUT])
    torch.manual_seed(0)
    model = wrapped = Recognizer()
    if ranks > 1:
        wrapped = nn.parallel.DistributedDataParallel(exclude_from_ddp(model))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    done = resume(wrapped, optimizer, options.checkpoints)
    if done:
        say(f"resumed from {options.checkpoints / str(done)} on {ranks} rank(s)")

    for epoch in range(done + 1, options.epochs + 1):
        model.train()
        losses = []
        for batch in train[shuffled(len(train), seed=epoch)].split(BATCH):
            own = batch[rank::ranks]
            optimizer.zero_grad()
            loss = wrapped(images[own], labels[own])  # the mean over the rows of all ranks
            loss.backward()
            clip_grad_norm_(wrapped, 5.0)
            optimizer.step()
            losses.append(loss.item())
        say(f"epoch {epoch:2}  loss {sum(losses) / len(losses):.4f}")
        save(wrapped, optimizer, options.checkpoints, epoch)

    top1, top5 = evaluate(model, images[test[rank::ranks]], labels[test[rank::ranks]])
    say(f"held out: top-1 {top1:.1%}, top-5 {top5:.1%}")
    if dist.is_initialized():
        # If DDP outlives the group, or a collective has only just ended, gloo can hang at exit.
        del wrapped
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
