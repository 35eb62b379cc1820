import pytest
import torch

from onnxdiff.recording.recording import record
from onnxdiff_torch.adapter import TorchConverter


class NotExporting(TorchConverter):
    """The real converter less its exporter, which is slow and has tests of its own."""

    def export(self, examples):
        return ["not exported"] * len(examples)


class Function(torch.nn.Module):
    def __init__(self, body, attributes):
        super().__init__()
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


@pytest.fixture
def layer():
    """Makes a layer of a function that takes the layer first."""
    return lambda body, **attributes: Function(body, attributes)


@pytest.fixture
def x():
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(model, *args, train=False, converter=None, **kwargs):
        converter = converter or NotExporting()
        with converter.prepare(), converter.running(model, train=train, device=None) as device:
            return record(converter, model, args, kwargs, device=device, folder=tmp_path)

    return run
