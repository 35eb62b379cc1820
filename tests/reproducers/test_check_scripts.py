import paddle.nn.functional as P
import pytest
import torch.nn.functional as T

import onnxdiff


@pytest.fixture(scope="module")
def kernels(written, models, x):
    branches = {"clamp": [lambda x: P.log_softmax(x * 60, 1)] * 2, "gradient": [lambda x: P.group_norm(x, 2)] * 2}
    return written(onnxdiff.check, models(branches)[0], x, backward=True, fresh=True)


def test_a_kernel_is_held_against_float64(kernels):
    old, new = "paddle.nn.functional.log_softmax(x, axis=1, dtype=None)", "x - x.logsumexp(1, keepdim=True)"
    assert (kernels["clamp"].status(), kernels["clamp"].status(old, new)) == (1, 0)
    assert "import torch" not in kernels["clamp"].text


def test_a_gradient_is_held_against_differences(kernels):
    script = kernels["gradient"]
    normalised = "(g - g.mean(1, keepdim=True)) / (g.var(1, unbiased=False, keepdim=True) + 1e-5).sqrt()"
    written_out = f"(lambda x, **_: (lambda g: {normalised})(x.reshape([4, -1])).reshape(x.shape))"
    assert (script.status(), script.status("paddle.nn.functional.group_norm", written_out)) == (1, 0)
    assert "gives a wrong gradient" in (script.folder / "bug_report.md").read_text(encoding="utf-8")


def test_an_exporter_script_makes_the_export_itself(written, models, x):
    model = models({"pool": [lambda x: T.avg_pool2d(x, 2, divisor_override=3)] * 2})[1]
    script = written(onnxdiff.check, model, x)["pool"]
    assert script.status("divisor_override=3", "divisor_override=None") == 0
    assert "AveragePool" in (script.folder / "bug_report.md").read_text(encoding="utf-8")
