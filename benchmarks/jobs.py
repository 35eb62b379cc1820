"""Compare jobs of two processes with one process: `python benchmarks/jobs.py [NAME ...]`.

The model is a small transformer with a key bias, trained by AdamW with clipping.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import onnxdiff

WORDS, WIDTH, STEPS = 11, 8, 3
LENGTHS = torch.tensor([6, 5, 6, 4, 3, 2, 3, 4])
# The job's arguments, and what the one finding says where there is a fault. The single process takes `SHARED` too.
CASES = {
    "plain": ({}, None),
    "dropout": ({"dropout": 0.2}, None),
    "dropout, own loss": ({"dropout": 0.2, "own_loss": True}, None),
    "bfloat16": ({"autocast": True}, None),
    "ZeRO-1": ({"zero": True}, None),
    "fully_shard": ({"sharded": True}, None),
    "fully_shard, accumulated": ({"sharded": True, "calls": 2}, None),
    "padding": ({"trim": True}, None),
    "padding, own loss": ({"trim": True, "own_loss": True}, None),
    "dropout, doubled rate": ({"dropout": 0.2, "rate": 0.02}, "learning rate differs"),
    "bfloat16, another limit": ({"autocast": True, "clip": 0.2}, "clipping differs"),
    "ZeRO-1, doubled rate": ({"zero": True, "rate": 0.02}, "learning rate differs"),
    "fully_shard, another limit": ({"sharded": True, "clip": 0.2}, "clipping differs"),
    "padding, mean of means": ({"trim": True, "own_loss": True, "means": True}, "mean of means"),
    "no sampler": ({"sampler": False}, "DistributedSampler"),
}
SHARED = ("dropout", "own_loss", "autocast")


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.table, self.norm, self.drop = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids, labels=None):
        x = self.table(ids)
        scores = (self.q(x) @ self.k(x).mT / 3).masked_fill((ids == 0).unsqueeze(1), -1e4)
        logits = self.head(self.norm(x + self.drop(scores.softmax(-1) @ self.v(x))))
        return logits if labels is None else loss_of(logits, labels)


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def train(folder, rank=0, ranks=1, *, calls=1, rate=0.01, clip=0.1, dropout=0.0, sampler=True, **flags):
    """Gives this rank's weights after the steps."""
    torch.manual_seed(0)
    model, padded = Model(dropout), torch.arange(6) >= LENGTHS[:, None]
    ids, labels = torch.randint(1, WORDS, (2, STEPS, 8, 6))
    ids, labels = ids.masked_fill(padded, 0), labels.masked_fill(padded, -100)
    torch.manual_seed(rank + ranks)
    if flags.get("sharded"):
        for layer in (model.q, model.head, model):
            fully_shard(layer)
    elif ranks > 1:
        model = nn.parallel.DistributedDataParallel(model)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, rate)
    if flags.get("zero"):
        optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=rate)
    with onnxdiff.record(model, folder) if folder else nullcontext():
        for step in range(STEPS):
            for rows in torch.arange(8).chunk(ranks)[rank if sampler else 0].chunk(calls):
                length = LENGTHS[rows].max() if flags.get("trim") else None
                x, y = ids[step, rows, :length], labels[step, rows, :length]
                with torch.autocast("cpu", torch.bfloat16, enabled=bool(flags.get("autocast"))):
                    loss = model(x, y) if flags.get("own_loss") else loss_of(model(x), y)
                (loss if flags.get("means") else loss * ranks * LENGTHS[rows].sum() / LENGTHS.sum()).backward()
            nn.utils.clip_grad_norm_(weights, clip)
            optimizer.step()
            optimizer.zero_grad()
    return [each.to_local() if hasattr(each, "to_local") else each for each in weights]


def run_rank(root, rank, names):
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
    for name in names:
        recorded, plain = (train(folder, rank, 2, **CASES[name][0]) for folder in (Path(root, name), None))
        assert all(map(torch.equal, recorded, plain)), f"recording changed the weights in {name}"
    dist.destroy_process_group()


def reports(root, names):
    """Runs the job, and gives the report for each case."""
    command, environment = [sys.executable, __file__, "--rank"], {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank, root, *names], env=environment) for rank in "01"]
    try:
        for name in names:
            train(Path(root, f"{name}, single"), **{key: x for key, x in CASES[name][0].items() if key in SHARED})
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.terminate()
    return {name: onnxdiff.compare(Path(root, name), Path(root, f"{name}, single")) for name in names}


def is_right(name, report):
    words = CASES[name][1]
    return [words in each.message for each in report.findings] == [True] if words else report.verdict == "match"


if __name__ == "__main__" and sys.argv[1:2] == ["--rank"]:
    run_rank(sys.argv[3], int(sys.argv[2]), sys.argv[4:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, report in reports(scratch, sys.argv[1:] or list(CASES)).items():
            print(
                f"{name:28} {report.verdict:12} {'right' if is_right(name, report) else f'WRONG{os.linesep}{report}'}"
            )
