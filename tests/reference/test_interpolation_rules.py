"""Rules against torch's kernels: an honest result is inside the bound, and one that is 0.1% off is outside."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision import ops

from onnxdiff.reference import evaluate as evaluator
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.runtime import run_fragment


@pytest.fixture
def holds(build, monkeypatch):
    monkeypatch.delattr(evaluator, "estimate")

    def check(body, inputs, kernel=None, opset=20):
        fragment = build(body, inputs, opset=opset)
        result = kernel(*map(torch.tensor, inputs)).numpy() if kernel else run_fragment(fragment, inputs)[0]
        [reference] = evaluator.evaluate(fragment, [*map(exact, inputs)], native=True)
        assert deviation(exact(result), reference).excess < 0.75
        assert not deviation(exact(result * np.float32(1.001)), reference).agrees

    return check


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"),
    [
        each
        for each in product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1))
        if each[:2] != ("cubic", "border")
    ],
)
def test_grid_sample(holds, draw, mode, padding, aligned):
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(a, b)'
    name = mode if mode == "nearest" else f"bi{mode}"
    inputs = [draw(2, 3, 37, 50), draw(2, 9, 11, 2)]
    holds(body, inputs, lambda x, grid: functional.grid_sample(x, grid, name, padding, bool(aligned)))
    holds(body, inputs)


def test_grid_sample_of_a_volume(holds, draw):
    inputs = [draw(2, 3, 5, 6, 7), draw(2, 4, 3, 2, 3, scale=0.6)]
    holds("y = GridSample(a, b)", inputs, lambda x, grid: functional.grid_sample(x, grid, align_corners=False))


@pytest.mark.parametrize(("mode", "ratio"), [*product(("half_pixel", "output_half_pixel"), (0, 2))])
def test_roi_align(holds, draw, mode, ratio):
    corners = 20 + draw(6, 2, scale=15)
    inputs = [draw(2, 3, 20, 24), np.hstack([corners, corners + 1 + np.abs(draw(6, 2, scale=30))]), np.arange(6) % 2]
    options = f"output_height=3, output_width=4, spatial_scale=0.3, sampling_ratio={ratio}"

    def kernel(x, boxes, items):
        return ops.roi_align(x, torch.hstack([items[:, None].float(), boxes]), (3, 4), 0.3, ratio, mode == "half_pixel")

    holds(f'y = RoiAlign<{options}, coordinate_transformation_mode="{mode}">(a, b, c)', inputs, kernel)


def test_deformable_convolution(holds, draw):
    inputs = [draw(2, 8, 9, 10), draw(6, 4, 3, 2), draw(2, 48, 5, 8, scale=2), draw(6), draw(2, 24, 5, 8)]
    body = "y = DeformConv<group=2, offset_group=4, strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2]>(a, b, c, d, e)"
    holds(body, inputs, lambda x, w, at, bias, mask: ops.deform_conv2d(x, at, w, bias, (2, 1), (1, 0), (1, 2), mask))


def test_local_response_normalisation(holds, draw):
    holds("y = LRN<size=5, alpha=0.3>(a)", [draw(2, 9, 4, 4)], lambda x: functional.local_response_norm(x, 5, 0.3))


@pytest.mark.parametrize("length", [64, 400, 1024])
def test_fourier_transform(holds, draw, length):
    holds("y = DFT<onesided=1>(a)", [draw(3, length, 1)], lambda x: torch.view_as_real(torch.fft.rfft(x[..., 0])))
    inverse = lambda x: torch.view_as_real(torch.fft.ifft(torch.view_as_complex(x)))  # noqa: E731
    holds("y = DFT<inverse=1>(a)", [draw(3, length, 2)], inverse)


@pytest.mark.parametrize("numbers", [(0.3, 50.05, 0.1), (5, -70, -1)])
def test_range(holds, numbers):
    inputs = [np.array(each, np.float32) for each in numbers]
    holds("y = Range(a, b, c)", inputs)
    holds(
        "y = Range(a, b, c)",
        inputs,
        lambda start, limit, delta: start + delta * torch.arange(-((start - limit) // delta)),
    )
