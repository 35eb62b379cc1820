"""A collective as plain arithmetic on the values of the ranks in its group."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
import onnx

from onnxdiff.core.capture import Call
from onnxdiff.core.operations import is_collective, label, short_name
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.ranks.fragments import Builder
from onnxdiff.ranks.parts import Part, Step

_KINDS = {
    "allreduce": "reduce",
    "allgather": "gather",
    "allgathersingle": "gather",
    "allgatherintotensor": "gather",
    "reducescatter": "scatter",
    "reducescattersingle": "scatter",
    "reducescattertensor": "scatter",
    "broadcast": "broadcast",
    "cconcat": "concat",
    "csoftmaxwithcrossentropy": "loss",
}


def is_open(call: Call) -> bool:
    """Whether it is a collective as a rank recorded it. One that is joined already has its ONNX form."""
    return is_collective(call.place.op) and call.fragment is None


def kind_of(call: Call) -> str | None:
    return _KINDS.get(label(call.place.op)) if is_collective(call.place.op) else None


def check_collectives(part: Part) -> None:
    for call in part.capture.calls:
        if is_collective(call.place.op) and not kind_of(call):
            raise OnnxdiffError(
                f"Rank {part.ranks[0]} calls {short_name(call.place.op)} inside the model, which is not judged. Data "
                "and tensor parallelism are judged. Pipeline and expert parallelism are not."
            )


def peers_of(parts: Sequence[Part], step: Step, part: int) -> list[int]:
    """The parts that take part in this one's collective, in the group's order."""
    call, group = step[part], step[part].arguments.get("group")
    present = {parts[other].ranks: other for other in step if parts[other].batch == parts[part].batch}
    if not isinstance(group, list) or parts[part].ranks[0] not in group or any((x,) not in present for x in group):
        raise OnnxdiffError(
            f"{short_name(call.place.op)} at {call.place.file}:{call.place.line} spans the ranks {group}, which do not "
            "all call it there, or mix data with tensor parallelism. Such a job is not judged."
        )
    return [present[(rank,)] for rank in group]


def exchanged(
    builder: Builder, parts: Sequence[Part], step: Step, part: int, operands: Mapping[int, Sequence[str]]
) -> list[str]:
    """This part's results."""
    call, peers = step[part], peers_of(parts, step, part)
    kind, op, results = kind_of(call), str(call.arguments.get("op")), parts[part].values(call.outputs)
    if kind == "loss":
        logits = builder.node("Concat", *(operands[peer][0] for peer in peers), axis=-1)
        return [_cross_entropy(builder, logits, operands[part][1], call.arguments["ignore_index"], results[0].dtype)]
    if kind != "scatter" and any(len(operands[peer]) != 1 for peer in peers):
        raise NotEvaluable("it takes several tensors")
    if kind == "scatter":
        flat = [builder.node("Concat", *(builder.reshaped(x, (-1,)) for x in operands[peer]), axis=0) for peer in peers]
        shape = results[0].shape
        return [builder.cut(builder.reduced(op, flat, results[0].dtype), peers.index(part) * prod(shape), shape)]
    pieces = [operands[peer][0] for peer in peers]
    if kind == "reduce":
        return [builder.reduced(op, pieces, results[0].dtype)]
    if kind == "concat":
        return [builder.node("Concat", *pieces, axis=-1)]
    if kind == "broadcast":
        sources = [x for x, rank in zip(pieces, call.arguments["group"], strict=True) if rank == call.arguments["src"]]
        return (sources or pieces)[:1]
    return pieces if len(results) > 1 else [builder.reshaped(builder.node("Concat", *pieces, axis=0), results[0].shape)]


def _cross_entropy(builder: Builder, logits: str, labels: str, ignore_index: int, dtype: str) -> str:
    """Each sample's loss. The labels have the shape of the logits, with a last axis of length 1."""
    labels = builder.node("Cast", labels, to=onnx.TensorProto.INT64)
    ignored = builder.node("Equal", labels, np.array(ignore_index))
    classes = builder.node("Where", ignored, np.array(0), labels)
    picked = builder.node("GatherElements", builder.node("LogSoftmax", logits, axis=-1), classes, axis=-1)
    return builder.node("Where", ignored, np.zeros((), dtype), builder.node("Neg", picked))
