"""The model's own backward pass, in which the gradients of some recorded values are kept."""

import sys
import traceback
import uuid
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.converter import Tensor
from onnxdiff.core.layout import Layout, dense_strides
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.rerun import AccessListener
from onnxdiff.recording.trainer import Arrays
from onnxdiff.recording.value_gradients import GradientWatcher


@dataclass(frozen=True)
class WatchedPass:
    """A job for `Side.perform`, which gives the parameters' gradients and the watched values'."""

    upstream: Arrays
    watched: Container[str]
    replaced: Mapping[str, tuple[str, Layout]]
    """Values to overwrite as soon as they are made, each with the name and the layout of one of the `others`."""
    others: Arrays

    def __call__(self, side: Any) -> tuple[Arrays, Arrays]:
        converter, recording, seen = side.converter, side.recording, set[str]()
        watcher = GradientWatcher(converter, recording.tensors.path.with_name(f"{uuid.uuid4().hex}.tensors"))
        weights = {converter.traits(each).storage for each in converter.parameters(side.model).values()}

        def visit(access: int, tensor: Tensor, _: str) -> None:
            name = recording.accessed[access] if access < len(recording.accessed) else None
            if name is None or (traits := converter.traits(tensor)).shape != recording.capture.values[name].shape:
                raise NotEvaluable("the model took another path than in the recorded run")
            if name in seen:
                return
            seen.add(name)
            callers = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(sys._getframe()))
            if any(module.startswith(converter.bypassed) for module in callers):
                raise NotEvaluable("a part of the model has another backward pass while nobody listens")
            writable = traits.shape and traits.storage not in weights and traits.strides == dense_strides(traits.shape)
            if name in self.replaced and writable:
                (other, layout), whole = self.replaced[name], converter.rows(tensor, 0, traits.shape[0])
                converter.assign(whole, layout.to_a(self.others[other]))
            if name in self.watched:
                watcher.watch([name], [tensor])

        try:
            parameters = side.trainer.gradients(self.upstream, AccessListener(converter, visit))
        finally:
            watcher.close()
        if watcher.failure:
            raise watcher.failure
        return parameters, watcher.gradients
