"""The parts of a search that need no worker."""

import random
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import paddle
import pytest
import torch

import onnxdiff
from onnxdiff.core.registry import load_converter
from onnxdiff.core.report import Finding
from onnxdiff.errors import NotEvaluable
from onnxdiff.reproducers.one_call import of_inconsistency
from onnxdiff.searching.cases import Case, function_of
from onnxdiff.searching.guard import confined
from onnxdiff.searching.mutations import VALUES, Context, Mutation, mutated
from onnxdiff.searching.plans import plans_for
from onnxdiff.searching.reduction import fits_its_layer
from onnxdiff.searching.resizing import shrunk, to_the_least
from onnxdiff.searching.screen import Screen
from onnxdiff.searching.seeds import _first_calls
from onnxdiff.verify.experiment import Failed
from onnxdiff.verify.single.invariants import Inconsistent
from onnxdiff_paddle.catalogue import CATALOGUE, statements_in


def block(*lines):
    return "\n    .. code-block:: python\n\n" + "".join(f"        >>> {line}\n" for line in lines)


@pytest.mark.parametrize(
    "line",
    [
        "paddle.save(x, 'x.pdtensor')",
        "text = open('notes.txt').read()",
        "import requests",
        "from subprocess import run",
        "model = paddle.vision.models.resnet18(pretrained=True)",
        "paddle.distributed.init_parallel_env()",
        "paddle.enable_static()",
    ],
)
def test_an_example_that_does_more_than_compute_is_left_out(line):
    harmless = block("import paddle", "x = paddle.ones([2])")
    assert statements_in(harmless + block("import paddle", line)) == ["import paddle\n", "x = paddle.ones([2])\n"]


def test_the_installed_docstrings_give_examples():
    assert {"paddle.matmul", "paddle.nn.functional.layer_norm", "paddle.nn.LSTM"} <= CATALOGUE.examples().keys()


def test_an_example_is_kept_from_files_sockets_and_processes(tmp_path):
    (kept := tmp_path / "kept").write_text("as it was")
    with confined():
        assert kept.read_text() == "as it was"
        for use in (
            lambda: kept.write_text(""),
            kept.unlink,
            socket.socket,
            lambda: subprocess.run([sys.executable, "-V"]),
        ):
            with pytest.raises(PermissionError):
                use()
    assert kept.read_text() == "as it was"
    kept.unlink()


def test_the_spellings_of_a_function_have_one_name():
    spellings = ("paddle.nn.functional.max_pool2d", "paddle.nn.MaxPool1D", "torch.Tensor.max_pool3d_")
    assert len({*map(function_of, spellings)}) == 1
    assert function_of("paddle.log2") != function_of("paddle.log1p") != function_of("paddle.log")


def screened(call, framework="torch"):
    converter = load_converter(framework)
    [seed], screen = _first_calls(converter, [call]), Screen(converter, "cpu", lambda risk: None)
    return seed, screen, Context(screen.run, [])


@pytest.mark.parametrize("function", [torch.maximum, torch.matmul, lambda x, y: x.median(), lambda x, y: x.floor()])
def test_ties_and_invalid_inputs_raise_no_alarm_and_the_cases_repeat(function):
    x, y = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0))
    seed, screen, context = screened(lambda: function(x, y))
    plans, valid = plans_for([seed], random.Random(0), of_model=False), 0
    assert plans == plans_for([seed], random.Random(0), of_model=False)
    for plan in plans:
        try:
            case = mutated(seed, plan.mutations, context)
            assert screen.alarm(case, gradients=True) is None, case.changes
        except NotEvaluable:
            continue
        valid += 1
    assert valid > len(plans) / 4


def test_a_median_of_equal_numbers_has_no_derivative():
    for size in range(3, 16, 2):
        seed, screen, _ = screened(partial(torch.median, torch.zeros(size), 0))
        assert screen.alarm(Case(seed, seed.operands), gradients=True) is None


def test_an_operand_may_be_matched_with_the_leading_axes():
    x, target = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0))
    variance = torch.tensor([1.0, 2.0, 3.0])
    seed, screen, _ = screened(lambda: torch.nn.functional.gaussian_nll_loss(x, target, variance, reduction="none"))
    assert screen.alarm(Case(seed, seed.operands), gradients=False) is None


def test_each_kind_of_values_is_tried_alone_with_gradients():
    seed, _, context = screened(torch.arange(1.0, 7.0).neg)
    for number in range(5):
        plans = plans_for([seed], random.Random(number), of_model=False)
        alone = [x for x in plans if x.gradients and [each.kind for each in x.mutations] == ["values"]]
        assert len({mutated(seed, x.mutations, context).changes for x in alone}) == len(VALUES)


def test_a_layer_is_cut_only_to_one_that_can_be_built():
    seed, screen, _ = screened(partial(paddle.nn.GRUCell(16, 32), paddle.ones([4, 16])), "paddle")
    small = shrunk(Case(seed, seed.operands), to_the_least, partial(fits_its_layer, screen.converter))
    shapes, arguments = dict(zip(seed.operation.roles, small.arrays, strict=True)), seed.operation.arguments
    arguments = {**arguments, **small.overrides}
    assert arguments["input_size"] < 16
    assert shapes["weight_ih"].shape == (3 * arguments["hidden_size"], arguments["input_size"])


def test_an_axis_that_an_operand_counts_is_cut_only_with_a_doubt():
    seed, _, _ = screened(partial(torch.repeat_interleave, torch.ones(7), torch.tensor([7])))
    _, smaller = next(to_the_least(Case(seed, seed.operands)))
    assert smaller().doubt == 2


def test_a_clipped_result_is_blamed_and_not_its_gradient():
    x = paddle.arange(24.0).sin().reshape([2, 3, 4])
    seed, screen, context = screened(lambda: paddle.nn.functional.log_softmax(x), "paddle")
    case = mutated(seed, [Mutation("values", VALUES.index("large values in"))], context)
    assert screen.alarm(case, gradients=True).test == "others"


@pytest.mark.parametrize(("raised", "status"), [("KeyError('no such axis 7')", 1), ("TypeError('misspelt')", 2)])
def test_a_script_counts_only_the_error_that_was_found(raised, status, tmp_path):
    seed, screen, _ = screened(torch.ones(2).neg)
    run = screen.run(Case(seed, seed.operands))
    draft = of_inconsistency(Inconsistent("view", run.side, run.call, None, Failed("KeyError: 'no such axis 3'")))
    draft = replace(draft, frameworks=[], functions=(f"def run_a():\n    raise {raised}",))
    (tmp_path / "reproduce.py").write_text(draft.script(Finding("kernel", "It fails.")), encoding="utf-8")
    np.savez(tmp_path / "data.npz")
    assert subprocess.run([sys.executable, tmp_path / "reproduce.py"], capture_output=True).returncode == status


def test_each_view_holds_the_values_and_lies_otherwise():
    seed, screen, context = screened(torch.arange(6.0).reshape(2, 3).neg)
    layouts = set()
    for draw in range(5):
        case = mutated(seed, [Mutation("view", draw)], context)
        np.testing.assert_array_equal(screen.run(case).results[0], -case.arrays[0])
        layouts.add((case.operands[0].strides, case.operands[0].offset))
    assert len(layouts - {((3, 1), 0)}) == 5
    assert screen.alarm(Case(seed, seed.operands), gradients=True) is None


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("torch", {"minutes": 0}, "--minutes"),
        ("torch", {"rounds": 0}, "--rounds"),
        ("torch", {"inputs": np.ones(2)}, "own examples"),
        (torch.nn.ReLU(), {}, "Name a framework"),
    ],
)
def test_mistakes_are_refused_before_any_work(target, options, words):
    with pytest.raises(onnxdiff.OnnxdiffError, match=words):
        onnxdiff.search(target, **options)
