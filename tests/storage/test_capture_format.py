import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.inputs import Inputs
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.capture_side import StoredSide, check_comparable, check_inputs, inputs_of
from onnxdiff.storage.reading import read_capture

# Every later release must open this folder. Never write it again: add one for each new format.
FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "capture")


def forge(folder, name, data):
    """Change a file and its checksum, as a faulty writer would."""
    (folder / name).write_bytes(data)
    if name != "capture.json":
        header = json.loads((folder / "capture.json").read_bytes())
        header["files"][name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        (folder / "capture.json").write_text(json.dumps(header))


def edit(folder, name, path, value):
    root = inner = json.loads((folder / name).read_bytes())
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    forge(folder, name, json.dumps(root).encode())


@pytest.mark.parametrize("kept", [True, False], ids=["format 1", "just written"])
def test_a_capture_reads_back_as_it_was(kept, sample, write_sample, tmp_path):
    capture, audits, inputs = sample
    stored = read_capture(FORMAT_1 if kept else write_sample(tmp_path / "new"))

    def comparable(capture):
        calls = [replace(call, fragment=call.fragment and call.fragment.op_types) for call in capture.calls]
        return [
            calls,
            capture.values,
            capture.inputs,
            capture.outputs,
            capture.readouts,
            capture.remarks,
            capture.state,
        ]

    assert comparable(stored.capture) == comparable(capture)
    assert [audit.result for audit in stored.audits] == [audit.result for audit in audits]
    assert all(same_bits(stored.capture.tensors[name], array) for name, array in capture.tensors.items())
    assert inputs_of(stored).map_arrays(np.ndarray.tolist) == inputs.map_arrays(np.ndarray.tolist)


def test_the_safetensors_library_reads_the_tensors(sample, write_sample, tmp_path):
    with safetensors.safe_open(write_sample(tmp_path / "new") / "tensors.safetensors", "numpy") as file:
        assert np.array_equal(file.get_tensor("value/层.weight"), sample[0].tensors["层.weight"])
        assert file.get_tensor("value/turn").tolist() == [1, -2]


def test_unknown_fields_are_ignored(folder):
    edit(folder, "run.json", ["calls", 0, "later"], {"a": 1})
    edit(folder, "capture.json", ["later"], [])
    assert len(read_capture(folder).capture.calls) == 4


@pytest.mark.parametrize("name", ["run.json", "tensors.safetensors", "fragments/0.onnx"])
def test_damage_is_refused_with_the_reason(folder, name):
    path, data = folder / name, (folder / name).read_bytes()
    for damaged, reason in [(data[:-1], "truncated"), (data[:-1] + b"\x7f", "altered")]:
        path.write_bytes(damaged)
        with pytest.raises(OnnxdiffError, match=f"{name} was {reason}"):
            read_capture(folder)
    path.unlink()
    with pytest.raises(OnnxdiffError, match=f"{name} is missing"):
        read_capture(folder)
    path.symlink_to(FORMAT_1 / name)
    with pytest.raises(OnnxdiffError, match="symbolic link"):
        read_capture(folder)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(OnnxdiffError, match="not a regular file"):
        read_capture(folder)


@pytest.mark.parametrize(
    ("name", "path", "value", "reason"),
    [
        ("capture.json", ["format"], 2, "format 2.*Upgrade"),
        ("run.json", ["calls", 0, "fragment"], "../0.onnx", "not a plain name"),
        ("run.json", ["calls", 0, "inputs", 0], "%2", "nothing before it gives"),
        ("run.json", ["calls", 1, "outputs", 0], "%0", "not a new result"),
        ("run.json", ["values", "%0", "shape"], [4], "does not hold the value %0"),
        ("run.json", ["values", "%0", "shape"], [0, 2**40], "the limit is"),
        ("run.json", ["values", "%0", "dtype"], "object", "unknown dtype"),
        ("run.json", ["args", 1], json.loads("[" * 40 + "]" * 40), "nesting"),
    ],
)
def test_a_malformed_capture_is_refused(folder, name, path, value, reason):
    edit(folder, name, path, value)
    with pytest.raises(OnnxdiffError, match=reason):
        read_capture(folder)


def test_a_fragment_reads_no_other_file(folder):
    model = onnx.load(folder / "fragments/0.onnx")
    tensor = model.graph.initializer.add(name="c", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="run.json")
    forge(folder, "fragments/0.onnx", model.SerializeToString())
    with pytest.raises(OnnxdiffError, match="data in another file"):
        read_capture(folder)


def test_a_fragment_that_does_not_fit_is_not_judged(folder, compared):
    edit(folder, "run.json", ["calls", 1, "fragment"], "fragments/0.onnx")
    assert compared(StoredSide(read_capture(folder)), StoredSide(read_capture(FORMAT_1))).coverage.not_judged == 1


def _paths(item, path=()):
    children = item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ()
    return [found for key, child in children for found in [(*path, key), *_paths(child, (*path, key))]]


_WORDS = ["", "%0", "%1", "%2", "input:0", "turn", "half", "parameter", "result", "kernel", "precision", "exporter"]
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.sampled_from([*_WORDS, "fragments/2.onnx"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["tensor", "dict", "0"]), inner),
    max_leaves=3,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_fuzzed_capture_is_refused_or_compared(data, tmp_path_factory, compared):
    folder = shutil.copytree(FORMAT_1, tmp_path_factory.getbasetemp() / "fuzzed", dirs_exist_ok=True)
    names = ["run.json"] * 4 + ["capture.json", "tensors.safetensors", "fragments/0.onnx", "fragments/2.onnx"]
    name = data.draw(st.sampled_from(names))
    content = bytearray((folder / name).read_bytes())
    if name.endswith(".json"):
        edit(folder, name, data.draw(st.sampled_from(_paths(json.loads(content)))), data.draw(_JSON))
    else:
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
        forge(folder, name, content)
    try:
        sides = StoredSide(read_capture(folder)), StoredSide(read_capture(FORMAT_1))
    except OnnxdiffError as error:
        assert str(error).startswith("Cannot read the capture")
    else:
        assert str(compared(*data.draw(st.permutations(sides))))


def test_only_a_capture_is_replaced(folder, write_sample, tmp_path):
    before = read_capture(folder).capture.tensors["%0"]
    assert read_capture(write_sample(folder, step=3)).options.step == 3
    assert before[0, 0] == 22
    for other in (folder, tmp_path):
        (other / "notes.txt").write_text("mine")
        with pytest.raises(OnnxdiffError, match="would delete"):
            write_sample(other)
        assert (other / "notes.txt").read_text() == "mine"


def test_a_failed_write_leaves_the_old_capture(folder, sample, write_sample, monkeypatch):
    with pytest.raises(KeyError):
        write_sample(folder, replace(sample[0], tensors={}), step=3)
    usage = shutil.disk_usage(folder)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OnnxdiffError, match="MiB free"):
        write_sample(folder, step=3)
    assert read_capture(folder).options.step is None
    assert list(folder.parent.iterdir()) == [folder]


def test_captures_of_other_inputs_or_modes_are_refused(sample, write_sample, tmp_path):
    capture, _, inputs = sample
    kept = read_capture(FORMAT_1)
    check_comparable(kept, read_capture(write_sample(tmp_path / "same")))
    check_inputs(kept, inputs.map_arrays(lambda array: array.astype(np.float64)))
    for change, reason in [
        ({"capture": replace(capture, tensors={**capture.tensors, "input:0": -inputs.args[0]})}, "values of input 0"),
        ({"inputs": Inputs((inputs.args[0], 2), inputs.kwargs)}, "input 1 is 0.5 in one and 2"),
        ({"train": True}, "train mode"),
    ]:
        with pytest.raises(OnnxdiffError, match=reason):
            check_comparable(kept, read_capture(write_sample(tmp_path / "other", **change)))


def test_an_argument_that_cannot_be_stored_is_not_made_up(sample, write_sample, tmp_path):
    stored = read_capture(write_sample(tmp_path / "new", inputs=replace(sample[2], args=(sample[2].args[0], object()))))
    with pytest.raises(OnnxdiffError, match="of type object"):
        inputs_of(stored)


def test_a_capture_takes_no_weights(compared):
    side = StoredSide(read_capture(FORMAT_1))
    with pytest.raises(OnnxdiffError, match="put the capture second"):
        compared(side, side, sync_weights=True)
