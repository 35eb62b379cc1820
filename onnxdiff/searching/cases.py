"""A case is one native call with its operands. Running it gives a capture of that call, for `verify/` to test."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from onnxdiff.core.arrays import is_constant, is_float, same_bits
from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Arguments, Call, Capture, Value
from onnxdiff.core.converter import Converter, Operation, Tensor, Traits
from onnxdiff.core.layout import dense_strides
from onnxdiff.core.nested import select
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.evaluation.domains import DOMAINS
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.recording.autograd import Differentiator
from onnxdiff.recording.index_guard import refuse_out_of_range
from onnxdiff.recording.replay import NativeStep, Replayer
from onnxdiff.verify.experiment import Failed, attempt


@dataclass(frozen=True)
class Operand:
    array: np.ndarray
    trained: bool = False
    strides: tuple[int, ...] | None = None
    """None for a dense tensor."""
    offset: int = 0

    def traits(self, device: str) -> Traits:
        shape = self.array.shape
        return Traits(shape, self.array.dtype.name, device, self.strides or dense_strides(shape), 0, self.offset, False)


@dataclass(frozen=True, eq=False)
class Seed:
    """A call that an example or a model really made."""

    operation: Operation
    operands: tuple[Operand, ...]
    place: Place
    borrowed: bool = False
    """It was written for the other framework's function of this name, and is valid only where the two agree."""


@dataclass(frozen=True)
class Case:
    seed: Seed
    operands: tuple[Operand, ...]
    overrides: Arguments = field(default_factory=dict)
    changes: tuple[str, ...] = ()
    """The mutations, in words."""
    doubt: int = 0
    """0: as valid as the seed. 1: valid if the call accepts it. 2: a lax kernel may accept it though it is invalid."""

    @property
    def arrays(self) -> list[np.ndarray]:
        return [each.array for each in self.operands]

    @property
    def floats(self) -> list[int]:
        return [at for at, each in enumerate(self.operands) if is_float(each.array.dtype)]

    @property
    def repeats_indices(self) -> bool:
        """Whether an integer operand has grown. Writing twice to one place has no defined result."""
        pairs = zip(self.arrays, self.seed.operands, strict=True)
        return any(new.dtype.kind == "i" and new.size > old.array.size for new, old in pairs)

    @property
    def leaves_domain(self) -> bool:
        """Whether an operand is no longer symmetric, say, as the seed's is. The function may take that for granted."""
        pairs = [(self.seed.operands[at].array, self.arrays[at]) for at in self.floats]
        return any(has(old) and not has(new) for old, new in pairs if not is_constant(old) for has in DOMAINS)

    def changed(self, words: str, operands: Mapping[int, Operand], doubt: int = 0) -> "Case":
        new = tuple(operands.get(at, each) for at, each in enumerate(self.operands))
        return replace(self, operands=new, changes=(*self.changes, words), doubt=max(self.doubt, doubt))


@dataclass(frozen=True)
class Run:
    side: Evaluator
    step: NativeStep
    failure: Failed | None
    """The call raised this, and its capture has no result."""

    @property
    def fails(self) -> bool:
        return self.failure is not None

    @property
    def call(self) -> Call:
        return self.side.capture.calls[0]

    @property
    def results(self) -> list[np.ndarray]:
        return [self.side.capture.tensors[name] for name in self.call.outputs]


@cache
def function_of(op: str) -> str:
    """One name for a function, its method, its in-place form, its layer, and its forms for other numbers of axes."""
    return re.sub(r"(?<=[a-z])[123]d|_", "", short_name(op).lower())


def run_case(converter: Converter, case: Case, device: str) -> Run:
    """As the recorder would record it, but in memory and with no export. A random call is `NotEvaluable`."""
    step = _step(converter, case, device)
    generators = converter.random_state()
    made = attempt(_made, step, case.arrays)
    if converter.random_state() != generators:
        raise NotEvaluable("it draws random numbers")
    return _as_run(case, device, step, [], made) if isinstance(made, Failed) else _as_run(case, device, *made, None)


def not_run(converter: Converter, case: Case, device: str) -> Run:
    """For a call that would bring the process down."""
    return _as_run(case, device, _step(converter, case, device), [], Failed("it was not run"))


def _step(converter: Converter, case: Case, device: str) -> NativeStep:
    original = case.seed.operation

    def run(operands: Sequence[Tensor], overrides: Arguments) -> object:
        return original.run(operands, {**case.overrides, **overrides})

    operation = replace(original, arguments={**original.arguments, **case.overrides}, run=run)
    traits = tuple(each.traits(device) for each in case.operands)
    return NativeStep(converter, operation, traits, (), operation.writes, (), None, never_draws=True)


def _made(step: NativeStep, arrays: Sequence[np.ndarray]) -> tuple[NativeStep, list[np.ndarray]]:
    converter = step.converter
    try:
        operands = [converter.to_tensor(x, like.device, like) for x, like in zip(arrays, step.traits, strict=True)]
        if any(like.device != "cpu" for like in step.traits):
            refuse_out_of_range(converter, step.operation, operands)
        returned = select(step.operation.run(operands, {}), converter.is_tensor)
        changed = [at for at, x in enumerate(operands) if not same_bits(converter.to_array(x), arrays[at])]
        written = step.written or tuple(changed)
        unreturned = tuple(at for at in written if not any(operands[at] is each for each in returned))
        tensors = [*returned, *(operands[at] for at in unreturned)]
        results = [np.array(converter.to_array(each)) for each in tensors]
        # Paddle aborts when it is asked for the strides of some empty results.
        pairs = zip(tensors, results, strict=True)
        traits = tuple(converter.traits(tensor) if x.size else Operand(x).traits("cpu") for tensor, x in pairs)
    except Exception as error:
        raise NotEvaluable(short_reason(error)) from error
    if not results:
        raise NotEvaluable("it gives no tensor")
    return replace(step, results=traits, written=written, unreturned=unreturned), results


def _as_run(case: Case, device: str, step: NativeStep, results: Sequence[np.ndarray], failure: Failed | None) -> Run:
    inputs = {f"x{at}": each for at, each in enumerate(case.operands)}
    outputs = {f"y{at}": each for at, each in enumerate(results)}
    values = {name: Value(name, x.array.shape, x.array.dtype.name, "input", x.trained) for name, x in inputs.items()}
    values |= {name: Value(name, x.shape, x.dtype.name, "result") for name, x in outputs.items()}
    tensors = {name: each.array for name, each in inputs.items()} | outputs
    call = Call(0, case.seed.place, step.operation.arguments, tuple(inputs), step.operation.roles, tuple(outputs))
    first = len(results) - len(step.unreturned)
    state = {f"x{at}": f"y{output}" for output, at in enumerate(step.unreturned, first) if first}
    capture = Capture((call,), values, tensors, {}, {}, environment(step.converter, device), state=state)
    differentiate = Differentiator(step.converter, capture, (step,))
    return Run(Evaluator(capture, [Audit("opaque")], Replayer((step,)), differentiate, live=True), step, failure)


@cache
def environment(converter: Converter, device: str) -> Mapping[str, str]:
    return {"framework": converter.name, **converter.environment(), "device": device}
