"""The converters match some of the frameworks' names as text. After a renaming these tests fail, and no user's run."""

import importlib
import sys

import paddle
import pytest
import torch
import torch.distributed as dist
from paddle.base import core
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from torch._subclasses import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from onnxdiff_paddle import collectives, static
from onnxdiff_paddle import converter as for_paddle
from onnxdiff_paddle import names as paddle_names
from onnxdiff_torch import converter as for_torch
from onnxdiff_torch import distributed
from onnxdiff_torch import names as torch_names


@pytest.mark.parametrize(
    ("converter", "kind"),
    [(for_torch, FullyShardedDataParallel), (for_paddle, GroupShardedStage3)],
)
def test_a_fully_sharded_model_is_recognised(converter, kind):
    assert converter.is_fully_sharded(object.__new__(kind))


def test_the_tensors_that_wrap_others_are_recognised():
    inner = torch.ones(2)
    assert distributed.local(AsyncCollectiveTensor(inner)) is inner
    assert sys.modules["torch.distributed.tensor"].DTensor is DTensor and "_local_tensor" in DTensor.__slots__
    assert FakeTensor.__name__ == "FakeTensor"


@pytest.mark.parametrize("function", [dist.all_reduce, dist.all_gather, dist.broadcast, dist.send])
def test_a_collective_of_torch_is_recognised(function):
    assert distributed.is_exchange(function, torch_names.short_name(function))


def test_the_functional_collectives_of_torch_are_recognised():
    operators = torch.ops._c10d_functional
    assert distributed.is_exchange(operators.all_reduce, torch_names.short_name(operators.all_reduce))
    assert all(hasattr(operators, name.partition("::")[2]) for name in distributed._WAITING)
    assert callable(dist.distributed_c10d._resolve_process_group)


def test_the_collectives_and_kernels_of_paddle_exist():
    assert collectives.METHODS.keys() <= vars(core.ProcessGroup).keys()
    assert {*collectives.KERNELS, *static._KERNELS} <= vars(paddle._C_ops).keys()
    assert "all_reduce" + collectives._ON_CALC_STREAM in vars(core.ProcessGroup)


def test_each_bypassed_module_holds_the_code_that_it_stands_for():
    inner_recompute = importlib.import_module("paddle.distributed.fleet.recompute.recompute").recompute
    compiled = importlib.import_module("torch._dynamo.eval_frame").OptimizedModule
    homes = {for_torch: (checkpoint, compiled), for_paddle: (inner_recompute, paddle.jit.to_static)}
    for converter, members in homes.items():
        assert all(x.__module__.startswith(prefix) for x, prefix in zip(members, converter.bypassed, strict=True))
    assert CheckpointFunction.__module__ == "torch.utils.checkpoint"


@pytest.mark.parametrize("prefix", paddle_names._COMPUTING_MODULES)
def test_each_computing_module_of_paddle_gives_a_call(prefix):
    assert any(function.__module__.startswith(prefix) for function in paddle_names.public_functions())


@pytest.mark.parametrize(
    "module",
    [
        *paddle_names._NAMESPACES,
        *paddle_names._COMPOSITE_MODULES,
        *torch_names._NAMESPACES,
        *torch_names._BETWEEN_LAYER_AND_MODE,
    ],
)
def test_each_module_that_is_named_exists(module):
    assert importlib.import_module(module).__name__ == module


@pytest.mark.parametrize(
    "name", ["flash_attention", "flash_attn_unpadded", "memory_efficient_attention", "fused_rotary_position_embedding"]
)
def test_a_fused_function_of_paddle_is_one_call(name):
    assert name in {each.rpartition(".")[2] for each in paddle_names.public_functions().values()}
