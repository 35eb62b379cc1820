"""Whether the parts of a stored capture fit each other, as those of a recorded one do by construction."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from onnxdiff.core import protos
from onnxdiff.core.capture import Call, Value
from onnxdiff.core.fragment import Fragment
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.evaluate import move
from onnxdiff.storage import schema, untrusted
from onnxdiff.storage.limits import Refused


def check_references(run: schema.RunEntry) -> None:
    """Every name is a value's, every result is made once, and nothing is read before it is made."""
    if missing := [key for key in ("framework", "version", "device") if not run.environment.get(key)]:
        raise Refused(f"its environment has no {missing[0]}")
    known = {name for name, value in run.values.items() if value.kind != "result"}
    for index, call in enumerate(run.calls):
        if len(call.roles) != len(call.inputs):
            raise Refused(f"call {index} has {len(call.inputs)} inputs and {len(call.roles)} roles")
        if unknown := [name for name in call.inputs if name not in known]:
            raise Refused(f"call {index} reads the value {unknown[0]}, which nothing before it gives")
        for name in call.outputs:
            if name in known or name not in run.values:
                raise Refused(f"call {index} gives the value {name}, which is not a new result")
            known.add(name)
        if call.fragment is None and call.audit.result != "opaque":
            raise Refused(f"call {index} has an audit and no fragment")
    named = [*run.inputs.values(), *run.outputs.values(), *run.state, *run.state.values(), *run.values]
    if unknown := [name for name in (*named, *(each.value for each in run.readouts)) if name not in known]:
        raise Refused(f"it names the value {unknown[0]}, which nothing gives")
    if made := [name for name in run.inputs.values() if run.values[name].kind == "result"]:
        raise Refused(f"its input {made[0]} is a call's result")


def read_fragment(path: Path, name: str) -> Fragment | None:
    """None for one that is harmless but invalid. That depends on the release of onnx, so it is no refusal."""
    data = path.read_bytes()
    try:
        model = untrusted.parsed(data)
        if untrusted.external_tensors(model):
            raise Refused("it refers to data in another file")
        if model.functions or model.graph.sparse_initializer:
            raise Refused("it has functions or sparse tensors")
        fragment = Fragment(data)
        try:
            onnx.checker.check_model(model)
            for node in model.graph.node:
                protos.attributes(node)
            _ = fragment.constants, fragment.inputs
        except (*untrusted.ONNX_ERRORS, TypeError, LookupError):
            return None
        untrusted.check_result_sizes(model)
    except Refused as error:
        raise Refused(f"{name} is refused, since {error}") from None
    return fragment


def fits(call: Call, values: Mapping[str, Value], tensors: Mapping[str, np.ndarray]) -> bool:
    """Whether the call has a fragment with its inputs and outputs."""
    fragment = call.fragment
    if fragment is None or len(fragment.model.graph.output) != len(call.outputs):
        return False
    if list(fragment.inputs) != [(values[name].shape, values[name].dtype) for name in call.inputs]:
        return False
    if not fragment.moves_only:
        return True
    # The matcher follows elements through such a fragment, and relies on where they end up.
    try:
        moved = move(fragment, [tensors[name] for name in call.inputs])
    except NotEvaluable:
        return True
    return [np.shape(array) for array in moved] == [values[name].shape for name in call.outputs]
