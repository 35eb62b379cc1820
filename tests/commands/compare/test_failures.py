"""A model that fails: whose fault it is, and on which line."""

import sys

import numpy as np
import paddle
import pytest
import torch
from kits import PADDLE, TORCH

import onnxdiff
from onnxdiff.recording.failures import user_line
from onnxdiff.recording.snapshot import Snapshot

X = np.ones((2, 3), "float32")
ADVICE = "Check that the inputs"


def failure(kit, run, kind=onnxdiff.OnnxdiffError):
    with pytest.raises(kind) as caught:
        onnxdiff.check(kit.block(run), X)
    return str(caught.value)


@pytest.mark.parametrize("kit", [PADDLE, TORCH])
def test_the_inputs_are_blamed_for_a_model_that_fails_by_itself(kit):
    assert ADVICE in failure(kit, lambda m, x: x @ x)


@pytest.mark.parametrize(
    ("kit", "patched"), [(PADDLE, lambda: paddle.tanh.__code__), (TORCH, lambda: torch.nn.Module._call_impl)]
)
def test_the_inputs_are_not_blamed_for_our_patches(kit, patched):
    original = patched()

    def run(m, x):
        assert patched() is original, "patched"
        return x + 1

    assert ADVICE not in failure(kit, run, AssertionError)


def test_the_inputs_are_not_blamed_for_a_failure_around_the_model(monkeypatch):
    monkeypatch.setattr(Snapshot, "restore", lambda *_, **__: 1 / 0)
    assert ADVICE not in failure(TORCH, lambda m, x: x + 1, ZeroDivisionError)


def test_a_model_that_refuses_the_cast_gets_its_input_as_it_was_given():
    model = TORCH.block(lambda m, x: x @ torch.eye(3, dtype=torch.float64))
    assert onnxdiff.check(model, X.astype("float64")).verdict == "match"


@pytest.mark.parametrize(
    ("kit", "run"),
    [
        (PADDLE, lambda m, x: paddle.erf(x.astype("bfloat16"))),
        (TORCH, lambda m, x: x.long().softmax(0)),
        (TORCH, lambda m, x: x.to_sparse().cumsum(0)),
    ],
)
def test_a_missing_kernel_is_named_with_its_line(kit, run):
    message = failure(kit, run)
    assert "has no kernel" in message and ADVICE not in message
    assert f"test_failures.py:{run.__code__.co_firstlineno}: " in message


def test_an_installed_model_is_named_after_the_line_that_called_it():
    site = f"{sys.prefix}/lib/site-packages"
    files = ["net.py", f"{site}/zoo/llama.py", f"{site}/paddle/nn/layer.py", onnxdiff.__file__]
    assert user_line([(file, 1) for file in files]) == ["  at net.py:1: ", *user_line([(files[1], 1)])]
    assert "zoo/llama.py:1" in user_line([(file, 1) for file in files[1:]])[0]
