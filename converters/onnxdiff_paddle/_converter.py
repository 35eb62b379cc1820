"""The `Converter` protocol, for PaddlePaddle."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import paddle

from onnxdiff.capture.converter import Listener
from onnxdiff_paddle import _export, _learning, _listening, _state, _tensors

# Paddle's functions are the whole process's, so all converters share one set of hooks.
_HOOKS = _listening.Hooks()


class PaddleConverter:
    name = "paddle"

    to_array = staticmethod(_tensors.to_array)
    to_tensor = staticmethod(_tensors.to_tensor)
    traits = staticmethod(_tensors.traits)
    assign = staticmethod(_tensors.assign)
    parameters = staticmethod(_state.parameters)
    running = staticmethod(_state.running)
    random_state = staticmethod(_state.random_state)
    set_random_state = staticmethod(_state.set_random_state)
    environment = staticmethod(_state.environment)
    export = staticmethod(_export.export)
    with_backward = staticmethod(_learning.with_backward)
    copy = staticmethod(_learning.copy)
    pick = staticmethod(_learning.pick)
    backward = staticmethod(_learning.backward)
    take_gradient = staticmethod(_learning.take_gradient)
    set_gradient = staticmethod(_learning.set_gradient)
    optimizer = staticmethod(_learning.optimizer)

    def prepare(self) -> AbstractContextManager[None]:
        return _HOOKS.held()

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        with _HOOKS.held(), _listening.listening(listener):
            yield

    def is_model(self, candidate: object) -> bool:
        return isinstance(candidate, paddle.nn.Layer)

    def is_tensor(self, candidate: object) -> bool:
        return isinstance(candidate, paddle.Tensor)

    def modules(self, model: paddle.nn.Layer) -> Mapping[str, paddle.nn.Layer]:
        return dict(model.named_sublayers(include_self=True))

    def save_weights(self, model: paddle.nn.Layer, path: Path) -> None:
        paddle.save(model.state_dict(), str(path))
