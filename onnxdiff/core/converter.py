"""What a framework must supply. Converters are found through the `onnxdiff.converters` entry points."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import onnx

from onnxdiff.core.capture import Arguments
from onnxdiff.errors import NotEvaluable

Tensor = Any
Model = Any
ReadInto = Literal["array", "number", "address"]
"""NumPy or a list; a Python number or truth value; the address of the memory, for a kernel to read or write."""


@dataclass(frozen=True)
class Traits:
    """What a replay must keep of a tensor besides its values, since a contiguous copy can hide a kernel's bug."""

    shape: tuple[int, ...]
    dtype: str
    """NumPy's or ml_dtypes' name."""
    device: str
    """`cpu` or `cuda:N`."""
    strides: tuple[int, ...]
    """In elements."""
    storage: int
    """Equal for tensors that share memory."""
    offset: int
    """In elements from the start of the storage."""
    requires_grad: bool


@dataclass(frozen=True)
class Statistics:
    """How a call normalises its first operand by that operand's own mean and variance."""

    scale: int | None
    """This and the next three are positions among the operands."""
    shift: int | None
    mean: int | None
    variance: int | None
    epsilon: float
    kept: float
    """The old value's share in a running statistic."""
    unbiased: bool
    """Whether the running variance takes in a variance that was divided by n - 1. A replay overrules it."""
    channels_last: bool = False
    per_instance: bool = False


@dataclass(frozen=True)
class Operation:
    """A native call without its tensors, so that it can be run again and exported."""

    name: str
    """As the user would write it: `torch.nn.Conv2d`, `paddle.nn.functional.gelu`, `paddle.Tensor.reshape`."""
    roles: tuple[str, ...]
    arguments: Arguments
    """With defaults filled in."""
    run: Callable[[Sequence[Tensor], Arguments], Any]
    """Makes the call on these operands, with these arguments replaced. It keeps no operand of the recorded run."""
    key: str | None
    """Equal for calls that compute the same function of their operands. None for one that is never exported."""
    writes: tuple[int, ...] = ()
    """Operands known to be written in place. Others are noticed too, but only when their values change."""
    imports: bool = False
    """It makes a tensor of an array or a list, which may have been computed from tensors that were read out."""
    random: bool = False
    """It draws from a generator of its own, which `Converter.random_state` does not cover."""
    statistics: Statistics | None = None
    """Exporters write such a call as inference, so its ONNX form is built from this instead."""
    differentiates: bool = False
    """It takes the gradient of its operands in the role `outputs` with respect to those in the role `inputs`."""
    spell: Callable[[Sequence[Any], Arguments], tuple[Sequence[Any], Mapping[str, Any]]] | None = None
    """The positional and keyword arguments that `run` would pass. The operands may be any library's."""


@dataclass(frozen=True)
class Example:
    """An operation with the operands that it had and the results that it gave, for export."""

    operation: Operation
    operands: tuple[np.ndarray, ...]
    traits: tuple[Traits, ...]
    results: tuple[Traits, ...]
    outputs: Callable[[Sequence[Tensor], Callable[[Any], bool]], list[Tensor]]
    """Runs the operation on these operands, and gives the tensors (by this test) that stand for `results`."""
    written: tuple[int, ...] = ()
    """The operands that it writes in place."""


@dataclass(frozen=True)
class Setting:
    """A hyperparameter, under the framework's own name. One that no value describes has None."""

    name: str
    value: Any
    by_parameter: Mapping[Any, Any] = field(default_factory=dict)
    """What some parameters get in its place, as through a group. A converter keys it by `id`, the engine by name."""
    is_factor: bool = False
    """A group states it as a multiple of `value`."""


class Optimizer(Protocol):
    """An optimizer together with its schedule."""

    @property
    def name(self) -> str: ...

    def settings(self) -> Mapping[str, Setting]:
        """Those for the next step, by what they mean: `learning_rate`, `epsilon`, `decay`, `beta1`, `clipping`..."""

    def change(self, meaning: str, value: Any) -> None:
        """Replace a setting before the first step, where that is possible. A mapping is by parameters' `id`."""

    def step(self, loss: float) -> None:
        """Update the parameters from their gradients, and then advance the schedule."""

    def look_ahead(self, steps: int) -> Mapping[str, Setting]:
        """Advance the schedule alone, at most to its end. Each setting that it can change has a list as its value."""

    def clipped(self) -> Mapping[int, Tensor]:
        """The gradients that a step would use after its own clipping, by their parameters' `id`."""


class Listener(Protocol):
    """What a converter tells of a running model. Whatever happens inside `call` or `read` is not listened to."""

    @property
    def busy(self) -> bool:
        """True inside `call` and `read`, where a converter must just run the framework's own code."""

    @property
    def only(self) -> Collection[str] | None:
        """The names of the operations that it needs, or None for all. To save time, the others need not be told."""

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        """Make the call through `proceed`, and give its result. Operands that it changed count as outputs."""

    def module(self, module: Model, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[[], Any]) -> Any:
        """Run a layer through `proceed`, and give its result. Every layer is told, also one that is a single call."""

    def read(self, tensor: Tensor, into: ReadInto, proceed: Callable[[], Any]) -> Any:
        """Values leave the framework."""

    def remark(self, message: str) -> None:
        """Pass something on to the report, at the current place."""


class LoopListener(Protocol):
    """What a converter tells of the user's own training loop."""

    def before_step(self, optimizer: Optimizer, parameters: Sequence[Tensor], scale: float = 1.0) -> None:
        """The optimizer itself will divide the gradients by `scale`."""

    def after_step(self) -> None: ...

    def skipped_step(self) -> None:
        """The scaled gradients overflowed, and the weights stay as they are."""

    def clipping(self, name: str, by: Literal["global norm", "norm", "value"], limit: float) -> None:
        """The function of this name is about to clip gradients."""

    def clipped(self, gradients: Mapping[int, Tensor]) -> None:
        """What a step that has begun will use in place of these parameters' gradients, by `id`."""

    def reducing(self, name: str, tensor: Tensor) -> None:
        """The function of this name is about to reduce the tensor over the ranks."""


class LoopRecorder(Listener, Protocol):
    """The listener inside the user's loop. Its calls are never run again, so custom functions are recorded opened."""

    in_loop: bool

    def exchange(self, name: str, operands: Sequence[Tensor], arguments: Arguments, proceed: Callable[[], Any]) -> None:
        """A collective, whose results `proceed` gives. The arguments are `op`, `group` (its ranks) and `src`."""

    def returned(self, name: str, tensors: Sequence[Tensor]) -> None:
        """These tensors, whose values the recorded calls gave, now take their gradients through this function."""

    def paused(self) -> AbstractContextManager[None]:
        """What runs inside is no part of the model."""

    def gathered(self, shard: Tensor, whole: Tensor) -> None:
        """The ranks have gathered a fully sharded parameter, and the model's calls read `whole` in its place."""


@dataclass(frozen=True)
class Compiler:
    name: str
    """For messages: `torch.compile (inductor)`."""
    run: Callable[[Model, Sequence[Any], Mapping[str, Any]], Any]
    """Compiles a layer afresh and calls it. Raises where nothing was compiled. It may change the layer's attributes."""
    caveat: str | None = None
    """What this compiler leaves untested."""


class LibraryModel(Protocol):
    """A model of a library whose files hold weights under other keys, or in other pieces, than the model does."""

    @property
    def prefix(self) -> str:
        """Its path and a dot, in a model that wraps it. The keys below are without this."""

    def as_loaded(self, stored: Mapping[str, Callable[[], np.ndarray]]) -> tuple[dict[str, np.ndarray], list[str]]:
        """What the library makes of a file's tensors, by the model's keys, and the keys that it has no use for."""

    def stored_keys(self) -> Mapping[str, str | None]:
        """For each key of the model, that under which the library stores it. None if it is not stored as it is."""

    def as_stored(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """What the library would write for these values of some of the model's keys."""


@dataclass(frozen=True)
class Served:
    """A session or a predictor that a model file's `build()` returns."""

    path: Path
    """The exported file that it runs."""
    run: Callable[[Mapping[str, np.ndarray]], Sequence[np.ndarray]]
    """From its inputs by name to its outputs in order, or `NotEvaluable`."""
    stand_in: Callable[[Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]], Any]
    """Makes an object with its methods, which runs the given function in its place."""


class Catalogue(Protocol):
    """What `onnxdiff search` starts from. All of it is read from the installed framework."""

    checks_inputs: bool
    """It raises for invalid inputs, so what it accepts is valid."""

    def examples(self) -> Mapping[str, Callable[[], None]]:
        """By the dotted name of the function that each one shows. None may use files, the network or processes."""

    def samples(self) -> Mapping[str, Callable[[], list[tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]]]]:
        """Single calls with their arguments, by a name such as `linalg.solve`. Other frameworks borrow them."""

    def functions(self, name: str) -> Mapping[str, Callable[..., Any]]:
        """Its functions of this name, by their dotted names, the likeliest first."""

    def start(self, seed: int) -> None:
        """In a forked process: seed the generator, and use one thread, since a pool does not survive the fork."""


class Converter(ABC):
    """Subclass this. The abstract methods are enough to compare forward passes. Each of the others adds a feature."""

    name: str
    """The framework's import name."""
    bypassed: tuple[str, ...] = ()
    """The modules that recompute or compile. While someone listens, the code that they are given just runs."""
    layer_class: type | None = None
    """The base of all layers. `onnxdiff record` finds a script's model by watching its `__call__`."""
    holds_large_weights = False
    """It has `rows` and `share`. Otherwise every weight is copied, and both models must fit in memory."""

    # Tensors and models

    @abstractmethod
    def is_model(self, candidate: object) -> bool: ...

    @abstractmethod
    def is_tensor(self, candidate: object) -> bool: ...

    @abstractmethod
    def to_array(self, tensor: Tensor) -> np.ndarray:
        """The values on the host. The array may share memory with the tensor."""

    @abstractmethod
    def to_tensor(self, array: np.ndarray, device: str, like: Traits | None = None) -> Tensor:
        """A copy in the array's dtype. It takes `like`'s gradient flag, and its strides if the shapes are equal."""

    @abstractmethod
    def traits(self, tensor: Tensor) -> Traits: ...

    @abstractmethod
    def modules(self, model: Model) -> Mapping[str, Model]:
        """Every layer by dotted path, the model itself under ``."""

    @abstractmethod
    def parameters(self, model: Model) -> Mapping[str, Tensor]:
        """Parameters and buffers by dotted path. A tied one stands once."""

    def state(self, model: Model) -> Mapping[str, Tensor]:
        """The model's own tensors by their keys in a checkpoint. A tied one stands under each."""
        return self.parameters(model)

    def buffers(self, model: Model) -> Collection[Tensor]:
        """Those of the parameters that no optimizer trains."""
        return ()

    def noting_predictors(self) -> AbstractContextManager[None]:
        """Held while a model file is loaded, for a framework whose predictors do not tell which file they run."""
        return nullcontext()

    def served(self, candidate: object) -> Served | None:
        """None for anything but a predictor of this framework."""
        return None

    def unsaved(self, model: Model) -> Collection[str]:
        """The paths of the buffers that a checkpoint leaves out."""
        return ()

    def library_model(self, model: Model) -> LibraryModel | None:
        """The one library model that this is or wraps, so that the library's folders load and convert."""
        return None

    def assign(self, tensor: Tensor, array: np.ndarray) -> None:
        """Overwrite a parameter's values in place."""
        raise self._cannot("change weights")

    def save_weights(self, model: Model, path: Path) -> None:
        """Write a checkpoint in the framework's own format."""
        raise self._cannot("save weights")

    def rows(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        """A view that `assign` can write to, without a later backward pass refusing the tensor as changed."""
        raise self._cannot("write to a part of a tensor")

    def share(self, tensor: Tensor, array: np.ndarray) -> None:
        """Give up a contiguous CPU tensor's own memory for that of this array, which has its shape and dtype."""
        raise self._cannot("move weights to a file")

    # Running and recording

    @abstractmethod
    def running(self, model: Model, *, train: bool, device: str | None) -> AbstractContextManager[str]:
        """Put the model in this mode and on this device, and give the device that it is on.

        On leaving, every layer's mode, the devices, the gradients and the random generators are as they were.
        """

    @abstractmethod
    def listening(self, listener: Listener) -> AbstractContextManager[None]:
        """Tell the listener of everything that this thread runs."""

    @abstractmethod
    def environment(self) -> Mapping[str, str]:
        """`version`, the exporter's version, and the settings that change results."""

    def prepare(self) -> AbstractContextManager[None]:
        """Held from before the user's file is imported until after its last run."""
        return nullcontext()

    def unpatched(self) -> AbstractContextManager[None]:
        """Take out what `prepare` has put in. A model that fails is run so once more, to learn whose fault it is."""
        return nullcontext()

    def as_in_this_thread(self) -> "Converter":
        """A converter whose `running` brings this thread's settings along, such as autocast."""
        return self

    def on_device(self, model: Model, device: str) -> AbstractContextManager[None]:
        """Keep the parameters and buffers there, so that `running` need not move them for every request."""
        return nullcontext()

    def default_device(self, device: str) -> AbstractContextManager[None]:
        """Have new tensors and layers land there, as far as the framework picks a device for them."""
        return nullcontext()

    def random_state(self) -> Any:
        """The state of the framework's generators, comparable with `==`."""
        return None

    def set_random_state(self, state: Any) -> None:
        """Put back what `random_state` gave."""
        return None

    def export(self, examples: Sequence[Example]) -> list[onnx.ModelProto | str]:
        """For each example, a model with its operands as inputs and its results as outputs, or why there is none."""
        return [f"the converter for {self.name} has no exporter"] * len(examples)

    def kernels(self, run: Callable[[], object]) -> Sequence[str]:
        """The names of the GPU kernels that `run` launches."""
        raise self._cannot("profile")

    def compiler(self, backend: str | None) -> Compiler:
        """None is the framework's default backend. Raises `OnnxdiffError` for one that it does not know."""
        raise self._cannot("compile")

    def catalogue(self) -> Catalogue | None:
        return None

    # Gradients and optimizers

    def without_gradients(self) -> AbstractContextManager[None]:
        """Some models run only with gradients off."""
        return nullcontext()

    def saving_nothing(self) -> AbstractContextManager[None]:
        """Leave gradients on, and drop what is saved for them. Taking a gradient that needs it raises."""
        return nullcontext()

    def with_backward(self, model: Model) -> AbstractContextManager[None]:
        """Make the layers that have no backward pass in eval mode keep what it needs, and still compute the same."""
        return nullcontext()

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy that can be written to, and that passes its gradient back."""
        raise self._cannot("take gradients")

    def pick(self, tensors: Sequence[Tensor], positions: np.ndarray) -> Tensor:
        """These elements of the tensors, flattened and joined. The gradient is passed back."""
        raise self._cannot("take gradients")

    def backward(self, outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> None:
        """Add to the gradients of the leaves behind these outputs."""
        raise self._cannot("take gradients")

    def take_gradient(self, tensor: Tensor) -> np.ndarray | None:
        """Remove a leaf's gradient, and give it."""
        raise self._cannot("take gradients")

    def set_gradient(self, tensor: Tensor, gradient: Tensor | None) -> None:
        """Give a leaf this gradient, or with None remove the one that it has."""
        if gradient is not None:
            raise self._cannot("take steps")

    def optimizer(self, made: Any, scheduler: Any) -> Optimizer | None:
        """None if `made` is no optimizer of this framework."""
        raise self._cannot("take steps")

    # The user's own training loop

    def gradients_on(self) -> bool:
        return False

    def gradient(self, tensor: Tensor) -> Tensor | None:
        return None

    def watch_gradient(self, tensor: Tensor, tell: Callable[[Tensor], None]) -> Callable[[], object]:
        """Tell of each gradient that reaches the tensor's present value, until the returned function is called."""
        raise self._cannot("watch gradients")

    def watching_loop(self, listener: LoopListener) -> AbstractContextManager[None]:
        """Tell the listener of each optimizer's step, and of each reduction over the ranks."""
        return nullcontext()

    def rank(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return 0, 1

    def unwrapped(self, model: Model) -> Model:
        """The model inside a wrapper for data parallelism."""
        return model

    def is_fully_sharded(self, layer: Model) -> bool:
        """Whether it shards its weights in a way that cannot be recorded."""
        return False

    def shard_of(self, tensor: Tensor) -> tuple[tuple[int, ...], tuple[slice, ...]]:
        """For a parameter that `LoopRecorder.gathered` is told of: its whole shape, and where this rank's part lies."""
        raise self._cannot("shard weights")

    def optimized(self) -> Collection[Tensor]:
        """The parameters of all this process's optimizers."""
        return ()

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part of a distributed tensor. Any other tensor is its own."""
        return tensor

    def _cannot(self, what: str) -> NotEvaluable:
        return NotEvaluable(f"the converter for {self.name} cannot {what}")
