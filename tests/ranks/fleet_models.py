"""The model of `job.py`, made of the real layers of Paddle's `fleet`. Gloo and the CPU stand in for their kernels."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle.base import core
from paddle.distributed import fleet
from paddle.distributed.fleet.layers import mpu
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

from onnxdiff_paddle import names

# Taken before any hook, since a kernel's insides are seen by none.
ALL_REDUCE, ALL_GATHER = core.ProcessGroup.all_reduce, core.ProcessGroup.all_gather


def gathered(x):
    pieces = [paddle.zeros_like(x) for _ in range(dist.get_world_size())]
    ALL_GATHER(dist.get_group().process_group, pieces, x.detach().contiguous(), True).wait()
    return pieces


def c_concat(x, rank, *_):
    pieces = gathered(x)
    pieces[rank] = x
    return paddle.concat(pieces, -1)


def c_softmax_with_cross_entropy(logits, label, ignore_index, ring, rank, ranks):
    whole = c_concat(logits, rank)
    loss = F.cross_entropy(whole, label, ignore_index=ignore_index, reduction="none")
    return F.softmax(whole).chunk(ranks, -1)[rank], loss


def reduce_scatter(group, out, x, op, sync_op=True):
    total = x.clone()
    task = ALL_REDUCE(group, total, op, True)
    paddle.assign(total.chunk(group.size())[group.rank()], out)
    return task


def all_gather_into(group, out, x):
    paddle.assign(paddle.concat(gathered(x)).reshape(out.shape), out)


LOCAL_KERNELS = {
    "c_identity": lambda x, *_: x.clone(),
    "c_split": lambda x, rank, ranks, *_: x.chunk(ranks, -1)[rank].clone(),
}
METHODS = {
    "all_reduce_on_calc_stream": lambda group, x, op: ALL_REDUCE(group, x, op, True),
    "all_gather_into_tensor_on_calc_stream": all_gather_into,
    "reduce_scatter_tensor": reduce_scatter,
}


@contextmanager
def gpu_kernels():
    kernels = {**LOCAL_KERNELS, "c_concat": c_concat, "c_softmax_with_cross_entropy": c_softmax_with_cross_entropy}
    as_compiled = [(paddle._C_ops, name, f"paddle._C_ops.{name}") for name in LOCAL_KERNELS]
    topology = SimpleNamespace(get_model_parallel_group=dist.get_group)
    tracker = mpu.random.get_rng_state_tracker()
    tracker.reset()
    tracker.add(mpu.random.MODEL_PARALLEL_RNG, 0)
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(paddle._C_ops, **kernels))
        stack.enter_context(patch.multiple(core.ProcessGroup, **METHODS))
        stack.enter_context(patch.object(names, "kernels", lambda own=names.kernels: [*own(), *as_compiled]))
        stack.enter_context(patch.object(fleet, "get_hybrid_communicate_group", lambda: topology))
        stack.enter_context(
            patch.object(fleet.fleet, "_user_defined_strategy", fleet.DistributedStrategy(), create=True)
        )
        yield


class Parallel(paddle.nn.Layer):
    def __init__(self, job, name):
        super().__init__()
        group = dist.get_group()
        self.scenario, self.norm = name, paddle.nn.LayerNorm(job.WIDTH)
        self.table = mpu.VocabParallelEmbedding(*job.TABLE.shape, mp_group=group)
        whole, column, row = name == "fleet-split", mpu.ColumnParallelLinear, mpu.RowParallelLinear
        if name == "fleet-sequence":
            column, row = sequence.ColumnSequenceParallelLinear, sequence.RowSequenceParallelLinear
        self.up = column(*job.UP.T.shape, has_bias=True, gather_output=whole, mp_group=group)
        self.down = row(*job.DOWN.T.shape, has_bias=False, input_is_parallel=not whole, mp_group=group)
        self.bias = job.parameter(self, job.BIAS)
        self.head = mpu.ColumnParallelLinear(*job.HEAD.T.shape, gather_output=name != "fleet-loss", mp_group=group)
        self.loss = mpu.ParallelCrossEntropy(group)
        shards = {
            self.table: (job.TABLE, 0),
            self.up: (job.UP.T, 1),
            self.down: (job.DOWN.T, 0),
            self.head: (job.HEAD.T, 1),
        }
        for layer, (array, axis) in shards.items():
            job.assign(layer.weight, np.split(array, job.RANKS, axis)[job.RANK])
        job.assign(self.norm.weight, job.SCALE)
        job.assign(self.norm.bias, job.SHIFT)

    def forward(self, ids, labels=None):
        x = self.table(ids)
        normed = self.norm(x)
        if self.scenario == "fleet-sequence":
            normed = sequence.ScatterOp.apply(normed)
        hidden = paddle.tanh(self.up(normed))
        if self.scenario == "fleet-bias":
            out = F.linear(hidden, self.down.weight) + self.bias  # fleet-bias
            out = mpu.mp_ops._mp_allreduce(out, group=dist.get_group())
        elif self.scenario == "fleet-sequence":
            out = sequence.GatherOp.apply(self.down(hidden)) + self.bias
        else:
            out = self.down(hidden) + self.bias
        logits = self.head(x + out)
        return logits if labels is None else self.loss(logits, labels).mean()


def train(job, name, folder):
    return job.train(Parallel(job, name), folder, labelled=name == "fleet-loss")
