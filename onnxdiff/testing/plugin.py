"""The pytest plugin: each entry of a `*.onnxdiff.toml` file is a test."""

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("onnxdiff").addoption(
        "--onnxdiff-update-references",
        action="store_true",
        help="Write the reference of each [[check]] in the onnxdiff suites, instead of comparing with it.",
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.endswith(".onnxdiff.toml"):
        return None
    from onnxdiff.testing.items import SuiteFile

    return SuiteFile.from_parent(parent, path=file_path)
