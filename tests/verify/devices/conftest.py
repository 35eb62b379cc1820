import pytest

from onnxdiff.recording import export


@pytest.fixture
def no_export(monkeypatch):
    """For tests that read no fragment. Exporting would be most of their time."""
    monkeypatch.setattr(export, "_export", lambda _, examples, *rest: dict.fromkeys(examples, "it was not exported"))
