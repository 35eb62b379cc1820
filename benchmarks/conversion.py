"""The figures on converting checkpoints in docs/measurements.md.

python benchmarks/conversion.py zoo [NAME ...] | port FOLDER | pretrained | memory | init
"""

import os
import runpy
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from measuring import ONNXDIFF, measure

import onnxdiff
from onnxdiff.commands.convert import convert_checkpoint
from onnxdiff.storage.checkpoints import write_checkpoint
from onnxdiff.storage.lazy import LazyTensor

MATCHING = (
    "densenet121 mobilenet_v2 mobilenet_v3_small resnet18 resnext50_32x4d shufflenet_v2_x0_5 vgg11 wide_resnet50_2"
)
MAP = """\
format = 1
[[rule]]
to = "head"
from = ["lm_head"]
transform = "x.T"
[[rule]]
to = "layers.{i}.gate_up"
from = ["h.{i}.gate", "h.{i}.up"]
transform = "concat([x0.T, x1.T], 1)"
"""


def zoo(folder: Path) -> None:
    """Both the saved checkpoint and the map's, loaded into a new model and run on another input."""
    import paddle
    import torch
    from zoo import torch_model

    x, fresh = np.random.default_rng(0).random((2, 1, 3, 64, 64), dtype="float32")
    saved, mapped, map_file = folder / "saved.pdparams", folder / "mapped.pdparams", folder / "map.toml"
    for name in sys.argv[2:] or MATCHING.split():
        build, b = getattr(paddle.vision.models, name), torch_model(name, 64).eval()
        report = onnxdiff.compare(build(), b, x, sync_weights=True, save_weights=saved, save_map=map_file)
        assert report.verdict == "match", report
        torch.save(b.state_dict(), folder / "b.pt")
        convert_checkpoint(folder / "b.pt", map_file, mapped)
        expected, gaps = b(torch.tensor(fresh)).detach().numpy(), []
        for file in (saved, mapped):
            (a := build()).eval()
            assert a.set_state_dict(paddle.load(str(file))) == ([], [])
            gaps.append(np.abs(a(paddle.to_tensor(fresh)).numpy() - expected).max() / np.abs(expected).max())
        print(name, *(f"{gap:.1e}" for gap in gaps), flush=True)


def port(folder: Path) -> None:
    """The checkpoint saved from a folder's model_torch.py for its model_paddle.py, on other values than its in.npz."""
    import paddle
    import torch
    from torch.utils._pytree import tree_leaves

    pair, random = Path(sys.argv[2]), np.random.default_rng(0)
    # PaddleFormers hides torch from transformers, so torch's model is built first.
    b = runpy.run_path(str(pair / "model_torch.py"))["build"]().eval()
    build = runpy.run_path(str(pair / "model_paddle.py"))["build"]
    given = dict(np.load(pair / "in.npz")) if (pair / "in.npz").exists() else {"x": random.random((2, 3, 64, 64), "f")}
    report = onnxdiff.compare(build(), b, given, sync_weights=True, save_weights=folder / "a.pdparams")
    assert report.verdict == "match", report
    (a := build()).eval()
    print("missing and unexpected keys:", *a.set_state_dict(paddle.load(str(folder / "a.pdparams"))))
    fresh = {key: random.integers(3, 200, x.shape) if key.endswith("input_ids") else x for key, x in given.items()}
    fresh |= {key: random.standard_normal(x.shape, "f") for key, x in given.items() if x.ndim > 2}
    runs = (a, paddle.to_tensor), (b, torch.tensor)
    outputs = [model(**{key: tensor(x) for key, x in fresh.items()}) for model, tensor in runs]
    own, other = (tree_leaves([*y.values()] if isinstance(y, dict) else y)[0].detach().numpy() for y in outputs)
    print(pair.name, f"{np.abs(own - other).max() / np.abs(other).max():.1e}")


def pretrained(folder: Path) -> None:
    """A map from two freshly built layers, applied to the 30 of SmolLM2-135M. It needs transformers."""
    import paddle
    import torch
    from huggingface_hub import hf_hub_download
    from llama_paddle import Llama
    from transformers import AutoConfig, AutoTokenizer, LlamaForCausalLM

    name, map_file, output = "HuggingFaceTB/SmolLM2-135M", folder / "map.toml", folder / "a.pdparams"
    small = AutoConfig.from_pretrained(name, num_hidden_layers=2)

    class Logits(LlamaForCausalLM):
        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return super().forward(ids, use_cache=False).logits

    ids = np.random.default_rng(0).integers(0, small.vocab_size, (1, 8))
    report = onnxdiff.compare(Llama(small.to_dict()), Logits(small), ids, sync_weights=True, save_map=map_file)
    assert report.verdict == "match", report
    print(map_file.read_text(), convert_checkpoint(Path(hf_hub_download(name, "model.safetensors")), map_file, output))
    a, b = Llama(AutoConfig.from_pretrained(name).to_dict()), Logits.from_pretrained(name, dtype=torch.float32)
    state = paddle.load(str(output))
    assert {each.dtype for each in state.values()} == {paddle.bfloat16}
    assert a.set_state_dict({key: each.astype("float32") for key, each in state.items()}) == ([], [])
    ids = np.array([AutoTokenizer.from_pretrained(name).encode("The first job of a port is to convert the weights.")])
    own, other = a(paddle.to_tensor(ids)).numpy(), b(torch.tensor(ids)).detach().numpy()
    print(f"logits up to {np.abs(other).max():.0f} are within {np.abs(own - other).max():.1e}")
    print("the same next tokens:", np.array_equal(own.argmax(-1), other.argmax(-1)))


def memory(folder: Path) -> None:
    """4 GiB of bfloat16 with a largest tensor of 1 GiB, from each format into the next."""

    def ones(*shape: int) -> LazyTensor:
        return LazyTensor.of(np.broadcast_to(np.ones((), ml_dtypes.bfloat16), shape))

    layers = {f"h.{n}.{name}": ones(12288, 4096) for n in range(16) for name in ("gate", "up")}
    (folder / "map.toml").write_text(MAP)
    for source, target in ((".safetensors", ".pdparams"), (".pdparams", ".pt"), (".pt", ".safetensors")):
        files = folder / f"b{source}", folder / f"a{target}"
        write_checkpoint(files[0], {"lm_head": ones(131072, 4096), **layers})
        cost = measure(
            [ONNXDIFF, "convert", files[0].name, "--map", "map.toml", "--output", files[1].name], folder, os.environ
        )
        print(f"{source} to {target}: {cost.seconds:.0f} s, {cost.gibibytes:.2f} GiB", flush=True)
        files[0].unlink(), files[1].unlink()


def init(_: Path) -> None:
    """200 seeded pairs with equal initialisers, each drawn by its own framework."""
    import paddle
    import torch

    ours, theirs = paddle.nn.initializer, torch.nn.init
    initialisers = [
        (ours.Normal(0, 0.02), lambda x: theirs.normal_(x, 0, 0.02)),
        (ours.Uniform(-0.1, 0.3), lambda x: theirs.uniform_(x, -0.1, 0.3)),
        (ours.TruncatedNormal(0, 0.5, -1, 1), lambda x: theirs.trunc_normal_(x, 0, 0.5, -1, 1)),
        (ours.Constant(0.1), lambda x: theirs.constant_(x, 0.1)),
        (ours.XavierUniform(), theirs.xavier_uniform_),
        (ours.XavierNormal(), theirs.xavier_normal_),
        (ours.Orthogonal(), theirs.orthogonal_),
    ]
    verdicts = []
    for seed in range(200):
        random = np.random.default_rng(seed)
        paddle.seed(seed), torch.manual_seed(seed)
        sizes = [(8, 64, 1), (100, 300, 7), (3, 2, 16), (500, 400, 40)][seed % 4]
        a = paddle.nn.Sequential(paddle.nn.Embedding(*sizes[:2]), paddle.nn.Linear(*sizes[1:]))
        b = torch.nn.Sequential(torch.nn.Embedding(*sizes[:2]), torch.nn.Linear(*sizes[1:]))
        for own, other in zip(a.parameters(), b.parameters(), strict=True):
            first, second = initialisers[random.integers(len(initialisers) if other.ndim == 2 else 4)]
            first(own), second(other)
        verdicts.append((report := onnxdiff.compare(a, b, np.array([[1, 0, 2]]), init=True)).verdict)
        if report.verdict != "match":
            print(seed, report)
    print(f"{verdicts.count('match')} of {len(verdicts)} match")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {each.__name__: each for each in (zoo, port, pretrained, memory, init)}[sys.argv[1]](Path(scratch))
