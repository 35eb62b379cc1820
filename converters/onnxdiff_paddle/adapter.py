"""The `Converter`, for PaddlePaddle."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import paddle

from onnxdiff.converter import Catalogue, Compiler, Converter, Listener
from onnxdiff_paddle import compiling, export, listening, predictor, profiling, state, tensors, training, watching
from onnxdiff_paddle.autocast import Amp
from onnxdiff_paddle.catalogue import CATALOGUE

# Paddle's functions are the whole process's, so all converters share one set of hooks.
_HOOKS = listening.Hooks()


class PaddleConverter(Converter):
    name = "paddle"
    holds_large_weights = True

    is_tensor = staticmethod(tensors.is_tensor)
    to_array = staticmethod(tensors.to_array)
    to_tensor = staticmethod(tensors.to_tensor)
    traits = staticmethod(tensors.traits)
    assign = staticmethod(tensors.assign)
    rows = staticmethod(tensors.rows)
    share = staticmethod(tensors.share)
    parameters = staticmethod(state.parameters)
    on_device = staticmethod(state.on_device)
    default_device = staticmethod(state.default_device)
    random_state = staticmethod(state.random_state)
    set_random_state = staticmethod(state.set_random_state)
    environment = staticmethod(state.environment)
    export = staticmethod(export.export)
    with_backward = staticmethod(training.with_backward)
    saving_nothing = staticmethod(training.saving_nothing)
    copy = staticmethod(training.copy)
    pick = staticmethod(training.pick)
    backward = staticmethod(training.backward)
    take_gradient = staticmethod(training.take_gradient)
    set_gradient = staticmethod(training.set_gradient)
    optimizer = staticmethod(training.optimizer)
    kernels = staticmethod(profiling.kernels)
    noting_predictors = staticmethod(predictor.noting_programs)
    served = staticmethod(predictor.served)
    bypassed = watching.BYPASSED
    watch_gradient = staticmethod(watching.watch_gradient)
    gradient = staticmethod(watching.gradient)
    watching_loop = staticmethod(watching.watching_loop)
    rank = staticmethod(watching.rank)
    unwrapped = staticmethod(watching.unwrapped)
    is_fully_sharded = staticmethod(watching.is_fully_sharded)
    optimized = staticmethod(watching.optimized)
    layer_class = paddle.nn.Layer
    local = staticmethod(watching.local)
    gradients_on = staticmethod(paddle.is_grad_enabled)

    def __init__(self, amp: Amp | None = None) -> None:
        self._amp = amp

    def as_in_this_thread(self) -> "PaddleConverter":
        return self if Amp.now() == Amp() else PaddleConverter(Amp.now())

    @contextmanager
    def running(self, model: paddle.nn.Layer, *, train: bool, device: str | None) -> Iterator[str]:
        casting = self._amp.applied() if self._amp else nullcontext()
        with state.running(model, train=train, device=device) as found, casting:
            yield found

    def without_gradients(self) -> AbstractContextManager[None]:
        return paddle.no_grad()

    def compiler(self, backend: str | None) -> Compiler:
        return compiling.compiler(_HOOKS, backend)

    def catalogue(self) -> Catalogue:
        return CATALOGUE

    def prepare(self) -> AbstractContextManager[None]:
        return _HOOKS.held()

    def unpatched(self) -> AbstractContextManager[None]:
        return _HOOKS.lifted()

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        with _HOOKS.held(), listening.listening(listener):
            yield

    def is_model(self, candidate: object) -> bool:
        return isinstance(candidate, paddle.nn.Layer)

    def modules(self, model: paddle.nn.Layer) -> Mapping[str, paddle.nn.Layer]:
        return dict(model.named_sublayers(include_self=True))

    def unsaved(self, model: paddle.nn.Layer) -> set[str]:
        return {
            f"{path}.{name}".lstrip(".")
            for path, layer in self.modules(model).items()
            for name in layer._non_persistable_buffer_names_set
        }

    def state(self, model: paddle.nn.Layer) -> Mapping[str, paddle.Tensor]:
        return model.state_dict()

    def buffers(self, model: paddle.nn.Layer) -> list[paddle.Tensor]:
        return model.buffers()

    def save_weights(self, model: paddle.nn.Layer, path: Path) -> None:
        paddle.save(model.state_dict(), str(path))


converter = PaddleConverter()
