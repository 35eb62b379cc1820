"""`paddle.jit.to_static`, for `check --compiled`."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle.jit.dy2static.utils import infer_use_cinn_backend

from onnxdiff.converter import Compiler, OnnxdiffError
from onnxdiff_paddle.listening import Hooks, static_enabled

_NO_CINN = (
    "CINN was not tested: this build of Paddle does not offer it on this device, or it is turned off. "
    "The static program ran on Paddle's ordinary kernels."
)


def compiler(hooks: Hooks, backend: str | None) -> Compiler:
    if backend is not None:
        raise OnnxdiffError(f"The backend {backend!r} is for torch.compile. Leave --backend out for a Paddle model.")

    def run(layer: paddle.nn.Layer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # Without `full_graph`, whatever cannot be translated runs eagerly in silence, and seems to agree.
        with hooks.lifted(), static_enabled(True):
            return paddle.jit.to_static(layer, backend="CINN", full_graph=True)(*args, **kwargs)

    if infer_use_cinn_backend("CINN", paddle.static.BuildStrategy()):
        return Compiler("paddle.jit.to_static (CINN)", run)
    return Compiler("paddle.jit.to_static", run, _NO_CINN)
