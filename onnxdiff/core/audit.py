"""What the audit found out about one call."""

from dataclasses import dataclass
from typing import Literal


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
