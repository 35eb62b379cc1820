"""Two reversible ways to put a hook in front of Paddle's code."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FunctionType
from typing import Any

_ABSENT = object()

_TRAMPOLINE = """
def enclose({cells}):
    def trampoline(*args, _onnxdiff_hook, **kwargs):
        [{cells}]
        return _onnxdiff_hook(*args, **kwargs)
    return trampoline
"""


@contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute of a class or module."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def diverted(function: FunctionType, make_hook: Callable[[FunctionType], Callable[..., Any]]) -> Iterator[None]:
    """Send every call of a Python function to a hook, which is made from an undiverted copy of the function.

    The function's code is swapped and its identity kept. Replacing a module's attribute would miss the references
    that were taken earlier: `from paddle import concat`, `self.act = F.relu`, a `partial`, a default argument.
    """
    code, keyword_defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = keyword_defaults
    original.__dict__.update(function.__dict__)
    hook = make_hook(original)
    # `inspect` follows `__wrapped__`, and `paddle.jit` reads signatures and source through it.
    with replaced(function, "__wrapped__", original):
        function.__kwdefaults__ = {**(keyword_defaults or {}), "_onnxdiff_hook": hook}
        function.__code__ = _trampoline(len(code.co_freevars))
        try:
            yield
        finally:
            function.__code__, function.__kwdefaults__ = code, keyword_defaults


@cache
def _trampoline(cell_count: int) -> CodeType:
    """A function accepts only code that has as many free variables as its closure has cells."""
    cells = [f"cell{index}" for index in range(cell_count)]
    scope: dict[str, Any] = {}
    exec(compile(_TRAMPOLINE.format(cells=", ".join(cells)), __file__, "exec"), scope)
    # Tracebacks then point here, and not at whatever this file has on the template's line numbers.
    return scope["enclose"](*cells).__code__.replace(co_firstlineno=sys._getframe().f_lineno - 2)
