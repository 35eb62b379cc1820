"""Maps as people edit them, and the formulas that are read off any rearrangement."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from onnxdiff.cli import app
from onnxdiff.conversion import rearranging
from onnxdiff.conversion.applying import converted
from onnxdiff.conversion.formulas import evaluated
from onnxdiff.conversion.generalising import generalised
from onnxdiff.conversion.weight_map import map_text, read_map
from onnxdiff.storage.checkpoints import open_checkpoint, write_checkpoint
from onnxdiff.storage.lazy import LazyTensor
from onnxdiff.storage.limits import Refused

MAP = """\
format = 1
unused = ["h.{i}.mask"]
tied = [["wte", "head"]]

[[rule]]
to = "embed"
from = ["wte"]

[[rule]]
to = "layers.{i+1}.experts.{j}.up"
from = ["h.{i}.stack"]
shapes = [[2, 4, 3]]
transform = "x[j, 2:4].T"

[[rule]]
to = "layers.{i+1}.bias"
from = ["h.{i}.bias", "h.{i}.mean"]
shapes = [[3], [3]]
transform = "x0 - 2 * x1"
"""
SHAPES = {
    "wte": (5, 3),
    **{
        f"h.{i}.{k}": x
        for i in range(3)
        for k, x in {"stack": (2, 4, 3), "bias": (3,), "mean": (3,), "mask": (1,)}.items()
    },
}
RANDOM = np.random.default_rng(0)
ARRAYS = {key: RANDOM.standard_normal(shape).astype(ml_dtypes.bfloat16) for key, shape in SHAPES.items()}


def convert(folder, text=MAP, output="a.pdparams", **changes):
    arrays = ARRAYS | {key.replace("_", "."): value for key, value in changes.items()}
    write_checkpoint(folder / "b.safetensors", {key: LazyTensor.of(x) for key, x in arrays.items() if x is not None})
    (folder / "map.toml").write_bytes(text.encode())
    files = [str(folder / name) for name in ("b.safetensors", "map.toml", output)]
    return CliRunner().invoke(app, ["convert", files[0], "--map", files[1], "--output", files[2]])


@pytest.mark.parametrize(
    "text", [MAP, MAP.replace(".T", ".transpose(1, 0)"), "\ufeff" + MAP.replace("\n", "\r\n").rstrip()]
)
def test_a_map_is_applied_and_keeps_bfloat16(text, tmp_path):
    assert "Wrote 10 tensors" in convert(tmp_path, text).output
    written = open_checkpoint(tmp_path / "a.pdparams")
    np.testing.assert_array_equal(written["layers.3.experts.1.up"].read(), ARRAYS["h.2.stack"][1, 2:].T, strict=True)
    np.testing.assert_array_equal(written["layers.1.bias"].read(), ARRAYS["h.0.bias"] - 2 * ARRAYS["h.0.mean"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"extra": np.ones(1)}, "does not cover 1 key: extra"),
        ({"h_1_stack": np.ones((2, 3, 4))}, "h.1.stack has the shape [2, 3, 4], and the map expects [2, 4, 3]"),
        ({"h_1_mean": None}, "it lacks h.1.mean"),
        ({"h_2_stack": None}, "it lacks h.2.stack"),
        ({"h_1_stack": None, "h_1_bias": None, "h_1_mean": None}, "it lacks h.1.stack"),
        ({"h_0_stack": None, "h_0_bias": None, "h_0_mean": None}, "it lacks h.0.stack"),
        ({"h_0_bias": np.ones(3, np.float16), "h_0_mean": np.full(3, 6e4, np.float16)}, "not finite in float16"),
        ({"text": MAP + "at_least = 3", "h_2_bias": None, "h_2_mean": None}, "expects at least 3"),
        ({"wte": None}, "it lacks wte"),
        ({"head": np.ones((5, 3))}, "wte and head differ"),
        ({"h_0_bias": np.ones(3, np.int8)}, "int8 values"),
        ({"output": "b.safetensors"}, "overwrite an input"),
        ({"output": "a.weights"}, "Cannot tell the format"),
        ({"text": MAP.replace("format = 1", "format = 2")}, "has format 2"),
        ({"text": MAP.replace("format = 1", "")}, "format is missing"),
        ({"text": MAP.replace("transform", "transfrom")}, "Write transform"),
        ({"text": MAP.replace('["wte"]', '"wte"')}, "a list of keys"),
        ({"text": MAP.replace('to = "embed"', 'to = "layers.1.bias"')}, "twice"),
        ({"text": MAP.replace("x0 - 2 * x1", "x0.reshape(2)")}, "does not fit the shapes"),
        ({"text": MAP.replace(".T", ".transpose(0, 1)")}, "swaps two axes in torch"),
        ({"text": MAP.replace(".T", ".transpose(-2, -1)")}, "swaps two axes in torch"),
        ({"text": MAP.replace("x[j, 2:4].T", "x.transpose(1, 2)[j]")}, "swaps two axes in torch"),
        ({"text": MAP.replace("x0 - 2 * x1", "x0 -")}, "no expression"),
        ({"text": MAP.replace("x0 - 2 * x1", "x0.tofile('a')")}, "none of the forms"),
        ({"text": MAP.replace("x0 - 2 * x1", "pad(x0, 99999999999)")}, "the limit is"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_output(changes, words, tmp_path):
    result = convert(tmp_path, **changes)
    assert result.exit_code == 2 and words in " ".join(result.output.split())
    assert {path.name for path in tmp_path.iterdir()} == {"b.safetensors", "map.toml"}


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_the_formula_of_a_rearrangement_gives_it(data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 4, 6]), min_size=1, max_size=3)))
    count = data.draw(st.integers(1, 3))
    tensors = {f"w{n}": np.arange(np.prod(shape)).reshape(shape) + (n << 40) for n in range(count)}
    numbers = np.stack([*tensors.values()], data.draw(st.integers(0, len(shape))))
    numbers = numbers.transpose(data.draw(st.permutations(range(numbers.ndim))))
    start = data.draw(st.integers(0, len(numbers) - 1))
    numbers = numbers[start :: data.draw(st.sampled_from([1, 2, -1]))]
    if data.draw(st.booleans()):
        numbers = numbers.reshape(-1, *numbers.shape[2:])
    formula = rearranging.spelled(numbers, [(key, shape) for key in tensors])
    np.testing.assert_array_equal(evaluated(formula, tensors).read(), numbers, strict=True)


def test_only_numbers_that_rise_together_become_variables():
    def model(layers):
        formulas = {"blocks.1.extra": "«h.0.extra»"}
        for i in range(layers):
            formulas |= {f"blocks.{i + 1}.fc.{x}": f"«h.{i}.seq.{y}».T" for x, y in enumerate((0, 3))}
            formulas |= {f"blocks.{i + 1}.e.{j}": f"«h.{i}.stack»[{j}].T" for j in range(2)}
        sources = {formula[1 : formula.index("»")] for formula in formulas.values()}
        return formulas, {key: RANDOM.standard_normal((2, 3, 3)) for key in sorted(sources)}

    (formulas, arrays), (deep, tensors) = model(2), model(4)
    weight_map = generalised(formulas, {key: each.shape for key, each in arrays.items()}, [], [], [])
    made = converted(weight_map, {key: LazyTensor.of(each) for key, each in tensors.items()})
    assert len(weight_map.rules) == 4 and made.keys() == deep.keys()
    assert all(np.array_equal(made[key].read(), evaluated(formula, tensors).read()) for key, formula in deep.items())


def test_a_learnt_map_misses_no_key_or_expert_however_uneven_its_layers(tmp_path):
    shapes = {f"h.{i}.e.{j}.{leaf}": (2,) for i in (1, 2) for j in range(3) for leaf in "wb"}
    shapes |= {f"features.{i}.w": (3,) for i in (0, 2, 5)} | {"h.0.dense": (4,)}
    learnt = generalised({f"a.{key}": f"«{key}»" for key in shapes}, shapes, [], [], [])
    (tmp_path / "map.toml").write_text(map_text(learnt))
    weight_map = read_map(tmp_path / "map.toml")
    assert weight_map == learnt and len(learnt.rules) == 4
    tensors = {key: LazyTensor.of(np.ones(shape)) for key, shape in shapes.items()}
    assert len(converted(weight_map, tensors)) == len(shapes)
    for lost in (*shapes, "h.2.e.2.", "h.1."):
        with pytest.raises(Refused):
            converted(weight_map, {key: each for key, each in tensors.items() if not key.startswith(lost)})


def test_one_shard_is_no_checkpoint():
    result = CliRunner().invoke(app, ["convert", "model-00001-of-00002.safetensors", "--map", "m", "--output", "a.pt"])
    assert result.exit_code == 2 and "one shard" in result.output
