"""Two reversible ways to put a hook in front of Paddle's code."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

MakeHook = Callable[[FunctionType], Callable[..., Any]]
_ABSENT = object()

_TRAMPOLINE = """
def enclose({cells}):
    def trampoline(*args, _onnxdiff_hook, **kwargs):
        [{cells}]
        return _onnxdiff_hook(*args, **kwargs)
    return trampoline
"""


class Patch(NamedTuple):
    """An attribute of a class, a module or a function, as it is and as it is to be."""

    owner: Any
    name: str
    before: Any
    after: Any


@contextmanager
def applied(patches: Sequence[Patch]) -> Iterator[None]:
    done = 0
    try:
        for owner, name, _, after in patches:
            setattr(owner, name, after)
            done += 1
        yield
    finally:
        for owner, name, before, _ in reversed(patches[:done]):
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


def replacement(owner: Any, name: str, value: Any) -> Patch:
    return Patch(owner, name, vars(owner).get(name, _ABSENT), value)


def diversion(function: FunctionType, make_hook: MakeHook) -> list[Patch]:
    """Send every call of a Python function to a hook, which is made from an undiverted copy of the function.

    The function's code is swapped and its identity kept. Replacing a module's attribute would miss the references
    that were taken earlier: `from paddle import concat`, `self.act = F.relu`, a `partial`, a default argument.
    """
    code, defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = defaults
    original.__dict__.update(function.__dict__)
    return [
        # `inspect` follows `__wrapped__`, and `paddle.jit` reads signatures and source through it.
        replacement(function, "__wrapped__", original),
        Patch(function, "__kwdefaults__", defaults, {**(defaults or {}), "_onnxdiff_hook": make_hook(original)}),
        Patch(function, "__code__", code, _trampoline(len(code.co_freevars))),
    ]


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    return applied([replacement(owner, name, value)])


def diverted(function: FunctionType, make_hook: MakeHook) -> AbstractContextManager[None]:
    return applied(diversion(function, make_hook))


@cache
def _trampoline(cell_count: int) -> CodeType:
    """A function accepts only code that has as many free variables as its closure has cells."""
    cells = [f"cell{index}" for index in range(cell_count)]
    scope: dict[str, Any] = {}
    exec(compile(_TRAMPOLINE.format(cells=", ".join(cells)), __file__, "exec"), scope)
    # Tracebacks then point here, and not at whatever this file has on the template's line numbers.
    return scope["enclose"](*cells).__code__.replace(co_firstlineno=sys._getframe().f_lineno - 2)
