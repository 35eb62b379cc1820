"""Make one part of several: join their calls, and then their outputs, state, gradients and update."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import numpy as np

from onnxdiff.core.arrays import is_float, relative_gap, rms
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import STATE, Observable
from onnxdiff.core.graph import calls_behind
from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import is_collective
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding
from onnxdiff.core.result import Result, doubted, observed
from onnxdiff.core.text import listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.ranks.batches import joined_inputs
from onnxdiff.ranks.gradients import Gradients, differ
from onnxdiff.ranks.join import Joiner
from onnxdiff.ranks.parts import Part, all_same, ranks_of
from onnxdiff.ranks.placement import Shard
from onnxdiff.recording.store import TensorWriter
from onnxdiff.reference import tolerances

REPLICAS = Observable("state", "what the ranks must share")
_PYTHON = Observable("readout", "the Python values of each rank")


def join_parts(parts: Sequence[Part], batch: Mapping[str, Shard], other: Capture | None, scratch: Path) -> Part:
    """`other` is the run that the result will be compared with. Findings have their places on side a."""
    if len(parts) == 1:
        return parts[0]
    joiner, first = Joiner(parts, batch, other, scratch), parts[0].capture
    joiner.run()
    graph, gradients = joiner.graph, Gradients(joiner)
    findings = [*_unequal_weights(joiner), *joiner.findings]
    result = sum((part.result for part in parts), _python_values(joiner))
    outputs = {}
    for path in first.outputs:
        outputs[path], said = _output(joiner, gradients, path, other)
        findings += () if findings else said.findings
        result += replace(said, claims=tuple(claim for claim in said.claims if not claim.differs))
    state = {name: joiner.values[0, last] for name, last in first.state.items()}
    if own := [name for name, value in state.items() if value.placement == "apart" or name in joiner.unequal]:
        message = f"Each call keeps its own {listed(own, 3)}, which was not judged."
        result += doubted(STATE, Finding("unexplained", message, phase="state"))
    trained = not (findings or result.differs) and all(part.capture.gradients is not None for part in parts)
    findings += gradients.findings() if trained else []
    read = [replace(x, value=y.name) for x in first.readouts if (y := joiner.values[0, x.value]).placement != "apart"]
    moved, kept = graph.fuse(), {name: value.name for name, value in state.items() if name not in own}
    capture = replace(first, calls=tuple(graph.calls), values=graph.values, tensors=graph.tensors, outputs=outputs)
    calls = calls_behind(capture, [*outputs.values(), *kept.values(), *(each.value for each in read)])
    made = {name: index for index, call in enumerate(calls) for name in call.outputs}
    capture = replace(
        capture,
        calls=tuple(replace(call, index=index) for index, call in enumerate(calls)),
        values={name: value for name, value in graph.values.items() if name in made or value.kind != "result"},
        readouts=tuple(replace(each, before_call=made.get(each.value, -1) + 1) for each in read),
        remarks=tuple(dict.fromkeys(remark for part in parts for remark in part.capture.remarks)),
        state=kept,
        gradients=None,
        update=None,
    )
    if trained and not findings:
        store = TensorWriter(scratch / f"{uuid4().hex}.tensors")
        for name, array in gradients.joined():
            if name in capture.values:
                store.add(name, np.asarray(array))
        capture = replace(capture, gradients=store.tensors, update=gradients.update())
    audits = tuple(graph.audits[call.index] for call in calls)
    holders = [part.ranks for part in parts]
    shards = {name: each for name, each in parts[0].shards.items() if first.values[name].kind == "parameter"}
    shards |= {
        x: (y, holders) for x, y in graph.joined.items() if isinstance(y.placement, Shard) and x in capture.values
    }
    lone = {
        call.place: tuple(rank for each in step for rank in holders[each])
        for step in joiner.steps
        for index, call in step.items()
        if len(step) < len(parts) and parts[index].graph.parameter_views.isdisjoint(call.inputs)
    }
    return Part(
        replace(parts[0].stored, inputs=joined_inputs(parts, batch), capture=capture, audits=audits),
        tuple(sorted({rank for part in parts for rank in part.ranks})),
        parts[0].batch,
        result + observed(REPLICAS, findings),
        {moved.get(x, x): y for each in (*(p.suspects for p in parts), joiner.suspects) for x, y in each.items()},
        shards,
        (*parts[0].guessed, *joiner.guessed),
        (*parts[0].lost, *joiner.lost),
        {**parts[0].lone, **lone},
    )


def _python_values(joiner: Joiner) -> Result:
    """The joined run has only those that all parts agree on."""
    first, *others = (part.capture for part in joiner.parts)
    read = [[each.tensors[x.value] for x in each.readouts] for each in (first, *others)]
    same = len(set(map(len, read))) == 1 and all(map(all_same, zip(*read, strict=True)))
    if same and all(repr(each.literals) == repr(first.literals) for each in others):
        return Result()
    message = "The model reads or keeps Python values that differ between the ranks or calls. They were not judged."
    place = first.readouts[0].place if first.readouts and not same else None
    return doubted(_PYTHON, Finding("unexplained", message, place))


def _unequal_weights(joiner: Joiner) -> Iterator[Finding]:
    parts, found, odd = joiner.parts, [], []
    for name in joiner.unequal:
        first, *others = (part.capture.tensors[name] for part in parts)
        if any(each.shape != first.shape for each in others):
            raise OnnxdiffError(
                f"{name} has another shape on each rank, and is no shard of a matrix. It is not judged."
            )
        apart = [x for x, y in zip(parts[1:], others, strict=True) if relative_gap(first, y) > tolerances.LAST_BITS]
        if apart and name not in parts[0].capture.state:  # Running statistics follow each rank's own samples.
            found.append(name)
            odd += apart
    if found and joiner.divides_batch and any(is_collective(x.place.op) for x in parts[0].graph.calls):
        raise OnnxdiffError(
            f"The ranks differ in their inputs and in {found[0]}, and exchange tensors inside the model. Fully sharded "
            "weights, expert parallelism and inputs that are split along the sequence are not judged."
        )
    if found:
        yield Finding(
            "weights",
            f"Replicas that should be equal are not: {listed(found, 3)} on {ranks_of(odd)} and on "
            f"{ranks_of(parts[:1])} differ. The rest was judged with the weights of {ranks_of(parts[:1])}.",
            joiner.unequal[found[0]],
            fix="Load one checkpoint on every rank, or broadcast the replicated weights before the first step.",
        )


def _output(joiner: Joiner, gradients: Gradients, path: str, other: Capture | None) -> tuple[str, Result]:
    """Parts of a batch each return their own loss, which are averaged. Ranks with one input must return the same."""
    parts, name = joiner.parts, output_name(path)
    names = {index: part.capture.outputs[path] for index, part in enumerate(parts)}
    values, arrays = {joiner.values[key] for key in names.items()}, joiner.arrays(names)
    if len(values) == 1 and (value := values.pop()).placement != "apart":
        message = f"Each of {ranks_of(parts)} returns a piece of {name}. The pieces were compared as one."
        sharded = isinstance(value.placement, Shard) and not joiner.divides_batch
        return value.name, Result(notes=(Finding("unexplained", message),) if sharded else ())
    origin = _where_parts_part(joiner, names)
    place = replace(origin, op="onnxdiff.distributed.join")
    theirs = other.tensors[other.outputs[path]] if other and path in other.outputs else None
    if shard := _as_shards(joiner, arrays, theirs):
        return joiner.concatenate(names, shard, place).name, Result()
    if len({array.shape for array in arrays}) > 1:
        raise OnnxdiffError(f"The ranks return {name} in shapes that do not join. The job is not judged.")
    if not joiner.divides_batch:
        first = joiner.combine(names, {0: 1}, place).name
        if joiner.lost or not differ(arrays):
            message = f"Each of {ranks_of(parts)} computes {name} in its own way, and only the first was judged."
            return first, doubted(REPLICAS, Finding("unexplained", message, origin))
        message = f"{ranks_of(parts).capitalize()} return different values as {name}. They part here."
        fix = "Reduce or gather what each rank computes alone, and draw shared random numbers from one seed."
        return first, observed(REPLICAS, [Finding("definition", message, origin, fix=fix)])
    # The loop may weigh each part's loss, as by its number of tokens. The losses' gradients are those weights.
    given = np.array([rms(each) for each in gradients.of(names)] if arrays[0].size == 1 else [])
    shares = given / given.sum() if given.any() else np.full(len(parts), 1 / len(parts))
    if not is_float(arrays[0].dtype):
        shares = np.ones(len(parts))
    elif theirs is not None and theirs.shape == arrays[0].shape:
        sums = relative_gap(np.sum(arrays, axis=0), theirs) < tolerances.BEYOND_PRECISION
        shares = np.ones(len(parts)) if sums else shares
    return joiner.combine(names, dict(enumerate(shares.tolist())), place).name, Result()


def _as_shards(joiner: Joiner, arrays: Sequence[np.ndarray], theirs: np.ndarray | None) -> Shard | None:
    """For an output whose sharded axis was lost on the way: that along which the other run's is longer."""
    if theirs is None or any(each.ndim != theirs.ndim for each in arrays):
        return None
    inputs = (each.placement for each in joiner.members)
    rows = next((x.rows for x in inputs if isinstance(x, Shard)), None) if joiner.divides_batch else None
    for axis, size in enumerate(theirs.shape):
        shard = Shard(axis, 1, rows)
        if size == sum(x.shape[axis] for x in arrays) and shard.fits({at: x.shape for at, x in enumerate(arrays)}):
            return shard
    return None


def _where_parts_part(joiner: Joiner, names: Mapping[int, str]) -> Place:
    """The first call behind these values that not all parts share. One that only some of them make comes first."""
    found = []
    for index, name in names.items():
        while call := joiner.parts[index].graph.producer.get(name):
            found.append((len(joiner.step_of[index, call.index]), call.index, call.place))
            held = ((each, joiner.values[index, each]) for each in call.inputs)
            name = next((x for x, y in held if y.placement == "apart" or len(y.shapes) < len(names)), "")
    return min(found, key=lambda entry: entry[:2])[2] if found else Place("", "", None, None)
