"""`torch.compile`, for `check --compiled`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch._dynamo.utils import counters

from onnxdiff.converter import Compiler, NotEvaluable, OnnxdiffError
from onnxdiff_torch.listening import unpatched


def compiler(backend: str | None) -> Compiler:
    backend = backend or "inductor"
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise OnnxdiffError(
            f"torch.compile has no backend {backend!r}. Choose one of {', '.join(torch.compiler.list_backends())}, "
            "or register it in the model file with torch._dynamo.register_backend."
        )
    return Compiler(f"torch.compile ({backend})", partial(_run, backend))


def _run(backend: str, layer: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with ExitStack() as stack:
        stack.enter_context(unpatched())
        # A listened run never takes attention's fast path, which gives other values at padded positions.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Otherwise a failed backend, or the ninth layer of one class, would run eagerly and seem to agree.
        stack.enter_context(torch._dynamo.config.patch(suppress_errors=False))
        torch.compiler.reset()
        stack.callback(torch.compiler.reset)
        before = counters["stats"]["unique_graphs"]
        try:
            result = torch.compile(layer, backend=backend)(*args, **kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        if counters["stats"]["unique_graphs"] == before:
            raise NotEvaluable("torch.compile made no graph, and ran all of it eagerly")
        return result
