import os

import torch

from onnxdiff.core.fragment import Fragment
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
