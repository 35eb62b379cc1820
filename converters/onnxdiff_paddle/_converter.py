"""The `Converter` protocol, for PaddlePaddle."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import paddle

from onnxdiff.capture.converter import Compiler, Listener
from onnxdiff_paddle import _compiling, _export, _learning, _listening, _profiling, _state, _tensors
from onnxdiff_paddle._modes import Amp

# Paddle's functions are the whole process's, so all converters share one set of hooks.
_HOOKS = _listening.Hooks()


class PaddleConverter:
    name = "paddle"

    to_array = staticmethod(_tensors.to_array)
    to_tensor = staticmethod(_tensors.to_tensor)
    traits = staticmethod(_tensors.traits)
    assign = staticmethod(_tensors.assign)
    parameters = staticmethod(_state.parameters)
    random_state = staticmethod(_state.random_state)
    set_random_state = staticmethod(_state.set_random_state)
    environment = staticmethod(_state.environment)
    export = staticmethod(_export.export)
    with_backward = staticmethod(_learning.with_backward)
    saving_nothing = staticmethod(_learning.saving_nothing)
    copy = staticmethod(_learning.copy)
    pick = staticmethod(_learning.pick)
    backward = staticmethod(_learning.backward)
    take_gradient = staticmethod(_learning.take_gradient)
    set_gradient = staticmethod(_learning.set_gradient)
    optimizer = staticmethod(_learning.optimizer)
    kernels = staticmethod(_profiling.kernels)

    def __init__(self, amp: Amp | None = None) -> None:
        self._amp = amp

    def as_in_this_thread(self) -> "PaddleConverter":
        return self if Amp.now() == Amp() else PaddleConverter(Amp.now())

    @contextmanager
    def running(self, model: paddle.nn.Layer, *, train: bool, device: str | None) -> Iterator[str]:
        casting = self._amp.applied() if self._amp else nullcontext()
        with _state.running(model, train=train, device=device) as found, casting:
            yield found

    def without_gradients(self) -> AbstractContextManager[None]:
        return paddle.no_grad()

    def compiler(self, backend: str | None) -> Compiler:
        return _compiling.compiler(_HOOKS, backend)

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

    def unsaved(self, model: paddle.nn.Layer) -> set[str]:
        return {
            f"{path}.{name}".lstrip(".")
            for path, layer in self.modules(model).items()
            for name in layer._non_persistable_buffer_names_set
        }

    def save_weights(self, model: paddle.nn.Layer, path: Path) -> None:
        paddle.save(model.state_dict(), str(path))
