import ast

import numpy as np
import paddle
import paddle.nn.functional as P
import pytest
import torch
import torch.nn.functional as T

import onnxdiff

ODD_NAME = '层 """\nraise SystemExit(7)  # $data {x}\\'
STEEPNESS = 2


def steep(array):
    return np.arctan(STEEPNESS * array)


class PaddleSquash(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return paddle.to_tensor(steep(x.numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad


class TorchSquash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(np.arctan(3 * x.numpy()))


def layers(a, b, change):
    a.weight.set_value(change(b.weight.detach().numpy().copy()))
    a.bias.set_value(b.bias.detach().numpy())
    return a, b


def one_element(weight):
    weight[5, 6, 1, 1] += 0.004
    return weight


@pytest.fixture(scope="module")
def scripts(written, models, x):
    torch.manual_seed(0)
    branches = {
        "pool": (lambda x: P.avg_pool2d(x, 3, 1, 1), lambda x: T.avg_pool2d(x, 3, 1, 1)),
        "element": layers(paddle.nn.Conv2D(8, 8, 3), torch.nn.Conv2d(8, 8, 3), one_element),
        ODD_NAME: layers(paddle.nn.Linear(6, 6), torch.nn.Linear(6, 6), lambda weight: weight),
        "shuffle": (
            lambda x: x.reshape([2, 4, 2, 6, 6]).transpose([0, 2, 1, 3, 4]).reshape([2, 8, 6, 6]),
            lambda x: x.view(2, 2, 4, 6, 6).transpose(1, 2).reshape(2, 8, 6, 6),
        ),
        "mask": (
            lambda x: P.softmax(x + ((x > 1).cast("float32") - 1) * 1e9),
            lambda x: T.softmax(x + torch.zeros(x.shape).masked_fill(x > 1, -torch.inf), -1),
        ),
        "order": (lambda x: P.relu(x).cos().erf(), lambda x: T.relu(x.cos()).erf()),
        "kernel": (lambda x: P.log_softmax(x * 60, 1), lambda x: T.log_softmax(x * 60, 1)),
        "custom": (lambda x: PaddleSquash.apply(x), lambda x: TorchSquash.apply(x)),
        "numpy": (lambda x: paddle.to_tensor(np.sin(x.numpy())), torch.cos),
        "hidden": (lambda x: paddle.to_tensor(np.exp(x.numpy())), lambda x: torch.from_numpy(np.exp2(x.numpy()))),
        "nan": (lambda x: paddle.acos(x), torch.atan),
    }
    return written(onnxdiff.compare, *models(branches), x)


@pytest.mark.parametrize("name", ["pool", "element", ODD_NAME, "shuffle", "mask"])
def test_a_script_exits_with_1_until_its_repair_is_made(scripts, name):
    assert (scripts[name].status(), scripts[name].status_when_mended()) == (1, 0)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("kernel", "paddle.nn.functional.log_softmax(x, axis=1, dtype=None)", "x - x.logsumexp(1, keepdim=True)"),
        ("custom", "STEEPNESS = 2", "STEEPNESS = 3"),
        ("numpy", "torch.cos(", "torch.sin("),
        ("nan", "acos(", "atan("),
    ],
)
def test_a_script_exits_with_0_after_a_repair_by_hand(scripts, name, old, new):
    assert (scripts[name].status(), scripts[name].status(old, new)) == (1, 0)


@pytest.mark.parametrize("name", ["pool", "element", "shuffle", "kernel", "numpy"])
def test_the_data_is_a_small_part_of_the_real_input(scripts, x, name):
    kept = scripts[name].data["x"]
    assert kept.size <= x.size / 8
    assert np.isin(kept, x * 60 if name == "kernel" else x).all()


def test_a_call_that_has_moved_is_shown_with_what_it_has_passed(scripts):
    text = scripts["order"].text
    assert (text.count(".relu("), text.count(".cos("), text.count(".erf(")) == (2, 2, 0)


def test_only_numpy_and_the_frameworks_are_imported(scripts):
    nodes = [node for file in scripts.folder.glob("*/*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert plain == {"sys", "numpy", "paddle", "torch"}
    assert {node.module for node in nodes if isinstance(node, ast.ImportFrom)} == {"pathlib"}


def test_both_results_are_printed(scripts, capsys):
    scripts["pool"].status()
    first, second = capsys.readouterr().out.split("b: torch")
    assert first.startswith("a: Paddle") and "[[" in first and "[[" in second


def test_a_users_name_stays_in_comments(scripts):
    text = scripts[ODD_NAME].text
    assert "层" in text
    assert "SystemExit" not in ast.unparse(ast.parse(text))


def test_only_a_kernel_finding_has_a_bug_report(scripts):
    (file,) = scripts.folder.glob("*/bug_report.md")
    assert file.parent == scripts["kernel"].folder
    text = file.read_text(encoding="utf-8")
    assert text.startswith("# `paddle.nn.functional.log_softmax` gives a wrong result")
    assert "Expected: torch. Actual: Paddle." in text and "| -64 |" in text
    assert paddle.__version__ in text and torch.__version__ in text


def test_a_finding_that_cannot_be_written_out_has_a_note(scripts):
    folder = scripts["hidden"].folder
    (note,) = [note for note in scripts.report.notes if "reproducer" in note.message]
    assert note.message.startswith(f"Finding {folder.name} has no reproducer: NumPy")
    assert not folder.exists()
