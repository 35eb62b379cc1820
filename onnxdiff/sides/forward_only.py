"""The requests of a side that only a live framework can answer."""

from typing import Any, NoReturn

from onnxdiff.errors import NotEvaluable


class ForwardOnly:
    """A file takes no gradient and no step, so the judge counts those as not judged."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotEvaluable("only a live model can take a gradient, and this side is a file")

    differentiate = gradients = train = follow = _refuse

    def trace(self: Any) -> Any:
        return self.capture()

    def perform(self, job: Any, doing: str) -> NoReturn:
        raise NotEvaluable(f"{doing} takes a live model, and this side is a file")
