"""Scripts that make one call in two ways, which must give the same."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.converter import Traits
from onnxdiff.core.draws import seeded
from onnxdiff.core.regions import Subgraph
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reproducers.body import Body
from onnxdiff.reproducers.forward import SceneBuilder, why_not
from onnxdiff.reproducers.literals import literal
from onnxdiff.reproducers.scene import Backward, Leaf, NoReproducer, ScriptSide
from onnxdiff.reproducers.script import STORED_TOLERANCE, Draft, function
from onnxdiff.verify.experiment import Failed
from onnxdiff.verify.single.invariants import UPSTREAM_SEED, Inconsistent, is_view

_ALONE = """\
import signal
import subprocess

if sys.argv[1:] == ["--alone"]:
    for fault in (signal.SIGSEGV, signal.SIGABRT):
        signal.signal(fault, signal.SIG_DFL)  # A framework's own handler can hang on a broken heap.
{run}
    sys.exit(0)
# In a process of its own, since the call may bring that down.
a, b, tolerance = np.array(subprocess.run([sys.executable, __file__, "--alone"]).returncode), np.array(0), 0
if a == 2:
    raise RuntimeError("the call ends in another error than the one that was found")"""
_EXPECTING = """\
    try:
        run_a()
    except Exception as error:
        if {words} in " ".join(str(error).split()):
            sys.exit(str(error))
        raise"""


class CallScript:
    """The ways to write one call on its recorded operands. `result` is the position of the output to look at."""

    def __init__(self, side: Evaluator, call: Call, result: int) -> None:
        subgraph = Subgraph(call.outputs[result] if call.outputs else call.inputs[0], (call,), {})
        if reason := why_not(side, subgraph):
            raise NoReproducer(reason)
        self.builder, self._call = SceneBuilder(), call
        self.plain = self.builder.scripted(side, subgraph, {}, "", {})

    def in_float64(self) -> ScriptSide:
        leaves = self.plain.leaves
        wide = {key: replace(leaf, dtype="float64") for key, leaf in leaves.items() if is_float(leaf.dtype)}
        return replace(self.plain, leaves={**leaves, **wide})

    def expanded(self) -> ScriptSide:
        arrays = {key: self.builder.arrays[leaf.array] for key, leaf in self.plain.leaves.items()}
        leaves = {}
        for (key, leaf), array in zip(self.plain.leaves.items(), np.broadcast_arrays(*arrays.values()), strict=True):
            leaves[key] = replace(leaf, array=self.builder.store(f"{leaf.array}_expanded", array.copy()))
        return replace(self.plain, leaves=leaves)

    def on_views(self, traits: Sequence[Traits]) -> ScriptSide:
        leaves = dict(self.plain.leaves)
        for key, view in zip(self._call.inputs, traits, strict=False):
            if is_view(view):
                leaf = self.plain.leaves[key]
                memory = self.builder.store(f"{leaf.array}_view", _memory(self.builder.arrays[leaf.array], view))
                leaves[key] = replace(leaf, array=memory, view=view)
        return replace(self.plain, leaves=leaves)

    def with_gradient(self, scripted: ScriptSide, trained: Sequence[int], operand: str) -> ScriptSide:
        """Its result is then the gradient of the value named `operand`."""
        result, names = scripted.side.capture.values[str(scripted.output)], {self._call.inputs[at] for at in trained}
        upstream = Leaf(self.builder.store("upstream", seeded(UPSTREAM_SEED, result.shape)), result.dtype)
        leaves = {key: replace(leaf, takes_gradient=key in names) for key, leaf in scripted.leaves.items()}
        return replace(scripted, leaves=leaves, backward=Backward(upstream, operand))


def of_inconsistency(witness: Inconsistent) -> Draft:
    call, expected = witness.call, witness.expected
    operand = call.inputs[witness.operand]
    if witness.test == "operand":
        script = CallScript(witness.side, replace(call, outputs=()), 0)
        first = replace(script.plain, output=operand)
    else:
        script = CallScript(witness.side, call, witness.result)
        first = script.on_views(witness.traits)
    if witness.trained:
        first = script.with_gradient(first, witness.trained, operand)

    second: ScriptSide | None = None
    names = ("the call", " and ".join(witness.sources))
    match witness.test:
        case "view":
            second, names = script.plain, ("on views", "on dense copies")
        case "frozen":
            second = script.with_gradient(script.plain, witness.thawed, operand)
            names = ("the gradient beside frozen operands", "the gradient beside trained ones")
        case "broadcast":
            second, names = script.expanded(), ("with broadcasting", "on expanded operands")
        case "float64":
            second, names = script.in_float64(), ("the call", "the call in float64")
        case "operand":
            names = ("the operand after the call", "the operand before it")

    arrays = script.builder.arrays
    functions = [function("run_a()", Body(first, arrays).text())]
    if expected is None:
        names = ("the exit status of the call", "that of a call that works")
        run = "    run_a()"
        if isinstance(witness.found, Failed) and not witness.found.crashed:
            run = _EXPECTING.format(words=literal(witness.found.words))
        evaluation = _ALONE.format(run=run)
    else:
        functions.append(function("run_b()", Body(second, arrays).text() if second else 'return data["expected"]'))
        arrays = {**arrays, "expected": expected.value, "tolerance": np.nan_to_num(expected.radius)}
        evaluation = f"a, b = run_a(), run_b()\n{STORED_TOLERANCE}"
    return Draft(names, [first.framework], tuple(functions), arrays, None, evaluation, scripted_sides={"a": first})


def _memory(array: np.ndarray, view: Traits) -> np.ndarray:
    positions = view.offset + np.tensordot(np.array(view.strides, int), np.indices(view.shape), 1)
    memory = np.zeros(int(positions.max()) + 1, array.dtype)
    memory[positions] = array
    return memory
