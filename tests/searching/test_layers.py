"""A model's layers in their places, and the reduction of an alarm. Nothing here needs a worker."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from onnxdiff.core.inputs import Inputs
from onnxdiff.core.registry import load_converter
from onnxdiff.searching.bench import Bench
from onnxdiff.searching.cases import Case, Operand
from onnxdiff.searching.layers import model_calls
from onnxdiff.searching.mutations import Mutation
from onnxdiff.searching.plans import Plan, plans_for
from onnxdiff.searching.reduction import needs_of, smallest, undone
from onnxdiff.searching.resizing import resized
from onnxdiff.searching.screen import Screen
from onnxdiff.sides.local import LocalSide
from onnxdiff.verify.experiment import attempt

X = np.random.default_rng(0).standard_normal((5, 6), np.float32)
NEXT = Mutation("next", 1)


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.act, self.first, self.second = nn.LeakyReLU(0.25), nn.LayerNorm(width), nn.LayerNorm(width)
        self.second.weight.requires_grad_(False)

    def forward(self, x):
        x = self.act(x).t().tanh()
        x = self.second(self.first(torch.dropout(x, 0.5, True).t().contiguous()))
        return x + torch.arange(x.shape[1])


@pytest.fixture
def benches(tmp_path):
    def of(model, x):
        converter = load_converter("torch")
        side = LocalSide(converter, model, Inputs((x,)), device="cpu", folder=tmp_path)
        with side.running():
            calls = model_calls(side, Inputs((x,)))
        screen = Screen(converter, "cpu", lambda risk: None)
        return calls, [Bench(screen, calls, [], at, "0") for at in range(len(calls))]

    threads = torch.get_num_threads()
    yield of
    torch.set_num_threads(threads)


def name_of(call):
    return call.place.op.rpartition(".")[2]


def test_a_models_calls_keep_their_layouts_and_frozen_weights(benches):
    calls, each = benches(Net(), X)
    by_name = {(name_of(call), call.place.module): bench for call, bench in zip(calls, each, strict=True)}
    assert by_name["tanh", ""].seeds[0].operands[0].strides == (1, 6)
    trained = [[x.trained for x in by_name["LayerNorm", name].seeds[0].operands[1:]] for name in ("first", "second")]
    assert trained == [[True, True], [False, True]]
    left_out = {name_of(call): call.left_out for call in calls if call.left_out}
    assert left_out == {"dropout": "it draws random numbers", "arange": "it has no tensor operand"}


def test_an_altered_layers_result_reaches_its_readers_with_values_and_strides(benches):
    _, (bench, *_) = benches(Net(), X)
    alterations = (Mutation("argument", draw) for draw in range(6))
    altered = next(x for x in alterations if bench.case(Plan(0, (x,))).overrides == {"negative_slope": 0.5})
    case = bench.case(Plan(0, (altered, NEXT, NEXT)))
    assert name_of(case.seed) == "tanh"
    np.testing.assert_array_equal(case.arrays[0], np.where(X > 0, X, X / 2).T)
    assert case.operands[0].strides == (1, 6)
    past_the_dropout = bench.case(Plan(0, (altered, NEXT, NEXT, NEXT)))
    np.testing.assert_allclose(past_the_dropout.arrays[0], np.tanh(case.arrays[0]), rtol=1e-6)


def test_a_layer_is_replaced_or_inserted_and_the_model_goes_on(benches):
    _, (bench, *_) = benches(nn.Sequential(nn.ReLU(), nn.Sigmoid()), X)
    for kind, read in [("replacement", X), ("insertion", np.maximum(X, 0))]:
        following = bench.case(Plan(0, (Mutation(kind, 1), NEXT)))
        assert following.seed.place.module == "1"
        np.testing.assert_allclose(following.arrays[0], 1 / (1 + np.exp(-read)), rtol=1e-6)


def test_sound_layers_raise_no_alarm_in_any_place(benches):
    _, (bench, *_) = benches(Net(), X)
    plans = [x for x in plans_for(bench.seeds, random.Random(0), of_model=True) if NEXT.kind in str(x)]
    alarms = [attempt(lambda plan=plan: bench.screen.alarm(bench.case(plan), gradients=True)) for plan in plans]
    assert not any(alarms)
    assert alarms.count(None) > len(plans) / 2


def test_how_far_a_nan_spreads_in_a_view_is_no_defect(benches):
    _, (bench,) = benches(nn.Conv2d(3, 3, 7, padding=3, groups=3), np.resize(X, (2, 3, 2, 2)))
    [seed] = bench.seeds
    x, weight, bias = seed.operands
    weight.array[1, 0, 0, 0] = np.nan
    channels_last = replace(x, strides=(12, 1, 6, 3))
    assert bench.screen.alarm(Case(seed, (channels_last, weight, bias)), gradients=False) is None


def test_a_large_call_is_cut_down_with_the_arguments_that_name_its_sizes(benches):
    _, (bench,) = benches(nn.LayerNorm(4096), np.tile(X.ravel()[:16], (16, 256)))
    case = bench.unpacked(bench.packed(bench.case(Plan(0))))
    assert case.arrays[0].shape == (16, 32)
    assert bench.screen.run(case).call.arguments["normalized_shape"] == [32]
    assert not bench.screen.run(case).fails


@pytest.mark.parametrize(
    ("strides", "offset", "expected"),
    [((1, 5), 0, (1, 2)), ((12, 2), 0, (6, 2)), ((9, 1), 0, (4, 1)), ((0, 1), 0, (0, 1)), ((6, 1), 60, (3, 1))],
)
def test_a_view_stays_a_view_of_its_kind_when_it_shrinks(strides, offset, expected):
    smaller = resized(Operand(X, False, strides, offset), (2, 3))
    assert (smaller.strides, smaller.offset > 0) == (expected, offset > 0)
    np.testing.assert_array_equal(smaller.array, X[:2, :3])


def test_an_alarm_keeps_only_what_it_needs(benches):
    _, (bench,) = benches(nn.Tanh(), np.random.default_rng(0).standard_normal((9, 30, 14), np.float32))

    def shows(make):
        [x] = make().operands
        return bool(x.strides and x.strides[0] < x.strides[-1] and (np.abs(x.array) > 50).any())

    large, transposed = Mutation("values", 1), Mutation("view", 0)
    plan = Plan(0, (Mutation("ordinary", 0), Mutation("dtype", 0), large, Mutation("values", 0), transposed))
    assert shows(lambda: bench.case(plan))
    plan = undone(plan, bench.case, shows)
    assert plan.mutations == (large, transposed)
    case, needs = needs_of(bench.case(plan), shows)
    assert needs == ["a view", "large values"]
    forms = []
    smallest(case, shows, forms.append)
    [x] = forms[-1].arrays
    assert x.size <= 27 and shows(lambda: forms[-1])
    np.testing.assert_array_equal(x, x.astype(float).round(3).astype(np.float32))
    assert np.unique(x).size == x.size and x.all()


def test_a_view_that_came_with_the_seed_goes_if_it_is_not_needed(benches):
    _, (bench,) = benches(nn.Tanh(), X)
    [seed] = bench.seeds
    case, needs = needs_of(Case(seed, (replace(seed.operands[0], strides=(1, 5)),)), lambda make: True)
    assert (case.operands[0].strides, needs) == (None, [])
