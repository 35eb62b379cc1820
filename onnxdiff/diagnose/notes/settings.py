"""Point out where two sides run on other devices, or under other settings that change results there."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.capture import Capture
from onnxdiff.core.mode import Mode
from onnxdiff.core.registry import framework_named
from onnxdiff.core.report import Cause, Finding, SideName

Environment = Mapping[str, str]

_FIRST_WITH_TF32 = 8  # the compute capability of Ampere
_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
_FORMATS = {"tf32": "TF32", "True": "TF32", "bf16": "bfloat16"}
_SWITCHES = {"True": "on", "1": "on", "False": "off", "0": "off"}


@dataclass(frozen=True)
class _State:
    meaning: str
    """Equal where two frameworks mean the same."""
    source: str = ""
    """The setting in the framework's own words."""

    def __str__(self) -> str:
        return f"{self.meaning} ({self.source})" if self.source else self.meaning


@dataclass(frozen=True)
class _Topic:
    name: str
    read: Callable[[Environment], _State | None]
    """None where the environment does not say, or where the setting does nothing on its device."""
    cause: Cause = "rounding"


def setting_notes(a: Capture, b: Capture) -> Sequence[Finding]:
    environments = a.environment, b.environment
    return (*_device_notes(*environments), *_dtype_notes(a, b), *_topic_notes(*environments))


def on_gpu(environment: Environment) -> bool:
    return environment.get("device", "").startswith("cuda")


def _device_notes(a: Environment, b: Environment) -> Iterator[Finding]:
    for side, here, there in (("a", a, b), ("b", b, a)):
        # An .onnx file has no device of its own, so nobody left it anywhere.
        if here.get("device") == "cpu" and on_gpu(there) and here.get("framework") != "onnxruntime":
            yield Finding(
                "rounding",
                f"Side {side} ran on the CPU, and the other on {there['device']}. Their kernels round differently.",
                fix=f"If side {side} was left on the CPU by mistake, move it, or pass --device-{side} cuda.",
            )


def _dtype_notes(a: Capture, b: Capture) -> Iterator[Finding]:
    """Such a pair can match while its outputs are a percent apart, and a stray autocast must not pass in silence."""
    for dtype in ("float16", "bfloat16"):
        in_a, in_b = (
            [call.place for call in capture.calls if any(capture.values[name].dtype == dtype for name in call.outputs)]
            for capture in (a, b)
        )
        if bool(in_a) != bool(in_b):
            side: SideName = "a" if in_a else "b"
            yield Finding(
                "precision",
                f"Only side {side} computes in {dtype}, from here on. Its calls in {dtype} are judged by that dtype's "
                "bound, which hides a fault as small as its rounding.",
                next(iter(in_a), None),
                next(iter(in_b), None),
                side=side,
                fix=f"If that is not meant, run side {side} in float32 and without autocast.",
            )


def _topic_notes(a: Environment, b: Environment) -> Iterator[Finding]:
    for topic in _TOPICS:
        first, second = topic.read(a), topic.read(b)
        if first and second and first.meaning != second.meaning:
            yield Finding(topic.cause, f"The sides differ in {topic.name}. Side a: {first}. Side b: {second}.")


def _first(environment: Environment, keys: Iterable[str]) -> tuple[str, str] | None:
    """The value of the first of these settings that is recorded, and the words for it."""
    return next(((environment[key], f"{key}={environment[key]}") for key in keys if key in environment), None)


def _keys(environment: Environment, topic: str) -> Sequence[str]:
    return framework_named(environment.get("framework", "")).settings.get(topic, ())


def _format(topic: str) -> Callable[[Environment], _State | None]:
    def read(environment: Environment) -> _State | None:
        if not on_gpu(environment):
            if environment.get("device") != "cpu":
                return None
            # Next to no CPU has TF32, so allowing it there changes nothing.
            found = _first(environment, _keys(environment, f"{topic} on cpu"))
            return _State("bfloat16", found[1]) if found and found[0] == "bf16" else _State("float32", "on the CPU")
        if environment.get(_OVERRIDE) == "0":
            return _State("float32", f"{_OVERRIDE}=0")
        generation = environment.get("compute_capability", "").partition(".")[0]
        if generation.isdecimal() and int(generation) < _FIRST_WITH_TF32:
            return _State("float32", "its GPU has no TF32")
        found = _first(environment, _keys(environment, topic))
        return _State(_FORMATS.get(found[0], "float32"), found[1]) if found else None

    return read


def _switch(topic: str, cpu_too: bool = False) -> Callable[[Environment], _State | None]:
    """On if any of the topic's settings is."""

    def read(environment: Environment) -> _State | None:
        found = _first(
            environment,
            sorted(_keys(environment, topic), key=lambda key: _SWITCHES.get(environment.get(key, "")) != "on"),
        )
        return (
            _State(_SWITCHES.get(found[0], found[0]), found[1]) if found and (cpu_too or on_gpu(environment)) else None
        )

    return read


def _of_gpu(key: str) -> Callable[[Environment], _State | None]:
    return lambda environment: _State(environment[key]) if on_gpu(environment) and key in environment else None


def _recurrent_format(environment: Environment) -> _State | None:
    """Against a CPU, the note on convolutions has said it already."""
    return _format("rnn")(environment) if on_gpu(environment) else None


def _like_torch(environment: Environment) -> _State | None:
    if (framework := framework_named(environment.get("framework", ""))).rounds_like_torch:
        return _State("on", f"it is {framework.title}") if on_gpu(environment) else None
    return _switch("compatible", cpu_too=True)(environment)


_TOPICS = (
    _Topic("the format that float32 convolutions may use", _format("conv"), "precision"),
    _Topic("the format that float32 matrix products may use", _format("matmul"), "precision"),
    _Topic("the format that float32 recurrent layers may use", _recurrent_format, "precision"),
    _Topic("their GPUs", _of_gpu("gpu")),
    _Topic("their versions of CUDA", _of_gpu("cuda")),
    _Topic("their versions of cuDNN", _of_gpu("cudnn")),
    _Topic("the use of cuDNN", _switch("cudnn")),
    _Topic("cuDNN's search for the fastest kernel", _switch("search")),
    _Topic("the use of deterministic kernels", _switch("determinism")),
    _Topic("the use of kernels that round as torch's do", _like_torch),
    _Topic("the use of oneDNN", _switch("onednn", cpu_too=True)),
    _Topic("the use of strided kernels", _switch("strides", cpu_too=True)),
)


def mode_notes(*models: Any, mode: Mode) -> Iterator[Finding]:
    """Live models that differ in mode give other results in the user's own hands, whatever the comparison finds."""
    found = [getattr(model, "training", None) for model in models]
    if set(found) == {True, False}:
        first, second, used = ("train" if each else "eval" for each in (*found, mode.train))
        message = f"Model a is in {first} mode and model b in {second} mode. Both were compared in {used} mode."
        yield Finding("definition", message, fix="Call eval() on both, or train() on both, before you run them.")
