"""Each framework on a GPU against itself on the CPU, and the two against each other."""

from contextlib import contextmanager
from pathlib import Path

import gpu_models
import numpy as np
import pytest
from gpu_models import IDS, VOCABULARY, WIDTH, convolutional, draw, language

import onnxdiff
from onnxdiff.core.inputs import Inputs
from onnxdiff.errors import NotEvaluable
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import subject

pytestmark = pytest.mark.gpu

IMAGES = draw(4, 8, 8, 8)
PADDLE_ENVIRONMENT = Path(__file__).parents[2] / ".venv-paddle"


def in_worker(maker, *arguments):
    return f"{gpu_models.__file__}:{maker}({', '.join(map(repr, arguments))})"


def faults(report):
    """TF32 is on by default, and is rightly reported."""
    assert report.verdict != "inconclusive", str(report)
    return [each for each in report.findings if each.cause != "precision"]


@contextmanager
def recorded(model, device, *inputs):
    with open_sides({"a": subject(model, device)}, Inputs(inputs)) as (side,):
        yield side, side.capture()


@pytest.mark.parametrize(("build", "x"), [(convolutional, IMAGES), (language, IDS)], ids=["convolutional", "language"])
def test_a_model_and_its_gradients_are_as_on_the_cpu(framework, device, build, x):
    a, b = build(framework), build(framework)
    report = onnxdiff.compare(a, b, x, device_a=device, device_b="cpu", sync_weights=True, backward=True)
    assert not faults(report), str(report)


def test_a_fault_is_found_and_fixed(framework, device):
    a, b = convolutional(framework, 0.2), convolutional(framework)
    report = onnxdiff.compare(a, b, IMAGES, device=device, sync_weights=True)
    assert [(each.a.module, each.verified) for each in faults(report)] == [("2", True)], str(report)


def test_large_weights_are_synced_in_place(framework, device):
    a, b = (language(framework, 600_000) for _ in range(2))
    report = onnxdiff.compare(a, b, IDS, device=device, sync_weights=True)
    assert not faults(report), str(report)


def test_an_index_out_of_range_leaves_the_device_usable(framework, device):
    with recorded(language(framework), device, IDS) as (side, capture):
        ids, table = (capture.tensors[name] for name in capture.calls[0].inputs)
        with pytest.raises(NotEvaluable):
            side.replay(0, [ids + VOCABULARY, table])
        np.testing.assert_array_equal(side.replay(0, [ids, table])[0], table[ids])


def test_a_worker_goes_on_after_an_index_out_of_range(framework, device):
    table = draw(VOCABULARY, WIDTH)
    with recorded(in_worker("custom_lookups", framework), device, IDS, table) as (side, _):
        with pytest.raises(NotEvaluable):
            side.replay(0, [IDS + VOCABULARY, table])
        np.testing.assert_array_equal(side.replay(1, [IDS, table])[0], table[IDS])


def test_a_model_is_built_on_the_second_gpu(framework, needs):
    needs(framework, gpus=2)
    report = onnxdiff.check(in_worker("built_on", framework, 1), IDS, device="cuda:1")
    assert not faults(report) and report.sides["a"].environment["device"] == "cuda:1", str(report)


def test_paddle_against_torch(needs, device):
    needs("torch")
    python = PADDLE_ENVIRONMENT if PADDLE_ENVIRONMENT.exists() else needs("paddle")
    a, b = in_worker("language", "paddle"), in_worker("language", "torch")
    report = onnxdiff.compare(a, b, IDS, device=device, python_a=python, sync_weights=True, backward=True)
    assert not faults(report), str(report)
