from functools import partial

import pytest

from onnxdiff.recording import export


@pytest.fixture
def no_export(monkeypatch):
    """For tests that read no fragment. Exporting would be most of their time."""
    monkeypatch.setattr(export, "_export", lambda _, examples: dict.fromkeys(examples, "it was not exported"))


@pytest.fixture
def set_precision(request):
    """Sets a backend's `fp32_precision` for one test. `monkeypatch` cannot undo that, since it is no real attribute."""

    def change(backend, precision):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = precision

    return change
