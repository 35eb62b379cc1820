"""What the Paddle converter records, and how its calls replay. Nothing here is exported."""

import functools
import inspect
import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import concat, nn

from onnxdiff.core.nested import select
from onnxdiff_paddle.adapter import converter


class Notebook:
    """A listener that keeps what it is told, and notices operands that no call made."""

    busy = False
    only = None

    def __init__(self, known):
        self.known = list(known)
        self.calls, self.reads, self.layers, self.unknown_tensors = [], [], [], []

    @property
    def names(self):
        return [operation.name for operation, _, _ in self.calls]

    def quietly(self, proceed):
        self.busy = True
        try:
            return proceed()
        finally:
            self.busy = False

    def call(self, operation, operands, proceed):
        self.unknown_tensors += [operation.name for each in operands if not any(each is known for known in self.known)]
        result = self.quietly(proceed)
        self.known += select(result, converter.is_tensor)
        self.calls.append((operation, list(operands), result))
        return result

    def module(self, module, args, kwargs, proceed):
        self.layers.append(type(module).__name__)
        return proceed()

    def read(self, tensor, into, proceed):
        self.reads.append(into)
        return self.quietly(proceed)


@pytest.fixture(scope="module", autouse=True)
def prepared():
    with converter.prepare():
        yield


def draw(*shape):
    return paddle.to_tensor(np.random.default_rng(shape).standard_normal(shape).astype("float32"))


def listen(model, *inputs):
    parameters = converter.parameters(model).values() if converter.is_model(model) else ()
    notebook = Notebook([*inputs, *parameters])
    with converter.listening(notebook):
        model(*inputs)
    return notebook


def only_call(model, *inputs):
    (call,) = listen(model, *inputs).calls
    return call


def first(result):
    return select(result, converter.is_tensor)[0]


def in_eval(layer):
    for each in layer.sublayers(include_self=True):
        each.training = False
    return layer


def test_references_taken_before_the_hooks_are_heard(gelu=functools.partial(F.gelu, approximate=True)):  # noqa: B008
    notebook = listen(lambda x: gelu(concat([x, x], axis=1)), draw(2, 3))
    assert notebook.names == ["paddle.concat", "paddle.nn.functional.gelu"]
    assert [(operation.roles, operation.arguments) for operation, _, _ in notebook.calls] == [
        (("x.0", "x.1"), {"axis": 1}),
        (("x",), {"approximate": True}),
    ]


@pytest.mark.parametrize(
    ("function", "name", "arguments"),
    [
        (lambda x: x * 2.5, "paddle.Tensor.__mul__", {"other": 2.5}),
        (lambda x: 1 - x, "paddle.Tensor.__rsub__", {"other": 1}),
        (lambda x: x[..., None, 1::2], "paddle.Tensor.__getitem__", {"index": ["...", None, "1::2"]}),
        (lambda x: x.T, "paddle.Tensor.T", {}),
        (lambda x: x.reshape(3, 2), "paddle.Tensor.reshape", {"shape": [3, 2]}),
        (lambda x: x.transpose(0, 1), "paddle.Tensor.transpose", {"dim0": 0, "dim1": 1}),
        (lambda x: x.astype(paddle.int32), "paddle.Tensor.astype", {"dtype": "int32"}),
        (lambda x: F.softmax(x, dim=0, name="noise"), "paddle.nn.functional.softmax", {"axis": 0, "dtype": None}),
        (lambda x: paddle._C_ops.relu(x), "paddle._C_ops.relu", {}),
    ],
)
def test_a_call_is_named_as_written_and_replays(function, name, arguments):
    operation, operands, result = only_call(function, draw(2, 3))
    assert (operation.name, operation.arguments) == (name, arguments)
    np.testing.assert_array_equal(operation.run(operands, arguments), result)


def test_overrides_reach_an_argument_however_it_was_given():
    x = draw(2, 3)
    for function in (lambda x: F.softmax(x), lambda x: F.softmax(x, 1), lambda x: F.softmax(x, dim=1)):
        operation, operands, _ = only_call(function, x)
        np.testing.assert_array_equal(operation.run(operands, {"axis": 0}), F.softmax(x, 0))


def test_keys_tell_functions_apart_and_not_instances():
    def key(model, *inputs):
        return only_call(model, *inputs)[0].key

    x, image = draw(2, 3), draw(1, 2, 5, 5)
    assert key(nn.Conv2D(2, 2, 3), image) == key(nn.Conv2D(2, 2, 3, weight_attr=paddle.ParamAttr("named")), image)
    keys = [
        key(nn.Conv2D(2, 2, 3), image),
        key(nn.Conv2D(2, 2, 3, padding=1), image),
        key(nn.Conv2D(2, 2, 3, bias_attr=False), image),
        key(nn.BatchNorm2D(2), image),
        key(in_eval(nn.BatchNorm2D(2)), image),
        *(
            key(function, x)
            for function in (lambda x: x * 2, lambda x: x * 2.0, lambda x: x[0, 1], lambda x: x[[0, 1]])
        ),
    ]
    assert len(set(keys)) == len(keys)


def test_a_leaf_layer_is_one_call_on_its_input_and_parameters():
    operation, _, _ = only_call(in_eval(nn.BatchNorm(2, act="relu", epsilon=0.01)), draw(1, 2, 5, 5))
    assert operation.name == "paddle.nn.BatchNorm"
    assert operation.roles == ("input", "weight", "bias", "_mean", "_variance")
    assert {"act": "relu", "epsilon": 0.01, "momentum": 0.9, "training": False}.items() <= operation.arguments.items()


@pytest.mark.parametrize(
    ("make", "shape", "given", "override"),
    [
        (functools.partial(nn.Conv2D, 2, 3, 3), (1, 2, 5, 5), {"padding": 1}, {"padding": 0, "stride": 2}),
        (functools.partial(nn.AvgPool2D, padding=1), (1, 2, 5, 5), {"kernel_size": 3}, {"exclusive": False}),
        (nn.MaxPool2D, (1, 2, 6, 6), {"kernel_size": 3}, {"kernel_size": 2}),
        (nn.Pad2D, (1, 2, 5, 5), {"padding": 1}, {"padding": 2, "mode": "reflect"}),
        (functools.partial(nn.LayerNorm, 4), (2, 4), {}, {"epsilon": 0.001}),
        (functools.partial(nn.LSTM, 4, 3, 2, "bidirect"), (2, 5, 4), {}, {"time_major": True}),
    ],
)
def test_an_override_makes_the_layer_that_the_constructor_would(make, shape, given, override):
    layer, other, x = make(**given), make(**{**given, **override}), draw(*shape)
    other.set_state_dict(layer.state_dict())
    operation, operands, result = only_call(layer, x)
    generators = converter.random_state()
    np.testing.assert_array_equal(first(operation.run(operands, override)), first(other(x)))
    assert converter.random_state() == generators
    np.testing.assert_array_equal(first(layer(x)), first(result))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(4, 3), (2, 4)),
        (lambda: nn.Conv1D(5, 2, 3), (2, 5, 4)),
        (lambda: nn.LSTM(4, 3, 2, "bidirect", dropout=0.5), (2, 5, 4)),
        (lambda: nn.GRU(4, 3), (2, 5, 4)),
        (lambda: nn.SimpleRNN(4, 3), (2, 5, 4)),
        (lambda: nn.LSTMCell(4, 3), (2, 4)),
    ],
)
def test_a_replay_uses_and_differentiates_the_operands_that_it_is_given(make, shape):
    operation, operands, _ = only_call(in_eval(make()), draw(*shape))
    other, x = in_eval(make()), draw(7, *shape[1:])
    assert operation.roles[1:] == tuple(converter.parameters(other))
    wide = [each.detach().astype("float64") for each in (x, *converter.parameters(other).values())]
    for each in wide:
        each.stop_gradient = False
    result = first(operation.run(wide, {}))
    np.testing.assert_allclose(result, first(other(x)), atol=1e-5)
    moved = [bool(gradient.abs().sum() > 0) for gradient in paddle.grad(result.sum(), wide)]
    # A cell starts from a state of zeros, which its recurrent weight cannot act on.
    assert moved == [role != "weight_hh" for role in operation.roles]
    assert all(each.grad is None for each in operands)


def test_a_subclass_shows_its_own_calls_around_the_built_in_one():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.gain = self.create_parameter([1])

        def forward(self, x):
            return super().forward(x) * self.gain

    notebook = listen(Scaled(), draw(2, 3))
    assert notebook.names == ["paddle.nn.Linear", "paddle.Tensor.__mul__"]
    assert notebook.calls[0][0].roles == ("input", "weight", "bias")


def test_a_subclass_that_computes_its_weight_is_no_leaf():
    class Tied(nn.Linear):
        def __init__(self):
            nn.Layer.__init__(self)
            self.raw, self.bias, self.name = self.create_parameter([3, 3]), None, None

        weight = property(lambda self: self.raw.T)

    assert listen(Tied(), draw(2, 3)).names == ["paddle.Tensor.T", "paddle.nn.functional.linear"]


def test_hooks_and_weight_norm_are_recorded():
    layer = nn.utils.weight_norm(nn.Linear(3, 3))
    layer.register_forward_post_hook(lambda _layer, _inputs, output: output.tanh())
    notebook = listen(layer, draw(2, 3))
    assert notebook.names[-2:] == ["paddle.nn.Linear", "paddle.Tensor.tanh"]
    assert sorted(notebook.calls[-2][0].roles) == ["bias", "input", "weight"]
    assert not notebook.unknown_tensors


class Cell(nn.RNNCellBase):
    input_size, state_shape = 8, (8,)

    def forward(self, inputs, states=None):
        states = self.get_initial_states(inputs) if states is None else states
        return inputs + states, inputs + states


@pytest.mark.parametrize(
    ("make", "inputs", "inner"),
    [
        (lambda: nn.MultiHeadAttention(8, 2), 1, "paddle.matmul"),
        (lambda: nn.Transformer(8, 2, 1, 1, 16, activation="gelu"), 2, "paddle.nn.functional.gelu"),
        (lambda: nn.Sequential(nn.Linear(8, 2), nn.ReLU()), 1, "paddle.nn.ReLU"),
        (lambda: nn.BiRNN(Cell(), nn.GRUCell(8, 8)), 1, "paddle.nn.GRUCell"),
    ],
)
def test_composite_layers_are_entered_and_no_tensor_comes_from_nowhere(make, inputs, inner):
    notebook = listen(in_eval(make()), *[draw(2, 3, 8)] * inputs)
    assert inner in notebook.names
    assert not notebook.unknown_tensors
    assert not [name for name in notebook.names if "_C_ops" in name]


def test_a_py_layer_is_one_call_that_is_never_exported():
    class Cube(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, values, power=3):
            return paddle.to_tensor(values.numpy() ** power)

    operation, _, _ = only_call(lambda x: Cube.apply(x), draw(3))
    assert (operation.name, operation.roles, operation.key) == ("Cube.apply", ("values",), None)
    assert operation.run([paddle.to_tensor([2.0])], {}).item() == 8


def test_values_that_leave_are_reads_and_printing_is_none():
    def function(x):
        return x.numpy(), x.tolist(), np.asarray(x), x.item(), float(x), int(x), bool(x), str(x), f"{x}"

    notebook = listen(function, paddle.to_tensor(2.0))
    assert notebook.reads == ["array"] * 3 + ["number"] * 4
    assert not notebook.calls


def test_an_array_in_an_operator_comes_in_as_data():
    notebook = listen(lambda x: x[:, np.array([2, 0])], draw(2, 3))
    assert [(operation.name, operation.imports) for operation, _, _ in notebook.calls] == [
        ("paddle.to_tensor", True),
        ("paddle.Tensor.__getitem__", False),
    ]


def test_a_write_replays_on_an_operand_that_takes_gradients():
    def function(x):
        x[0] = 5.0

    operation, _, _ = only_call(function, draw(3))
    x = paddle.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)
    written = operation.run([x], {})
    assert operation.writes == (0,)
    assert written.tolist() == [5, 2, 3]
    assert paddle.grad(written.sum(), x)[0].tolist() == [0, 1, 1]


def test_a_call_under_no_grad_passes_no_gradient_on_replay():
    operation, _, _ = only_call(paddle.no_grad()(lambda x: x * 2), draw(3))
    assert operation.run([paddle.to_tensor([1.0], stop_gradient=False)], {}).stop_gradient


def test_setting_stop_gradient_on_a_result_is_a_call():
    def function(x):
        x.stop_gradient = False
        y = x * 2
        y.stop_gradient = True

    notebook = listen(function, draw(3))
    assert notebook.names == ["paddle.Tensor.__mul__", "paddle.Tensor.stop_gradient"]
    operation, _, result = notebook.calls[1]
    assert result.stop_gradient
    assert operation.run([paddle.to_tensor([1.0], stop_gradient=False)], {}).stop_gradient


def test_other_threads_are_not_heard():
    results = []

    def function(x):
        thread = threading.Thread(target=lambda: results.append(x.exp()))
        thread.start()
        thread.join()
        return x.abs()

    assert listen(function, draw(3)).names == ["paddle.Tensor.abs"]
    assert len(results) == 1


class Small(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x):
        return F.relu(self.linear(concat([x, x]))) * 2


def test_a_to_static_model_is_recorded_as_its_python_code():
    assert listen(paddle.jit.to_static(Small(), full_graph=True), draw(1, 3)).names[:2] == [
        "paddle.concat",
        "paddle.nn.Linear",
    ]


def test_jit_save_and_introspection_work_under_the_hooks(tmp_path):
    model, x = Small(), draw(1, 3)
    expected = model(x)
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([1, 3])])
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "model"))(x), expected, atol=1e-6)
    assert "x" in inspect.signature(F.relu).parameters
