"""What the audit found out about one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Audit:
    result: Literal["clean", "opaque", "precision", "kernel", "exporter", "runtime"]
    """`opaque`: there is no fragment, or none that can be evaluated. `runtime`: ONNX Runtime alone is off."""
    excess: float = 0.0
    """The native result's largest error, as a multiple of its bound."""
    detail: str = ""
    """A sentence or two for the user: how far off, where in the tensor, an example element."""
    precision: str | None = None
    """The format whose emulation reproduces the call: `tf32`, `float16` or `bfloat16`."""

    @property
    def confirms_fragment(self) -> bool:
        """Whether the fragment says what the call is meant to compute. No other fragment is ever trusted."""
        return self.result not in ("opaque", "exporter")


class AuditsOnDemand(Sequence[Audit]):
    """Each call is audited when somebody first asks about it."""

    def __init__(self, audit: Callable[[int], Audit], calls: int) -> None:
        self._audit = audit
        self.done: list[Audit | None] = [None] * calls

    def __getitem__(self, index: Any) -> Any:
        self.done[index] = self.done[index] or self._audit(index)
        return self.done[index]

    def __len__(self) -> int:
        return len(self.done)
