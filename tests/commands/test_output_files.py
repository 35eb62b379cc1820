"""No output replaces what the run reads, and none is left half written."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import onnxdiff
from onnxdiff.cli import app
from onnxdiff.core.files import replacing, write_text

X = np.ones((2, 4), "float32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def linear():
    return torch.nn.Linear(4, 4)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("given", "output"),
    [
        ("hf", "hf/model.safetensors"),
        ("hf", "link/model.safetensors"),
        ("hf", "hf/config.json"),
        ("link", "hard.safetensors"),
        ("shards", "shards/part.safetensors"),
        ("shards", "shards/model.safetensors.index.json"),
        ("shards/model.safetensors.index.json", "shards/../shards/part.safetensors"),
    ],
)
def test_no_part_of_a_checkpoint_is_overwritten(given, output):
    state = linear().state_dict()
    for file in ("hf/model.safetensors", "shards/part.safetensors"):
        Path(file).parent.mkdir()
        save_file(state, file)
    Path("hf/config.json").write_text("{}")
    index = {"weight_map": dict.fromkeys(state, "part.safetensors")}
    Path("shards/model.safetensors.index.json").write_text(json.dumps(index))
    Path("link").symlink_to("hf")
    Path("hard.safetensors").hardlink_to("hf/model.safetensors")
    before = contents()
    with pytest.raises(onnxdiff.OnnxdiffError, match="would overwrite"):
        onnxdiff.compare(linear(), linear(), X, weights_b=given, sync_weights=True, save_weights=output)
    assert contents() == before


@pytest.mark.parametrize(
    ("file", "option"),
    [("out/a.onnx.data", "save_onnx"), ("out/1/data.npz", "reproducers")],
)
def test_an_input_inside_a_folder_of_outputs_is_kept(file, option):
    Path(file).parent.mkdir(parents=True)
    torch.save(linear().state_dict(), file)
    with pytest.raises(onnxdiff.OnnxdiffError, match="would overwrite"):
        onnxdiff.compare(linear(), linear(), X, weights_b=file, **{option: "out"})


def test_a_capture_does_not_replace_the_input_that_it_reads():
    onnxdiff.capture(linear(), X, "golden")
    Path("net.py").touch()
    done = CliRunner().invoke(app, ["capture", "net.py", "--input", "golden/tensors.safetensors", "--output", "golden"])
    assert done.exit_code == 2 and "would overwrite" in done.output


@pytest.mark.parametrize("reading", ["open('w.safetensors', 'rb').close()", "load_file('w.safetensors')"])
def test_a_file_that_the_model_reads_itself_is_kept(reading):
    save_file(linear().state_dict(), "w.safetensors")
    source = f"import torch\nfrom safetensors.torch import load_file\n{reading}\nbuild = lambda: torch.nn.Linear(4, 4)"
    Path("net.py").write_text(source)
    before = Path("w.safetensors").read_bytes()
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"The model reads w\.safetensors"):
        onnxdiff.compare(linear(), "net.py", X, sync_weights=True, save_weights="w.safetensors")
    assert Path("w.safetensors").read_bytes() == before


def test_a_scripted_model_that_the_model_file_loads_is_kept():
    torch.jit.script(linear()).save("w.pt")
    Path("net.py").write_text("from torch import jit, nn\n\njit.load('w.pt')\nbuild = lambda: nn.Linear(4, 4)")
    before = Path("w.pt").read_bytes()
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"The model reads w\.pt"):
        onnxdiff.compare(linear(), "net.py", X, sync_weights=True, save_weights="w.pt")
    assert Path("w.pt").read_bytes() == before


def test_replaced_outputs_keep_their_permissions():
    def write():
        outputs = {"save_weights": "a.safetensors", "save_map": "map.toml", "save_onnx": "graphs"}
        onnxdiff.compare(linear(), linear(), X, sync_weights=True, **outputs)
        onnxdiff.capture(linear(), X, "golden")

    def modes():
        return {path: path.stat().st_mode for path in Path().rglob("*")}

    write()
    for path in modes():
        path.chmod(0o700 if path.is_dir() else 0o600)
    before, weights = modes(), Path("a.safetensors").read_bytes()
    write()
    assert modes() == before and Path("a.safetensors").read_bytes() != weights


STALLED_CONVERT = """
import signal, sys, time
from onnxdiff import cli
from onnxdiff.commands import convert
from onnxdiff.core.files import replacing

def stall(checkpoint, map_file, output, *others, **options):
    with replacing(output) as draft:
        draft.write_text("half")
        print("writing", flush=True)
        time.sleep(60)

convert.convert_checkpoint = stall
signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.argv[1:] = ["convert", "b.pt", "--map", "map.toml", "--output", "a.pt"]
cli.main()
"""


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL], ids=lambda each: each.name)
def test_no_draft_outlives_its_run_for_long(ending):
    with subprocess.Popen([sys.executable, "-c", STALLED_CONVERT], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"writing\n"
        write_text(Path("other.txt"), "")
        assert list(Path().glob(".onnxdiff-*/a.pt")), "the draft of a running command was removed"
        run.send_signal(ending)
    assert bool(list(Path().glob(".onnxdiff-*"))) == (ending == signal.SIGKILL)
    write_text(Path("other.txt"), "")
    assert list(Path().iterdir()) == [Path("other.txt")]


def test_a_folder_that_only_looks_like_a_draft_is_kept():
    Path(".onnxdiff-notes").mkdir()
    with replacing(Path("a")) as first, replacing(Path("b")) as second:
        first.touch(), second.touch()
    assert sorted(map(str, Path().iterdir())) == [".onnxdiff-notes", "a", "b"]
