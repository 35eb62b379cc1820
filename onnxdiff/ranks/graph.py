"""The joined graph as it is built: its values, its calls and their audits."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import numpy as np

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Call, Capture, Value
from onnxdiff.core.graph import calls_behind, made_of
from onnxdiff.core.operations import is_collective
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.audit import audit_call
from onnxdiff.ranks.fragments import Builder
from onnxdiff.ranks.placement import Joined
from onnxdiff.recording.store import TensorWriter
from onnxdiff.reference.runtime import run_fragment


class JoinedGraph:
    def __init__(self, scratch: Path) -> None:
        self.values: dict[str, Value] = {}
        self.joined: dict[str, Joined] = {}
        self.calls: list[Call] = []
        self.audits: list[Audit] = []
        self.repaired: set[str] = set()
        """Values at and behind a fault that is reported. They are computed again as if it were mended."""
        self._store = TensorWriter(scratch / f"{uuid4().hex}.tensors")
        self.tensors = self._store.tensors

    def add_value(self, joined: Joined, like: Value, array: np.ndarray) -> None:
        self.joined[joined.name] = joined
        self.values[joined.name] = replace(like, name=joined.name, shape=joined.shape)
        self._store.add(joined.name, np.asarray(array, like.dtype))

    def add_call(self, call: Call, audit: Audit | None, build: Callable[[Builder], Sequence[str]] | None) -> None:
        """Without `build` the call keeps its fragment. Without `audit` its recorded results are audited here."""
        call = replace(call, index=len(self.calls))
        if build:
            try:
                call = self._built(call, build)
            except NotEvaluable as error:
                call, audit = replace(call, fragment=None, opaque_reason=str(error)), Audit("opaque", detail=str(error))
        if not self.repaired.isdisjoint(call.inputs):
            self.repaired.update(call.outputs)
            with suppress(NotEvaluable):
                if call.fragment and (audit is None or audit.confirms_fragment):
                    results = run_fragment(call.fragment, [self.tensors[name] for name in call.inputs])
                    for name, array in zip(call.outputs, results, strict=True):
                        self._store.add(name, array)
        self.calls.append(call)
        self.audits.append(audit or audit_call(Capture((), self.values, self.tensors, {}, {}, {}), call, None))

    def fuse(self) -> dict[Place, Place]:
        """Make one call of a reduction and the calls that give its partial sums, which the other model has none of.

        Gives the place of the fused call for each of those.
        """
        moved: dict[Place, Place] = {}
        whole = {name for name, each in self.joined.items() if each.placement != "apart"}
        capture, views = Capture(tuple(self.calls), self.values, self.tensors, {}, {}, {}), self._views()
        for last in capture.calls:
            if not whole.issuperset(last.outputs) or whole.issuperset(last.inputs):
                continue
            calls = [*calls_behind(capture, last.inputs, whole), last]
            products = [x for x in calls if any(y in views and len(self.values[y].shape) > 1 for y in x.inputs)]
            if len(products) > 1 or not all(x.fragment and self.audits[x.index].confirms_fragment for x in calls):
                continue
            main = products[0] if products else calls[0] if is_collective(last.place.op) else last
            self._fuse(calls, main)
            moved |= {each.place: main.place for each in calls}
        return moved

    def _fuse(self, calls: Sequence[Call], main: Call) -> None:
        def build(builder: Builder) -> list[str]:
            for call in calls:
                assert call.fragment
                results = builder.run(call.fragment, [builder.names[name] for name in call.inputs])
                builder.names.update(zip(call.outputs, results, strict=True))
            return results

        made, last = {name for call in calls for name in call.outputs}, calls[-1]
        roles = {name: role for x in calls for name, role in zip(x.inputs, x.roles, strict=True) if name not in made}
        fused = replace(main, index=last.index, inputs=tuple(roles), roles=tuple(roles.values()), outputs=last.outputs)
        self.calls[last.index] = self._built(fused, build)
        self.audits[last.index] = worst(self.audits[call.index] for call in calls)

    def _built(self, call: Call, build: Callable[[Builder], Sequence[str]]) -> Call:
        builder = Builder([self.values[name] for name in call.inputs])
        fragment = builder.fragment(build(builder), [self.values[name] for name in call.outputs])
        return replace(call, fragment=fragment, opaque_reason=None)

    def _views(self) -> set[str]:
        parameters = {name for name, value in self.values.items() if value.kind == "parameter"}
        return made_of(self.calls, parameters, lambda call: bool(call.inputs))


def worst(audits: Iterable[Audit]) -> Audit:
    return max(audits, key=lambda audit: (not audit.confirms_fragment, audit.result != "clean", audit.excess))
