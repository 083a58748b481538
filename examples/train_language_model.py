"""Train a small language model on Python's help text, with FSDP2 and tensor parallelism.

python examples/train_language_model.py
torchrun --nproc-per-node 4 examples/train_language_model.py

Four ranks make a 2 × 2 mesh, on GPUs if there is one for each. The losses are those of one process.
With --checkpoints, each run resumes from the last one's, on any number of ranks.
"""

import argparse
import os
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from resuming import resume, save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import isonorm
from isonorm.distributed import ShardedLinearHead, all_sum, clip_grad_norm_

BATCH, LENGTH, WIDTH, HEAD_WIDTH, LAYERS = 8, 32, 64, 16, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (
            f(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.mlp_norm = nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nn.Module):
    def __init__(self, words, group):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        # The ranks of `group` share the vocabulary, and work on one batch.
        self.head = ShardedLinearHead(WIDTH, words, batch="replicated", process_group=group)

    def forward(self, ids, target):
        return self.head(self.norm(self.blocks(self.head.embed(ids))), target)


def parallelize(model, mesh):
    """Along "tp" the layers split their features, and the norms the sequence."""
    scattering = {"output_layouts": Shard(1), "use_local_output": False}
    plan = {
        "blocks.*.*_norm": SequenceParallel(),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        ),
        "blocks.*.attention.[qkv]": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(**scattering),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(**scattering),
        "norm": SequenceParallel(),
    }
    parallelize_module(model, mesh["tp"], plan)
    # The ranks along "dp" hold the same classes of the head, so FSDP may shard those too.
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh["dp"])


def start_ranks():
    """The mesh, or None in a single process, and this rank's device."""
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = "cuda" if has_gpus else "cpu"
    if "RANK" not in os.environ:
        return None, device
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    ranks = dist.get_world_size()
    tp = 2 - ranks % 2
    if BATCH % (ranks // tp):
        raise SystemExit(
            f"{ranks // tp} replicas cannot share a batch of {BATCH}. Use 2 or 4 ranks."
        )
    return init_device_mesh(device, (ranks // tp, tp), mesh_dim_names=("dp", "tp")), device


def load_text():
    """The text as numbers, and the size of its vocabulary."""
    words = re.findall(r"[a-z]+|[.,]", " ".join(topics.values()).lower())
    numbers = {word: number for number, word in enumerate(sorted(set(words)))}
    return torch.tensor([numbers[word] for word in words]), len(numbers)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=20, help="in all, with those of earlier runs")
    parser.add_argument("--checkpoints", type=Path, help="a folder")
    options = parser.parse_args()
    (mesh, device), (text, words) = start_ranks(), load_text()
    say = print if mesh is None or dist.get_rank() == 0 else lambda text: None

    torch.manual_seed(0)
    model = LanguageModel(words, None if mesh is None else mesh.get_group("tp"))
    model = isonorm.convert(model).to(device)
    if mesh is not None:
        parallelize(model, mesh)
    # A fused optimizer step takes the DTensors of one mesh at a time.
    backbone = [*model.blocks.parameters(), *model.norm.parameters()]
    optimizer = torch.optim.AdamW([{"params": backbone}, {"params": model.head.parameters()}], 3e-3)
    done = resume(model, optimizer, options.checkpoints) if options.checkpoints else 0
    if done:
        say(f"resumed from step {done}")

    for step in range(done + 1, options.steps + 1):
        starts = torch.randint(
            len(text) - LENGTH, (BATCH, 1), generator=torch.Generator().manual_seed(step)
        )
        tokens = text[starts + torch.arange(LENGTH + 1)].to(device)
        if mesh is not None:
            tokens = tokens.chunk(mesh["dp"].size())[mesh.get_local_rank("dp")]
        ids, target = tokens[:, :-1], tokens[:, 1:]
        if mesh is not None:  # the embeddings then come split along the sequence too
            ids = distribute_tensor(ids, mesh["tp"], [Shard(1)], src_data_rank=None)
        optimizer.zero_grad()
        loss = model(ids, target)
        loss.backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        mean = all_sum(loss.detach()) / (1 if mesh is None else mesh.size())
        say(f"step {step:2}  loss {mean:.6f}")

    if options.checkpoints and options.steps > done:
        save(model, optimizer, options.checkpoints, options.steps)
    if mesh is not None:
        dist.barrier()  # or gloo may abort a process that exits right after a collective
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
