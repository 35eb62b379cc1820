"""Weights that are scaled, masked or overwritten before their product. A square one's shape hides its layout."""

import numpy as np
import paddle
import pytest
from expectations import TOKENS, assert_match, compare, only_finding
from kits import PADDLE, TORCH, weight

import onnxdiff


def overwritten(kit, parameter, values):
    with kit.ops.no_grad():
        parameter.set_value(values) if kit.is_paddle else parameter.copy_(values)
    return parameter


def low_rank(kit, s, k):
    return s.w + (s.down @ s.up if kit.is_paddle else s.up @ s.down) * k


def standardised(kit, s, k):
    return (s.w - s.w.mean(0 if kit.is_paddle else 1, keepdim=True)) * k


FORMS = {
    "scaled": lambda kit, s, k: s.w * k,
    "masked": lambda kit, s, k: s.w * s.mask * k,
    "quantised": lambda kit, s, k: kit.ops.round(s.w * 16) * k,
    "standardised": standardised,
    "low rank": low_rank,
    "overwritten": lambda kit, s, k: overwritten(kit, s.w, (s.w * k).detach()),
}


def model(kit, form, rows=8, k=0.5, seed="", *, converted=True):
    shapes = {"w": (rows, 8), "mask": (rows, 8), "down": (2, 8), "up": (rows, 2)}
    parts = {name: weight(name + seed, *shape) for name, shape in shapes.items()}
    parts = {name: x.T.copy() if kit.is_paddle and (converted or name != "w") else x for name, x in parts.items()}
    return kit.block(lambda s, x: kit.F.linear(x, FORMS[form](kit, s, k)).tanh(), **parts)


@pytest.mark.parametrize("rows", [8, 5])
@pytest.mark.parametrize("form", FORMS)
def test_a_right_port_matches_as_it_is_and_with_synced_weights(form, rows):
    assert_match(compare(lambda kit: model(kit, form, rows), TOKENS))
    assert_match(compare(lambda kit: model(kit, form, rows, seed=str(kit.is_paddle)), TOKENS, sync_weights=True))


@pytest.mark.parametrize("form", FORMS)
def test_another_factor_is_the_only_finding(form):
    report = compare(lambda kit: model(kit, form, k=0.05 if kit.is_paddle else 0.5), TOKENS)
    assert "0.05" in only_finding(report).message


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_that_was_not_transposed_is_found(form):
    report = compare(lambda kit: model(kit, form, converted=False), TOKENS)
    assert "transposed" in only_finding(report, "weights").message


def test_a_port_may_keep_the_layout_and_transpose_the_result():
    port = PADDLE.block(lambda s, x: paddle.matmul(x, (s.w * 0.5).T).tanh(), w=weight("other", 8, 8))
    reference = TORCH.block(lambda s, x: TORCH.F.linear(x, s.w * 0.5).tanh(), w=weight("w", 8, 8))
    assert_match(onnxdiff.compare(port, reference, TOKENS, sync_weights=True, backward=True))


def test_the_saved_weight_is_transposed(tmp_path):
    port, reference = (
        kit.block(lambda s, x, kit=kit: kit.F.linear(x, s.w * 0.5), w=weight(name, 8, 8))
        for kit, name in ((PADDLE, "other"), (TORCH, "w"))
    )
    file = tmp_path / "port.pdparams"
    assert_match(onnxdiff.compare(port, reference, TOKENS, sync_weights=True, save_weights=file, backward=True))
    assert np.array_equal(paddle.load(str(file))["w"].numpy(), weight("w", 8, 8).T)


@pytest.mark.parametrize("factor", [0.5, 0.4])
def test_a_weight_that_is_overwritten_after_its_use_is_compared_in_its_layout(factor):
    def build(kit):
        def run(s, x):
            result = s.layer(x)
            overwritten(kit, s.layer.weight, s.layer.weight * (factor if kit.is_paddle else 0.5))
            return result

        return kit.block(run, layer=kit.linear(weight("w", 8, 8)))

    report = compare(build, TOKENS)
    assert [finding.phase for finding in report.findings] == ["state"] * (factor != 0.5), str(report)
