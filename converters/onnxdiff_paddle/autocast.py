"""The modes of a thread that change what a call computes: gradients and `auto_cast`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.base import core


@dataclass(frozen=True)
class Amp:
    """The state behind `paddle.amp.auto_cast`, which eager calls and static programs both obey."""

    level: Any = core.AmpLevel.O0
    dtype: str = "float32"
    promote: bool = False
    white_list: tuple[str, ...] = ()
    black_list: tuple[str, ...] = ()

    @classmethod
    def now(cls) -> "Amp":
        held = core._get_amp_attrs()
        if held._amp_level == core.AmpLevel.O0:
            return _OFF
        white, black = (tuple(sorted(names)) for names in core._get_amp_op_list())
        return cls(held._amp_level, held._amp_dtype, held._use_promote, white, black)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = Amp.now()
        self._set(before)
        try:
            yield
        finally:
            before._set(self)

    def _set(self, current: "Amp") -> None:
        if self == current:
            return
        held = core._get_amp_attrs()
        held._amp_level, held._amp_dtype, held._use_promote = self.level, self.dtype, self.promote
        # The lists are the whole process's, so a thread that only turns casting off leaves them to the others.
        if self.level != core.AmpLevel.O0:
            core._set_amp_op_list(set(self.white_list), set(self.black_list))


_OFF = Amp()


@dataclass(frozen=True)
class Modes:
    gradients: bool
    amp: Amp

    @classmethod
    def now(cls) -> "Modes":
        return cls(paddle.is_grad_enabled(), Amp.now())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A call that the model made under `no_grad` passes no gradient on replay either."""
        with nullcontext() if self.gradients else paddle.no_grad(), self.amp.applied():
            yield
