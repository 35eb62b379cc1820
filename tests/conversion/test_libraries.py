"""Folders of transformers, PaddleNLP and PaddleFormers, saved and loaded by the libraries themselves."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import onnxdiff
from onnxdiff.commands.convert import convert_checkpoint

transformers = pytest.importorskip("transformers")

RANDOM = np.random.default_rng(0)
IDS, IMAGES = RANDOM.integers(3, 50, (2, 6)), RANDOM.standard_normal((2, 3, 8, 8), "float32")
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "initializer_range": 0.2}
TEXT = {**SIZES, "vocab_size": 50, "num_key_value_heads": 2, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def vit(layers=2, kind="ViTForImageClassification"):
    config = transformers.ViTConfig(**SIZES, num_hidden_layers=layers, image_size=8, patch_size=4)
    return getattr(transformers, kind)(config).eval()


def mixtral(layers=2):
    config = transformers.MixtralConfig(**TEXT, num_hidden_layers=layers, num_local_experts=2, use_cache=False)
    return transformers.MixtralForCausalLM(config).eval()


def logits(model, x):
    return model(torch.tensor(x))[0].detach().numpy()


@pytest.mark.parametrize(("build", "x"), [(vit, IMAGES), (mixtral, IDS)])
def test_a_folder_with_renamed_keys_loads_and_a_map_converts_a_deeper_one(build, x):
    small, deep = build(), build(3)
    small.save_pretrained("small")
    deep.save_pretrained("deep", max_shard_size="10KB")
    saving = {"save_weights": "port/model.safetensors", "save_map": "map.toml"}
    report = onnxdiff.compare(build(), build(), x, weights_b="small", sync_weights=True, **saving)
    assert report.verdict == "match", report
    small.config.save_pretrained("port")
    loaded = type(small).from_pretrained("port")
    np.testing.assert_array_equal(logits(loaded, x), logits(small, x))

    deep.config.save_pretrained("port")
    torch.save(deep.state_dict(), "deep.pt")
    for checkpoint in ("deep", "deep.pt"):
        convert_checkpoint(Path(checkpoint), Path("map.toml"), Path("port/model.safetensors"))
        loaded = type(deep).from_pretrained("port")
        np.testing.assert_array_equal(logits(loaded, x), logits(deep, x))


def test_a_wrapped_base_model_loads_from_the_folder_of_a_classifier():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = vit(1, "ViTModel")
            self.inner.pooler = None

        def forward(self, x):
            return self.inner(x)[0]

    (trained := vit(1)).save_pretrained("classifier")
    b, seed = Wrapper(), torch.get_rng_state()
    report = onnxdiff.compare(b, b, IMAGES, weights_b="classifier")
    assert report.verdict == "match" and "classifier.weight" in report.notes[0].message, report
    np.testing.assert_array_equal(logits(b.inner, IMAGES), logits(trained.vit, IMAGES))
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize("lost", ["layers.0.block_sparse_moe.experts.1.w1", "layers.0.self_attn.q_proj", "lm_head"])
def test_what_from_pretrained_would_draw_is_not_saved(lost):
    mixtral(1).save_pretrained("hf")
    stored = safetensors.torch.load_file("hf/model.safetensors")
    safetensors.torch.save_file({key: x for key, x in stored.items() if lost not in key}, "hf/model.safetensors")
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"no value for 1 trained weight|cannot load"):
        onnxdiff.compare(mixtral(1), mixtral(1), IDS, weights_b="hf", sync_weights=True, save_weights="a.pt")
    assert not Path("a.pt").exists()


# These libraries hide torch from transformers, so they run in other processes.
PORT = """
import contextlib

with contextlib.suppress(ImportError):
    import stubs  # lets them import beside today's torch libraries
from {library}.transformers import LlamaConfig, LlamaForCausalLM


def build():
    return LlamaForCausalLM(LlamaConfig(**{settings}))


def call_model(model, ids):
    return model(ids, return_dict=True).logits


if __name__ == "__main__":
    import numpy as np
    import paddle

    for folder in ("saved", "converted", "pickled", "half"):
        build().config.save_pretrained(folder)
        model = LlamaForCausalLM.from_pretrained(folder, dtype="float32", **{loading})
        model.eval()
        np.save(folder, call_model(model, paddle.to_tensor(np.load("ids.npy"))).numpy())
    model.save_pretrained("own", **{saving})
"""
LIBRARIES = {
    "paddlenlp": ({}, {}, {"safe_serialization": True}),
    "paddleformers": (
        {"fuse_rms_norm": False},
        {"convert_from_hf": False, "load_checkpoint_format": ""},
        {"save_to_hf": False, "save_checkpoint_format": ""},
    ),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_weights_go_to_a_paddle_library_and_back(library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    settings, (extra, loading, saving) = {**TEXT, "num_hidden_layers": 2}, LIBRARIES[library]
    Path("port.py").write_text(PORT.format(library=library, settings=settings | extra, loading=loading, saving=saving))
    config = transformers.LlamaConfig(**settings, use_cache=False)
    original, fresh = (transformers.LlamaForCausalLM(config).eval() for _ in "ab")
    original.bfloat16().save_pretrained("hf-half")
    original = transformers.LlamaForCausalLM.from_pretrained("hf-half", dtype=torch.float32)
    original.save_pretrained("hf")
    calls = {"sync_weights": True, "call_model": (None, lambda model, ids: model(ids).logits)}
    report = onnxdiff.compare(
        "port.py", fresh, IDS, weights_b="hf", save_weights="saved/model.safetensors", save_map="there.toml", **calls
    )
    assert report.verdict == "match", report
    convert_checkpoint(Path("hf"), Path("there.toml"), Path("converted/model.safetensors.index.json"))
    convert_checkpoint(Path("hf"), Path("there.toml"), Path("pickled/model_state.pdparams"))
    Path("older.toml").write_text(Path("there.toml").read_text().replace('framework = "paddle"', ""))
    convert_checkpoint(Path("hf-half"), Path("older.toml"), Path("half/model.safetensors"))
    np.save("ids.npy", ids := RANDOM.integers(3, 50, (3, 9)))
    subprocess.run([sys.executable, "port.py"], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    for folder in ("saved", "converted", "pickled", "half"):
        np.testing.assert_allclose(np.load(f"{folder}.npy"), logits(original, ids), atol=1e-4, err_msg=folder)

    calls["call_model"] = calls["call_model"][::-1]
    report = onnxdiff.compare(fresh, "port.py", IDS, weights_b="own", save_map="back.toml", **calls)
    assert report.verdict == "match", report
    convert_checkpoint(Path("own"), Path("back.toml"), Path("back/model.safetensors"))
    config.save_pretrained("back")
    back = transformers.LlamaForCausalLM.from_pretrained("back", dtype=torch.float32)
    np.testing.assert_array_equal(logits(back, ids), logits(original, ids))
