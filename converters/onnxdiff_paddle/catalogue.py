"""What `onnxdiff search` starts from in Paddle: the examples in the installed docstrings."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

import paddle
from paddle.base import core

from onnxdiff_paddle import names

_NAMESPACES = ("paddle", "paddle.nn.functional", "paddle.linalg", "paddle.fft", "paddle.signal", "paddle.Tensor")
_CALLS_OF_A_WRAPPER = 6
_MODULES = {"paddle", "numpy", "math"}
# Files, the network, other processes, and switches that would stay set for the cases.
_LEFT_OUT = re.compile(
    r"\b(open|exec|__import__|os|sys|io|jit|static|hub|distributed|fleet|datasets|utils|profiler|inference|Model)\b"
    r"|save|load|file|pretrained|http|spawn|_static|set_device|set_flags|set_default|set_grad_enabled",
    re.IGNORECASE,
)


class PaddleCatalogue:
    checks_inputs = False  # Many kernels read past the end of an operand that does not fit.

    def examples(self) -> Mapping[str, Callable[[], None]]:
        texts: dict[str, str] = {}
        for name in _documented():
            with suppress(AttributeError):
                texts.setdefault(inspect.getdoc(resolve_name(name)) or "", name)
        found = {name: statements_in(text) for text, name in texts.items()}
        return {name: partial(_run, statements) for name, statements in found.items() if statements}

    def samples(self) -> Mapping[str, Callable[[], list[Any]]]:
        return {}

    def functions(self, name: str) -> Mapping[str, Callable[..., Any]]:
        found = {}
        for op in (f"paddle.{name}", *(f"{home}.{name.rpartition('.')[2]}" for home in _NAMESPACES)):
            with suppress(AttributeError, ValueError):
                if inspect.isroutine(function := resolve_name(op.replace(".", ":", 1))):
                    found[op] = function
        return found

    def start(self, seed: int) -> None:
        _use_one_thread()
        core.default_cpu_generator().manual_seed(seed)


@cache
def _use_one_thread() -> None:
    core.set_num_threads(1)  # It takes as long as a whole case.


def statements_in(docstring: str) -> list[str]:
    """Those of the examples that only compute."""
    statements = []
    for block in re.split(r"\.\. code-block::", docstring):
        lines = re.findall(r"^ *(>>>|\.\.\.) (.*)$", block, re.MULTILINE)
        code = "".join(f"{chr(0) if prompt == '>>>' else ''}{line}\n" for prompt, line in lines)
        plain = re.sub(r"#.*", "", code)
        imported = set(re.findall(r"\bfrom (\w+)", plain)) | set(
            re.findall(r"(?:^|\0) *import (\w+)", plain, re.MULTILINE)
        )
        if imported <= _MODULES and not _LEFT_OUT.search(plain):
            statements += code.split("\0")[1:]
    return statements


def _documented() -> Iterator[str]:
    """The functions, the methods, and the layers that hold weights or do more than call a function."""
    functions = sorted(names.public_functions().values())
    yield from functions
    for home in _NAMESPACES[:-1]:
        yield from (f"{home}.{name}" for name in sorted(vars(resolve_name(home)).keys() & vars(paddle._C_ops).keys()))
    yield from (f"paddle.Tensor.{name}" for name in sorted(names.tensor_methods()))
    for name, layer in sorted(vars(paddle.nn).items()):
        if inspect.isclass(layer) and names.is_builtin_leaf(layer) and (_has_weights(layer) or not _only_wraps(layer)):
            yield f"paddle.nn.{name}"


def _has_weights(layer: Any) -> bool:
    """A function's own example often leaves the weights out."""
    return "weight_attr" in inspect.signature(layer).parameters


def _only_wraps(layer: Any) -> bool:
    called = set(re.findall(r"(\w+)\(", inspect.getsource(layer.forward))) if hasattr(layer, "forward") else set()
    return len(called) <= _CALLS_OF_A_WRAPPER and not called.isdisjoint(vars(paddle.nn.functional))


def _run(statements: list[str]) -> None:
    variables = {"print": lambda *_, **__: None}
    for statement in statements:
        with suppress(Exception):  # Some show an error, or need a GPU.
            exec(statement, variables)


CATALOGUE = PaddleCatalogue()
