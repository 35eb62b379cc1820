import sys

import pytest
import torch

from onnxdiff.core.registry import converter_for, converter_names, load_converter
from onnxdiff.errors import OnnxdiffError


def test_finds_the_converter_of_a_model():
    assert {"paddle", "torch"} <= set(converter_names())
    assert converter_for(torch.nn.ReLU()) is load_converter("torch")


def test_refuses_what_is_no_model_without_importing_a_framework(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    with pytest.raises(OnnxdiffError, match="type str is not a model"):
        converter_for("model")


def test_a_missing_framework_names_its_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("onnxdiff_torch")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(OnnxdiffError, match=r"torch is not installed.*\[torch\]"):
        load_converter("torch")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(OnnxdiffError, match="paddle, torch"):
        load_converter("abacus")
