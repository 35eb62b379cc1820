import os
from unittest.mock import Mock

import pytest
import torch

from onnxdiff.core.fragment import Fragment
from onnxdiff.errors import ExportFailure
from onnxdiff.recording.cache import FragmentCache
from onnxdiff_torch.adapter import TorchConverter


def test_keeps_fragments_and_refusals(tmp_path):
    cache = FragmentCache(tmp_path)
    cache.put("a", Fragment(b"bytes"))
    cache.put("b", "refused")
    assert [cache.get(key) for key in "abc"] == [Fragment(b"bytes"), "refused", None]


def test_a_damaged_entry_is_a_miss(tmp_path):
    cache = FragmentCache(tmp_path)
    cache.put("a", Fragment(b"bytes"))
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-1])
    assert cache.get("a") is None


def test_the_entry_used_longest_ago_goes_first(tmp_path):
    cache = FragmentCache(tmp_path, limit=25_000)
    for second, key in enumerate("abc"):
        cache.put(key, Fragment(bytes(10_000)))
        os.utime(tmp_path / key, (second, second))
    cache.get("a")
    cache.trim()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]


def test_a_folder_that_cannot_be_made_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = FragmentCache(tmp_path / "file" / "cache")
    cache.put("a", "refused")
    cache.trim()
    assert cache.get("a") is None


def test_distinct_calls_are_exported_in_one_batch_and_only_once(run, layer, x):
    batches = []

    class Counting(TorchConverter):
        def export(self, examples):
            batches.append([example.operation.name for example in examples])
            return ["refused"] * len(examples)

    model = layer(lambda _, x: torch.sin(torch.sin(x)) * 2 * 2 * 2.0)
    for operand in (x, x + 1, x[:2]):
        assert {call.opaque_reason for call in run(model, operand, converter=Counting()).capture.calls} == {"refused"}
    assert batches == [["torch.sin", "torch.Tensor.mul", "torch.Tensor.mul"]] * 2


@pytest.mark.parametrize("error", [ImportError("no onnxscript"), AttributeError("another version")])
def test_an_exporter_that_failed_once_is_asked_again(run, layer, x, monkeypatch, error):
    model = layer(lambda _, x: torch.cos(x))
    with monkeypatch.context() as broken:
        broken.setattr(torch.onnx, "export", Mock(side_effect=error))
        assert str(error) in run(model, x, converter=TorchConverter()).capture.calls[0].opaque_reason
    assert run(model, x, converter=TorchConverter()).capture.calls[0].fragment is not None


@pytest.mark.parametrize(("error", "asked"), [(ValueError(), 1), (OSError(), 2)])
def test_beside_an_export_that_works_only_a_lasting_failure_is_kept(run, layer, x, error, asked):
    names = []

    class Failing(TorchConverter):
        def export(self, examples):
            names.extend(example.operation.name for example in examples)
            outcomes = zip(examples, super().export(examples), strict=True)
            return [ExportFailure("no", error) if each.operation.name == "torch.sin" else y for each, y in outcomes]

    for _ in range(2):
        run(layer(lambda _, x: torch.sin(torch.cos(x))), x, converter=Failing())
    assert names.count("torch.sin") == asked
