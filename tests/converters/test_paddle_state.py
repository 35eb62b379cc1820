"""The Paddle converter's tensors, and that it leaves Paddle and the model as it found them."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import framework

from onnxdiff.errors import OnnxdiffError
from onnxdiff_paddle.adapter import converter


def paddles_functions():
    functions = (paddle.concat, paddle.nn.functional.relu, nn.Conv2D.forward, nn.Layer.__call__)
    owners = (paddle.Tensor, paddle._C_ops, paddle.tensor, paddle.autograd.PyLayer)
    return (
        [(each.__code__, each.__kwdefaults__, dict(vars(each))) for each in functions],
        [{name: id(value) for name, value in vars(owner).items()} for owner in owners],
    )


def test_the_last_holder_takes_the_hooks_out_even_after_an_error():
    before = paddles_functions()
    with pytest.raises(KeyError), converter.prepare():
        hooked = paddles_functions()
        with converter.prepare():
            assert paddles_functions() == hooked != before
        assert paddles_functions() == hooked
        raise KeyError
    assert paddles_functions() == before


def test_running_restores_modes_gradients_and_generators():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 1))
    model[0](paddle.ones([1, 3])).sum().backward()
    model[1].eval()
    model[0].train()
    generators = converter.random_state()
    with converter.running(model, train=False, device="cpu") as device:
        assert device == "cpu"
        assert not any(layer.training for layer in model)
        model(paddle.rand([2, 3])).sum().backward()
        assert converter.random_state() != generators
    assert [layer.training for layer in model] == [True, False, True]
    assert framework._dygraph_tracer()._train_mode
    assert converter.random_state() == generators
    assert model[0].bias.grad.tolist() == [1, 1, 1]
    assert model[2].bias.grad is None


def test_a_missing_gpu_is_a_clear_error_and_changes_nothing():
    model = nn.Linear(1, 1)
    with pytest.raises(OnnxdiffError, match="cuda:99"), converter.running(model, train=False, device="cuda:99"):
        pass
    assert model.training


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float16", "float64", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_arrays_cross_unchanged(dtype, shape):
    array = np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)
    tensor = converter.to_tensor(array, "cpu")
    back = converter.to_array(tensor)
    assert (back.shape, back.dtype, back.tobytes()) == (shape, array.dtype, array.tobytes())
    assert converter.traits(tensor).dtype == array.dtype.name


def test_a_view_is_reproduced_with_its_strides_and_gradient_flag():
    base = paddle.arange(24, dtype="float32").reshape([4, 6])
    base.stop_gradient = False
    view = base[1:, 2:].T
    traits = converter.traits(view)
    assert (traits.strides, traits.offset, traits.storage) == ((1, 6), 8, converter.traits(base).storage)
    copy = converter.to_tensor(-converter.to_array(view), "cpu", traits)
    again = converter.traits(copy)
    assert (again.strides, again.offset, again.requires_grad) == ((1, 6), 8, True)
    assert again.storage != traits.storage
    np.testing.assert_array_equal(copy, -view)
    np.testing.assert_array_equal(paddle.grad((copy * copy).sum(), copy)[0], -2 * view)


def test_a_reversed_view_keeps_its_strides():
    view = paddle.arange(12, dtype="float32").reshape([3, 4])[::-1, 1:]
    copy = converter.to_tensor(converter.to_array(view), "cpu", converter.traits(view))
    assert copy.strides == view.strides
    np.testing.assert_array_equal(copy, view)


def test_a_broadcast_layout_gives_way_to_values_that_it_cannot_hold():
    traits = converter.traits(paddle.as_strided(paddle.ones([3]), [2, 3], [0, 1]))
    array = np.arange(6, dtype="float32").reshape(2, 3)
    np.testing.assert_array_equal(converter.to_tensor(array, "cpu", traits), array)


def test_assigning_writes_into_the_tensors_own_memory():
    base = paddle.zeros([2, 3])
    converter.assign(base[:, 1], np.array([1, 2], "float32"))
    converter.assign(base[1], np.array([3, 4, 5], "float32"))
    assert base.tolist() == [[0, 1, 0], [3, 4, 5]]


def test_assigned_recurrent_weights_are_used_saved_and_loaded(tmp_path):
    source, target, loaded = (nn.LSTM(4, 3, 2, "bidirect") for _ in range(3))
    x = paddle.rand([2, 5, 4])
    source(x)
    assert len(converter.parameters(source)) == 16
    for name, tensor in converter.parameters(source).items():
        converter.assign(converter.parameters(target)[name], converter.to_array(tensor))
    converter.save_weights(target, tmp_path / "model.pdparams")
    assert loaded.set_state_dict(paddle.load(str(tmp_path / "model.pdparams"))) == ([], [])
    np.testing.assert_array_equal(loaded(x)[0], source(x)[0])
    assert not target.weight_ih_l0.stop_gradient


def test_a_tied_parameter_stands_once():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias_attr=False))
    model[1].weight = model[0].weight
    assert list(converter.parameters(model)) == ["0.weight", "0.bias"]
    assert list(converter.modules(model)) == ["", "0", "1"]


def test_the_environment_has_the_settings_that_change_results(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    environment = converter.environment()
    assert (environment["version"], environment["NVIDIA_TF32_OVERRIDE"]) == (paddle.__version__, "0")
    assert {"paddle2onnx", "FLAGS_use_accuracy_compatible_kernel"} <= environment.keys()


def test_the_hooks_are_made_again_only_after_paddle_was_patched(monkeypatch):
    def installed():
        with converter.prepare():
            return vars(paddle.Tensor)["tanh"]

    assert installed() is installed()
    monkeypatch.setattr(paddle.Tensor, "tanh", paddle.sin)
    x = paddle.ones([2])
    assert installed()(x).tolist() == x.tanh().tolist() == paddle.sin(x).tolist()
