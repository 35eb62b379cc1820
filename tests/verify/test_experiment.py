"""Experiments, fresh values and the check of the matcher's coverage."""

import ast
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kits import TORCH, weight
from matching import matched

import onnxdiff
from onnxdiff.core.claims import Unknown
from onnxdiff.core.draws import is_mask
from onnxdiff.core.regions import Subgraph
from onnxdiff.errors import Crashed
from onnxdiff.verify.changes import OtherArguments, OtherResults, OtherValues, SameWeights
from onnxdiff.verify.coverage import uncovered
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.model_pair import ModelPair

X = weight("rows", 8, 6, scale=1)


def block(run, **parts):
    return TORCH.block(run, **parts)


def leaky(slope):
    return block(lambda s, x: TORCH.F.leaky_relu(x, slope))


def test_each_kind_of_change_can_remove_a_difference():
    with matched(leaky(0.1), leaky(0.2), X) as models:
        plain, region = Experiment(models), models.regions[-1]
        call = region.a.calls[0].index
        changes = [
            OtherArguments("a", call, {"negative_slope": 0.2}),
            OtherResults("a", call, lambda operands: [np.maximum(operands[0], 0.2 * operands[0])]),
            OtherValues({region.sources[0]: np.abs(X)}),
        ]
        assert not plain.compare(region).agrees
        assert [plain.changed(change).compare(region).agrees for change in changes] == [True] * 3
        assert (
            not plain.changed(changes[0], replace(changes[0], arguments={"negative_slope": 0.3})).compare(region).agrees
        )


def test_a_takes_the_other_weights_only_when_asked():
    with matched(TORCH.linear(weight("a", 3, 6)), TORCH.linear(weight("b", 3, 6)), X) as models:
        plain, region = Experiment(models), models.regions[-1]
        assert (plain.compare(region).agrees, plain.changed(SameWeights()).compare(region).agrees) == (False, True)


def test_a_failure_is_unknown_and_never_true():
    def crash():
        raise Crashed("a segmentation fault")

    failed = attempt(crash)
    assert isinstance(failed, Unknown) and failed == Failed("a segmentation fault", crashed=True) and not failed
    with pytest.raises(ZeroDivisionError):
        attempt(lambda: 1 / 0)


def test_only_the_experiment_catches_a_failure():
    root = Path(onnxdiff.__file__).parent
    catching = []
    for path in [*root.glob("verify/**/*.py"), *root.glob("diagnose/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            caught = node.type if isinstance(node, ast.ExceptHandler) else getattr(node, "context_expr", None)
            if caught and "NotEvaluable" in ast.unparse(caught):
                catching.append(path.name)
    assert catching == ["experiment.py"]


def test_rows_that_a_condition_picks_get_fresh_values():
    model = block(lambda s, x: x[x[:, 0] > 0].tanh())
    with matched(model, model, X) as models:
        fresh, last = FreshExperiments(Experiment(models)), models.regions[-1]
        assert all(each.varies([last]) for each in fresh.experiments) and not fresh.plain.varies([last])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1, 1], True),
        ([0.0, -1e4, -1e4], True),
        ([0.3, -np.inf, -1e9], True),
        ([3, 30522, 1012], False),
        (np.linspace(-32768, 32767, 50), False),
        ([0.0, 0.0], False),
    ],
)
def test_large_data_is_no_mask(values, expected):
    assert is_mask(np.array(values)) is expected


def test_a_result_whose_size_follows_the_data_is_compared_at_its_new_size():
    model = block(lambda s, x: x[x > 0])
    with matched(model, model, X) as models:
        region = models.regions[-1]
        fewer = {index: np.zeros_like(X, bool) for index in region.sources if not models.regions[index].is_input}
        fewer[max(fewer)][0] = True
        outcome = Experiment(models).changed(OtherValues(fewer)).compare(region)
        assert outcome.agrees and outcome.shapes == ((6,), (6,))


def test_regions_that_leave_calls_out_prove_nothing():
    model = block(lambda s, x: x.sin().exp())
    with matched(model, model, X) as models:
        *earlier, last = models.regions
        broken = [earlier, [*earlier, replace(last, a=Subgraph(last.a.output, last.a.calls, {}))]]
        assert not list(uncovered(models))
        for regions in broken:
            [claim] = uncovered(ModelPair(models.sides, models.graphs, regions, (), models.outputs))
            assert isinstance(claim.status, Unknown)
