"""What was released keeps working. The JSON files here were written by that release, and never change."""

import importlib
import inspect
import json
import sys
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from typer.main import get_group

import onnxdiff
import onnxdiff.testing
from onnxdiff.cli import app
from onnxdiff.report.json_schema import schema_text
from onnxdiff.report.page import render
from onnxdiff.report.reading import read_report

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())


def surface():
    """The public names with their parameters, and each command's flags."""
    names = {name: getattr(onnxdiff, name) for name in onnxdiff.__all__ if name != "OnnxdiffError"}
    names["assert_match"] = onnxdiff.testing.assert_match
    for name in ["Compiler", "Example", "Operation", "Setting", "Statistics", "Traits"]:
        names[name] = getattr(importlib.import_module("onnxdiff.converter"), name)

    def shown(each):
        default = "" if each.default is each.empty else f"={each.default!r}"
        return f"{'*' * (each.kind is each.KEYWORD_ONLY)}{each.name}{default}"

    found = {name: [*map(shown, inspect.signature(item).parameters.values())] for name, item in names.items()}
    for name, command in get_group(app).commands.items():
        flags = (each for each in command.params if each.opts[0].startswith("--"))
        found[f"onnxdiff {name}"] = [f"*{x.opts[0]}{'...' if x.multiple else '' if x.is_flag else '='}" for x in flags]
    return found


@pytest.mark.parametrize("name", RELEASED)
def test_each_argument_and_flag_is_still_there(name):
    old, new = RELEASED[name], surface()[name]
    positional = [each for each in old if not each.startswith("*")]
    assert new[: len(positional)] == positional and set(old) <= set(new)
    assert all("=" in each or "--" in each for each in set(new) - set(old)), "a new argument needs a default"


def test_an_old_report_opens_whole_and_fits_the_schema():
    old, report = json.loads((HERE / "report.json").read_text()), read_report(HERE / "report.json")

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    assert holds(json.loads(report.to_json()), old)
    assert "negative_slope=0.1" in render(report) and asdict(report.findings[0])["cause"]
    jsonschema.validate(old, json.loads(schema_text()))


def test_the_schema_is_where_it_was_and_up_to_date():
    assert files("onnxdiff").joinpath("report/schema.json").read_text() == schema_text()


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Installs the toy framework, as pip would."""
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onnxdiff.converters]\ntoy = toy:converter\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(HERE)
    yield importlib.import_module("toy")
    del sys.modules["toy"]


def test_a_converter_of_the_required_core_alone_works(toy):
    x = np.random.default_rng(0).standard_normal((4, 8), "float32")
    assert onnxdiff.compare(toy.Model(0.1), toy.Model(0.1), x).verdict == "match"
    [finding] = onnxdiff.compare(toy.Model(0.01), toy.Model(0.1), x).findings
    assert finding.verified and "slope=0.1" in finding.fix
    assert onnxdiff.compare(toy.Model(0.1), toy.Model(0.1), x, backward=True).verdict == "inconclusive"


def test_the_converter_module_has_all_that_the_bundled_converters_import():
    module = importlib.import_module("onnxdiff.converter")
    assert all(hasattr(module, name) for name in module.__all__) and "Converter" in module.__all__
    assert callable(onnxdiff.capture)
