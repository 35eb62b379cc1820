"""Records every scenario, in one job: `job.py FRAMEWORK FOLDER [NAME ...]`. The tests import it for the twins.

A comment at the end of a line marks where a planted fault must be reported.
"""

import fcntl
import importlib
import json
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

import onnxdiff
from onnxdiff.recording import in_loop
from onnxdiff.recording.store import TensorWriter

TORCH = sys.argv[1] == "torch" if __name__ == "__main__" else __name__.endswith("torch")
fw = importlib.import_module("torch" if TORCH else "paddle")
dist = importlib.import_module(f"{fw.__name__}.distributed")
Module, F = fw.nn.Module if TORCH else fw.nn.Layer, fw.nn.functional
tensor = fw.tensor if TORCH else fw.to_tensor
RANK = int(os.environ.get("RANK", os.environ.get("PADDLE_TRAINER_ID", 0)))
RANKS = int(os.environ.get("WORLD_SIZE", os.environ.get("PADDLE_TRAINERS_NUM", 1)))

VOCABULARY, WIDTH, HIDDEN = 12, 6, 16
RANDOM = np.random.default_rng(0)
IDS, LABELS = RANDOM.integers(VOCABULARY, size=(2, 2, 8, 5))
TABLE, UP, DOWN, HEAD, SCALE, SHIFT, BIAS = (
    (RANDOM.standard_normal(shape) / 2).astype(np.float32)
    for shape in [(VOCABULARY, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN), (VOCABULARY, WIDTH), WIDTH, WIDTH, WIDTH]
)


def assign(parameter, array):
    array = np.ascontiguousarray(array)
    parameter.data.copy_(tensor(array)) if TORCH else parameter.set_value(array)


def linear(weight, bias=None):
    layer = fw.nn.Linear(*weight.shape[::-1], **{"bias" if TORCH else "bias_attr": bias is not None})
    assign(layer.weight, weight if TORCH else weight.T)
    if bias is not None:
        assign(layer.bias, bias)
    return layer


def parameter(layer, array):
    made = fw.nn.Parameter(tensor(array)) if TORCH else layer.create_parameter(array.shape)
    assign(made, array)
    return made


Function = fw.autograd.Function if TORCH else fw.autograd.PyLayer


class Reduce(Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Copy(Function):
    @staticmethod
    def forward(ctx, x, reduces):
        ctx.reduces = reduces
        return x if TORCH else x.clone()  # Paddle would also reduce the gradients of x's other readers.

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if ctx.reduces:
            dist.all_reduce(gradient)
        return (gradient, None) if TORCH else gradient


class Gather(Function):
    @staticmethod
    def forward(ctx, x):
        parts = [fw.empty_like(x) for _ in range(RANKS)]
        dist.all_gather(parts, x)
        return fw.concat(parts, -1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(RANKS, -1)[RANK].contiguous()


class Whole(Module):
    def __init__(self, fault=None):
        super().__init__()
        self.table, self.norm = fw.nn.Embedding(VOCABULARY, WIDTH), fw.nn.LayerNorm(WIDTH)
        self.up, self.head = linear(UP, np.zeros(HIDDEN, np.float32)), linear(HEAD)
        self.down = linear(DOWN + (RANK if fault == "start" else 0), BIAS)
        for each, array in ((self.table.weight, TABLE), (self.norm.weight, SCALE), (self.norm.bias, SHIFT)):
            assign(each, array)

    def forward(self, ids, labels=None):
        x = self.table(ids)
        hidden = fw.tanh(self.up(self.norm(x)))
        x = x + self.down(hidden)  # data-start
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.reshape([-1, VOCABULARY]), labels.reshape([-1]))


class Sharded(Module):
    def __init__(self, fault=None):
        super().__init__()
        table, up, head = (np.split(each, RANKS)[RANK] for each in (TABLE, UP, HEAD))
        down = np.split(DOWN, RANKS, 1)[0 if fault == "slice" else RANK]
        self.fault, self.rows = fault, len(table)
        self.table, self.norm = fw.nn.Embedding(*table.shape), fw.nn.LayerNorm(WIDTH)
        self.up, self.down, self.head = linear(up, np.zeros(len(up), np.float32)), linear(down), linear(head)
        self.bias = parameter(self, BIAS)
        scale = SCALE + (RANK if fault == "start" else 0)
        for each, array in ((self.table.weight, table), (self.norm.weight, scale), (self.norm.bias, SHIFT)):
            assign(each, array)

    def forward(self, ids):
        local = ids - RANK * (self.rows - (self.fault == "offset"))  # tensor-offset
        inside = fw.logical_and(local >= 0, local < self.rows)
        rows = self.table(fw.where(inside, local, fw.zeros_like(local)))
        x = Reduce.apply(rows * inside.unsqueeze(-1).to(rows.dtype))
        normed = self.norm(x)  # tensor-start
        normed = Copy.apply(normed, self.fault != "backward")  # tensor-backward
        hidden = fw.tanh(self.up(normed))
        if self.fault == "alone" and RANK == 1:
            hidden = hidden * 1.001  # tensor-alone
        out = self.down(hidden)  # tensor-forward tensor-slice
        if self.fault == "bias":
            out = Reduce.apply(out + self.bias)  # tensor-bias
        elif self.fault == "first":
            out = Reduce.apply(out + self.bias if RANK == 0 else out)
        else:
            out = (out if self.fault == "forward" else Reduce.apply(out)) + self.bias
        return Gather.apply(self.head(Copy.apply(x + out, True)))


class Attention(Module):
    """A packed projection with one head on each rank, and a loss inside the model."""

    def __init__(self, ranks=1):
        super().__init__()
        packed = np.concatenate([UP, DOWN.T])[:24].reshape(3, 8, WIDTH)
        self.heads, self.sharded, rank = 2 // ranks, ranks > 1, RANK % ranks
        self.table, self.head = fw.nn.Embedding(VOCABULARY, WIDTH), linear(HEAD)
        self.qkv = linear(np.split(packed, ranks, 1)[rank].reshape(-1, WIDTH))
        self.out = linear(np.split(DOWN[:, :8], ranks, 1)[rank])
        assign(self.table.weight, TABLE)

    def forward(self, ids, labels):
        swap = (lambda x, *order: x.permute(order)) if TORCH else (lambda x, *order: x.transpose(order))
        x = self.table(ids)
        packed = self.qkv(Copy.apply(x, True) if self.sharded else x).chunk(3, -1)
        q, k, v = (swap(each.reshape([-1, 5, self.heads, 4]), 0, 2, 1, 3) for each in packed)
        mixed = F.softmax(q @ swap(k, 0, 1, 3, 2) / 2, -1) @ v
        out = self.out(swap(mixed, 0, 2, 1, 3).reshape([-1, 5, self.heads * 4]))
        logits = self.head(x + (Reduce.apply(out) if self.sharded else out))
        return F.cross_entropy(logits.reshape([-1, VOCABULARY]), labels.reshape([-1]))


def with_dtensor():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, parallel

    plan = {
        "table": parallel.RowwiseParallel(input_layouts=Replicate()),
        "up": parallel.ColwiseParallel(),
        "down": parallel.RowwiseParallel(),
        "head": parallel.ColwiseParallel(output_layouts=Replicate()),
    }
    return parallel.parallelize_module(Whole(), init_device_mesh("cpu", (RANKS,)), plan)


def train(
    model,
    folder,
    rows=slice(None),
    *,
    calls=1,
    steps=1,
    divisor=None,
    wrapped=False,
    scaled=True,
    rate=0.1,
    skip=0,
    labelled=False,
):
    """Gives the weights after the steps. With `divisor` the loop reduces the gradients itself."""
    weights = list(model.parameters())
    optimizer = fw.optim.SGD(weights, rate, foreach=False) if TORCH else fw.optimizer.SGD(rate, parameters=weights)
    inner = model
    if wrapped:
        model = fw.nn.parallel.DistributedDataParallel(model) if TORCH else fw.DataParallel(model)
    with onnxdiff.record(model, folder, skip=skip) if folder else nullcontext():
        for step in range(steps):
            batches = zip(np.split(IDS[step][rows], calls), np.split(LABELS[step][rows], calls), strict=True)
            for number, batch in enumerate(batches):
                ids, labels = (tensor(np.ascontiguousarray(each)) for each in batch)
                with model.no_sync() if wrapped and number < calls - 1 else nullcontext():
                    if labelled or isinstance(inner, Attention):
                        loss = model(ids, labels)
                    else:
                        loss = F.cross_entropy(model(ids).reshape([-1, VOCABULARY]), labels.reshape([-1]))
                    (loss / calls if scaled else loss).backward()  # data-sampler
            with fw.no_grad():
                for each in weights if divisor else ():
                    dist.all_reduce(each.grad)  # data-sum
                    each.grad.div_(divisor) if TORCH else each.grad.scale_(1 / divisor)
            optimizer.step()  # data-unreduced data-accumulation data-rate
            optimizer.zero_grad() if TORCH else optimizer.clear_grad()
    return [(each.to_local() if hasattr(each, "to_local") else each).detach().numpy().tolist() for each in weights]


def failing(folder):
    """Recording fails on one rank in the middle of a call, between two collectives."""

    def add(self, name, array):
        if RANK == 1 and name == "%20":
            raise OSError("the disk is full")
        own(self, name, array)

    own, TensorWriter.add = TensorWriter.add, add
    try:
        return train(Sharded(), folder, steps=2)
    finally:
        TensorWriter.add = own


def pipeline(folder):
    class Stage(Module):
        def forward(self, x):
            dist.recv(x, 0) if RANK else dist.send(x, 1)
            return x

    with onnxdiff.record(model := Stage(), folder):
        model(fw.ones(2))


def fully_sharded(folder):
    from torch.distributed.fsdp import fully_shard

    fully_shard((model := Whole()).down)
    return train(fully_shard(model), folder, STRIDED, calls=2, steps=2)


def with_fleet(name, folder):
    import fleet_models

    with fleet_models.gpu_kernels():
        return fleet_models.train(sys.modules[__name__], name, folder)


def dying(folder):
    with onnxdiff.record(model := Whole(), folder):
        model(tensor(IDS[0][:2]))
        if RANK == 1:
            os._exit(0)


STRIDED, BLOCK = slice(RANK, None, RANKS), slice(RANK * 8 // RANKS, (RANK + 1) * 8 // RANKS)
TWINS = {
    "twin": lambda folder: train(Whole(), folder, steps=2),
    "twin-loss": lambda folder: train(Whole(), folder, labelled=True),
    "twin-attention": lambda folder: train(Attention(), folder),
}
SCENARIOS = {
    "data": lambda folder: train(Whole(), folder, STRIDED, calls=2, steps=2, wrapped=True),
    "data-attention": lambda folder: train(Attention(), folder, BLOCK, calls=4, divisor=RANKS),
    "data-sum": lambda folder: train(Whole(), folder, STRIDED, calls=2, divisor=1),
    "data-accumulation": lambda folder: train(Whole(), folder, BLOCK, calls=2, wrapped=True, scaled=False),
    "data-unreduced": lambda folder: train(Whole(), folder, BLOCK, calls=2),
    "data-start": lambda folder: train(Whole("start"), folder, BLOCK, calls=2, divisor=RANKS),
    "data-rate": lambda folder: train(Whole(), folder, BLOCK, calls=2, wrapped=True, rate=0.1 + RANK / 1000),
    "tensor": lambda folder: train(Sharded(), folder, steps=2),
    "tensor-calls": lambda folder: train(Sharded(), folder, calls=2),
    "tensor-attention": lambda folder: train(Attention(RANKS), folder),
    **{
        f"tensor-{fault}": lambda folder, fault=fault: train(Sharded(fault), folder, steps=1 + (fault == "backward"))
        for fault in ("first", "forward", "backward", "bias", "offset", "start", "slice", "alone")
    },
    "data-sampler": lambda folder: train(Whole(), folder, slice(4), wrapped=True),
    "failing": failing,
    "other-steps": lambda folder: train(Whole(), folder, BLOCK, calls=2, skip=RANK),
}
if TORCH:
    SCENARIOS |= {
        "dtensor": lambda folder: train(with_dtensor(), folder, steps=2),
        "pipeline": pipeline,
        "fully-sharded": fully_sharded,
    }
else:
    SCENARIOS |= {
        name: partial(with_fleet, name)
        for name in ("fleet", "fleet-bias", "fleet-split", "fleet-loss", "fleet-sequence")
    }


def exported_in_turn(*arguments, export=in_loop.exported_calls):
    """The second rank then finds the calls in the cache, which saves time."""
    with open(f"{sys.argv[2]}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return export(*arguments)


if __name__ == "__main__":
    in_loop.exported_calls = exported_in_turn
    dist.init_process_group("gloo") if TORCH else dist.init_parallel_env()
    root, returned = Path(sys.argv[2]), {}
    for name in sys.argv[3:] or SCENARIOS:
        returned[name] = SCENARIOS[name](root / name)
        if name in ("data", "tensor", "dtensor", "failing", "fully-sharded"):
            returned[f"{name}, unrecorded"] = SCENARIOS[name](None)
    (root / f"returned-{RANK}.json").write_text(json.dumps(returned))
    dist.barrier()
    dying(root / "dying")
