"""ONNX Runtime's optimiser breaks a file that is right as it is written. Bisection finds the pass and the nodes."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxdiff.core import protos
from onnxdiff.core.place import Place
from onnxdiff.core.text import cut, listed
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.reference.runtime import AS_WRITTEN, Session, Settings
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.verify.deployed.session import Expectation, SessionDiffers, run_file
from onnxdiff.verify.deployed.simulation import Arrays
from onnxdiff.verify.experiment import Failed, attempt

_LEVELS = ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")
_PASSES = Path(__file__).parents[1] / "known" / "optimiser_passes.txt"
_DOING = "running a part of the file"


def recognise(context: Context[SessionDiffers]) -> Explanation | None:
    witness, expected = context.witness, context.witness.expected

    def is_right(settings: Settings) -> bool:
        found = attempt(run_file, witness.side, settings, expected.feed)
        return not isinstance(found, Failed) and expected.gap(found) <= expected.allowed

    if isinstance(witness.found, Failed):
        message, evidence = "ONNX Runtime cannot run the file with its optimiser on.", cut(witness.found.reason, 400)
    else:
        message = f"With ONNX Runtime's optimiser on, the outputs are off by {witness.found:.2g} of their size."
        evidence = f"Rounding explains up to {expected.allowed:.2g}."
    level = next((level for level in _LEVELS if is_right(Settings(level))), None)
    if level is None or is_right(Settings()):
        reason = "They are off without the optimiser too." if level is None else "A default session is right."
        fix = "Check the session's providers and options, and try another version of ONNX Runtime."
        message = f"The session does not give what the file's nodes define. {reason}"
        return on_one_side(witness.name, None, message, cause="runtime", evidence=evidence, fix=fix)
    if passes := _fewest_passes(lambda names: is_right(Settings(disabled=names))):
        message += f" The file is right without the pass {' and '.join(passes)}."
        fix = f"Pass disabled_optimizers={list(passes)} to onnxruntime.InferenceSession."
    else:
        message += f" The file is right at the level {level}."
        fix = f"Set options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}."
    places = attempt(_fewest_nodes, witness) or []
    if places:
        message += f" These nodes alone show it: {listed([f'{x.module} ({x.op[5:]})' for x in places])}."
    place = places[-1] if places else None
    return on_one_side(witness.name, place, message, cause="runtime", evidence=evidence, fix=fix, verified=True)


def _fewest_passes(is_right_without: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """Each round finds one pass that has to go, as the end of the shortest start of the list that is enough."""
    names = tuple(line for line in _PASSES.read_text().splitlines() if not line.startswith("#"))
    if not is_right_without(names):
        return ()
    found: tuple[str, ...] = ()
    while names and not (found and is_right_without(found)):
        last = bisect_left(range(len(names) - 1), True, key=lambda n: is_right_without(found + names[: n + 1]))
        found, names = (*found, names[last]), names[:last]
    return found if is_right_without(found) else ()


def _fewest_nodes(witness: SessionDiffers) -> list[Place]:
    """The shortest run of nodes that the optimiser still breaks when it gets them alone."""
    places = witness.side.with_file(_places, _DOING)

    def breaks(start: int, stop: int) -> bool:
        expected = replace(witness.expected, outputs={})
        broken = attempt(witness.side.with_file, partial(_is_broken, start, stop, expected), _DOING)
        return broken.crashed if isinstance(broken, Failed) else broken

    stop = bisect_left(range(len(places)), True, lo=1, key=lambda stop: breaks(0, stop))
    start = bisect_left(range(stop), True, lo=1, key=lambda start: not breaks(start, stop)) - 1
    return places[start:stop] if breaks(start, stop) else []


def _places(side: OnnxSide) -> list[Place]:
    return [side.place_of(node) for node in side.file.model.graph.node]


def _is_broken(start: int, stop: int, bound: Expectation, side: OnnxSide) -> bool:
    given = bound.feed or side.feed
    feed = {**given, **_run_part(side, 0, start, given, AS_WRITTEN)}
    expected = replace(bound, outputs=_run_part(side, start, stop, feed, AS_WRITTEN))
    found = attempt(_run_part, side, start, stop, feed, Settings())
    return isinstance(found, Failed) or (bool(found) and expected.gap(found) > expected.allowed)


def _run_part(side: OnnxSide, start: int, stop: int, feed: Arrays, settings: Settings) -> Arrays:
    """What these nodes hand on to later ones or to the user."""
    nodes = side.file.model.graph.node
    later = {*side.outputs.values(), *(name for node in nodes[stop:] for name in protos.names_read(node))}
    outputs = [name for node in nodes[start:stop] for name in node.output if name in later]
    if not outputs:
        return {}
    model = side.file.runnable(nodes[start:stop], feed, outputs)
    return Session(model.SerializeToString(), side.device, settings).run(feed, outputs)
