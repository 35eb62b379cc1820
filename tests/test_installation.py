"""What `make gpu` installs where, with a stand-in for Python that only logs its arguments."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomlkit.parse((ROOT / "pyproject.toml").read_text()).unwrap()["project"]
EXTRAS = PROJECT["optional-dependencies"]
PYTHON = """#!/bin/sh
case "$2" in
    venv) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && touch "$3/bin/pip" ;;
    pip) shift 3; echo "$@" >> "${0%/bin/python}/log" ;;
esac
"""


@pytest.fixture
def make_gpu(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    command = ["make", "gpu", "PYTHON=./python"]
    return lambda *more: subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True)


def packages(log):
    words = [word for word in shlex.split(log) if not word.startswith(("-", "file:"))]
    return {Requirement(each).name for word in words for each in (EXTRAS[word[2:-1]] if word[0] == "." else [word])}


def test_no_environment_gets_two_sets_of_nvidias_libraries_or_two_builds_of_a_module(make_gpu, tmp_path):
    done = make_gpu("PADDLE_INDEX=file:index")
    assert done.returncode == 0 and "--python-a .venv-paddle" in done.stdout, done.stderr
    torch, paddle = ((tmp_path / f".venv-{name}/log").read_text() for name in ("torch", "paddle"))
    builds = {"torch", "paddlepaddle", "paddlepaddle-gpu", "onnxruntime", "onnxruntime-gpu"}
    assert packages(torch) & builds == {"torch", "paddlepaddle", "onnxruntime-gpu"}
    assert packages(paddle) & builds == {"paddlepaddle-gpu", "onnxruntime"}
    assert "--index-url file:index" in paddle and "index" not in torch


def test_without_paddles_index_nothing_is_set_up(make_gpu, tmp_path):
    done = make_gpu()
    assert done.returncode and "PADDLE_INDEX=URL" in done.stderr and not [*tmp_path.glob(".venv*")]


def test_each_library_has_one_floor_and_the_docs_name_it():
    """A floor is a claim that this release has run, and docs/measurements.md says how."""
    page = (ROOT / "docs/measurements.md").read_text(encoding="utf-8")
    listed = [*PROJECT["dependencies"], *(each for name in EXTRAS.keys() - {"dev"} for each in EXTRAS[name])]
    for each in map(Requirement, listed):
        if each.name not in ("onnxdiff", "setuptools"):
            [floor] = [clause.version for clause in each.specifier if clause.operator == ">="]
            assert f"{each.name.removesuffix('-gpu')} {floor}" in page
