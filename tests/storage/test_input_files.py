from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from PIL import Image

from onnxdiff import OnnxdiffError, check
from onnxdiff.core.converter import Traits
from onnxdiff.core.inputs import Inputs, plain
from onnxdiff.recording.fitting import fitted
from onnxdiff.storage.input_files import read_inputs


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weight(dtype, size=4):
    return Traits((size,), dtype, "cpu", (1,), 0, 0, True)


def test_files_become_positional_and_keyword_arguments():
    np.save("x.npy", -1)
    np.save("lr=1.npy", -2)
    np.savez("many.npz", *range(12), scale=0.5)
    safetensors.numpy.save_file({"ids": np.ones(2, ml_dtypes.bfloat16)}, "named.safetensors")
    inputs = read_inputs(["x.npy", "mask=x.npy", "many.npz", "named.safetensors", "lr=1.npy"])
    assert [int(array) for array in inputs.args] == [-1, *range(12), -2]
    assert list(inputs.kwargs) == ["mask", "scale", "ids"]
    assert inputs.kwargs["ids"].dtype.name == "bfloat16"


@pytest.mark.parametrize("values", [[0.5], [0, -np.inf, 0], np.random.default_rng(0).standard_normal(200) / 50])
def test_paddles_bfloat16_is_read_from_numpys_file(values):
    saved = paddle.to_tensor(np.float32(values)).astype("bfloat16")
    np.save("x.npy", saved.numpy())
    np.testing.assert_array_equal(read_inputs(["x.npy"]).args[0], saved.astype("float32").numpy())


@pytest.mark.parametrize("limit", [1, 2, 4096, 18000, 50257, 65536])
def test_ids_and_pixels_in_uint16_stay_integers(limit):
    np.save("x.npy", np.random.default_rng(0).integers(limit, size=(2, 16), dtype=np.uint16))
    assert read_inputs(["x.npy"]).args[0].dtype == np.uint16


def test_a_keyword_before_several_arrays_passes_a_dict():
    np.savez("batch.npz", image=1, label=2)
    assert read_inputs(["batch=batch.npz"]).kwargs == {"batch": {"image": 1, "label": 2}}


@pytest.mark.parametrize(("framework", "name"), [(torch, "x.pt"), (paddle, "x.pdtensor")])
def test_what_a_framework_saved_is_passed_as_the_python_functions_would(framework, name):
    x, ids = framework.ones([2, 3]), framework.arange(4)

    def read(saved, option=name):
        framework.save(saved, name)
        inputs = read_inputs([option]).map_arrays(lambda array: (array.dtype.name, array.shape))
        return inputs.args, inputs.kwargs

    floats, integers = ("float32", (2, 3)), ("int64", (4,))
    assert read(x) == ((floats,), {})
    assert read([x, [ids], 0.5]) == ((floats, [integers], 0.5), {})
    assert read({"x": x, "ids": ids}) == ((), {"x": floats, "ids": integers})
    assert read([x, ids], f"pair={name}") == ((), {"pair": [floats, integers]})


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_keep_their_values_and_suit_a_float32_model(dtype):
    values = np.array([[1.5, -0.25, 3]], dtype)
    tensor = torch.tensor(values.astype("float32")).to(getattr(torch, dtype))
    safetensors.torch.save_file({"arr_0": tensor}, "x.safetensors")
    torch.save(tensor, "x.pt")
    np.save("x.npy", values)
    np.savez("x.npz", values)
    for name in ["x.safetensors", "x.pt", *["x.npy", "x.npz"] * (dtype == "bfloat16")]:
        [array] = plain(read_inputs([name])).args
        assert (array.dtype.name, array.tolist()) == (dtype, values.tolist())
    assert check(torch.nn.Linear(3, 2), array).verdict == "match"


class Touches:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["absent.npy"], "absent.npy does not exist"),
        (["objects.npy"], "pickles are never loaded"),
        (["cut.npy"], "Cannot read the input cut.npy"),
        (["cut.safetensors"], "Cannot read the input cut.safetensors"),
        (["."], "Cannot read the input"),
        (["table.csv"], "a table in text.*numpy.loadtxt"),
        (["x.bin"], "not a file of NumPy, safetensors, torch.save or paddle.save"),
        (["empty.npy"], "it is empty"),
        (["code.pt"], r"asks for _?io\.open, and no code is run"),
        (["text.pt"], "it holds no array"),
        (["numbered.pt"], "keys are not names of arguments"),
        (["float8_e4m3fn.npy"], "which 8-bit float"),
        (["float8_e5m2.npy"], "which 8-bit float"),
        (["m=x.npy", "m=x.npy"], "m is given twice"),
    ],
)
def test_bad_files_are_named(options, message, tmp_path):
    np.save("x.npy", np.ones(100))
    np.save("objects.npy", {"a": 1})
    safetensors.numpy.save_file({"x": np.ones(100)}, "x.safetensors")
    for suffix in ("npy", "safetensors"):
        (tmp_path / f"cut.{suffix}").write_bytes((tmp_path / f"x.{suffix}").read_bytes()[:200])
    for name, data in {"table.csv": b"1,2\n", "x.bin": bytes(16), "empty.npy": b""}.items():
        (tmp_path / name).write_bytes(data)
    for name, saved in {"code.pt": Touches(), "text.pt": ["a"], "numbered.pt": {0: torch.ones(1)}}.items():
        torch.save(saved, name)
    for dtype in ("float8_e4m3fn", "float8_e5m2"):
        np.save(dtype, np.ones(2, dtype))
    with pytest.raises(OnnxdiffError, match=message):
        read_inputs(options)
    assert not (tmp_path / "touched").exists()


def test_fortran_order_big_endian_and_scalars_become_plain():
    values = np.arange(6, dtype="float32").reshape(2, 3)
    matrix, scalar = plain(Inputs((np.asfortranarray(values.astype(">f4")), np.array(2.0)))).args
    assert matrix.flags.c_contiguous and matrix.dtype == np.float32 and (matrix == values).all()
    assert scalar.shape == ()


def test_an_empty_batch_and_text_are_refused_but_an_empty_cache_is_not():
    with pytest.raises(OnnxdiffError, match=r"empty: its shape is \[0, 3\]"):
        plain(Inputs((np.ones((0, 3)),)))
    with pytest.raises(OnnxdiffError, match="numbers or booleans"):
        plain(Inputs((np.array(["a"]),)))
    assert len(plain(Inputs((np.ones(3), np.ones((1, 0))))).args) == 2


@pytest.mark.parametrize(
    ("given", "weights", "expected"),
    [
        ("float64", [weight("float32")], "float32"),
        ("float64", [weight("float64")], "float64"),
        ("float32", [weight("float64"), weight("int64", 99)], "float64"),
        ("float64", [weight("float32"), weight("bfloat16", 99)], "bfloat16"),
        ("float32", [weight("float32"), weight("float16", 99)], "float32"),
        ("float64", [], "float32"),
        ("uint8", [weight("float32")], "uint8"),
    ],
)
def test_floats_follow_the_model(given, weights, expected):
    forms = fitted(Inputs((np.ones(2, given),)), weights)
    assert [form.args[0].dtype.name for form in forms] == list(dict.fromkeys([expected, given]))


def test_ids_are_tried_wide_and_then_as_given():
    forms = fitted(Inputs((), {"ids": np.ones(2, "int32")}), [])
    assert [form.kwargs["ids"].dtype.name for form in forms] == ["int64", "int32"]


def test_a_cast_that_overflows_is_refused():
    with pytest.raises(OnnxdiffError, match="too large for the model's float32"):
        fitted(Inputs((np.array([1e300]),)), [weight("float32")])


def test_an_image_is_upright_rgb_however_it_was_saved():
    grey = np.arange(0, 240, 10, dtype="uint8").reshape(4, 6)
    turned = Image.Exif()
    turned[0x0112] = 6
    for mode in ("RGB", "RGBA", "L", "P"):
        Image.fromarray(grey).convert(mode).save(f"{mode}.png")
    Image.fromarray(grey.astype("uint16") << 8).save("deep.png")
    Image.fromarray(np.rot90(grey)).save("phone.JPG", exif=turned, quality=100)
    for array in read_inputs([*map(str, Path().iterdir())]).args:
        assert (array.dtype, array.shape) == (np.uint8, (4, 6, 3))
        np.testing.assert_allclose(array[..., 1].astype(int), grey, atol=2)
    Path("cut.png").write_bytes(Path("RGB.png").read_bytes()[:50])
    with pytest.raises(OnnxdiffError, match="Cannot read the image cut"):
        read_inputs(["cut.png"])
