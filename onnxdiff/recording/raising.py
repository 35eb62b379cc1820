"""Note where a recorded run raises, so that what it did until then can be judged."""

import linecache
import re
import traceback
from dataclasses import dataclass

from onnxdiff.core.capture import Call, Failure
from onnxdiff.core.converter import Converter
from onnxdiff.core.place import Place
from onnxdiff.recording.failures import cause_of
from onnxdiff.recording.places import is_model_frame
from onnxdiff.recording.replay import NativeStep
from onnxdiff.recording.tape import Tape


@dataclass(frozen=True)
class Raised:
    """An exception, as the recorder first saw it."""

    error: BaseException
    module: str
    call: Call | None = None
    """The native call that raised it, unless Python code did."""
    step: NativeStep | None = None


def failure_of(error: BaseException, raised: Raised, tape: Tape, converter: Converter) -> Failure:
    if raised.call:
        return Failure(cause_of(error), raised.call, replays=True)
    frames = [each for each in traceback.walk_tb(error.__traceback__) if is_model_frame(each[0], converter.name)]
    if not frames:
        place = Place(raised.module, type(error).__name__, None, None)
        return Failure(cause_of(error), Call(len(tape.calls), place, {}, (), (), ()))
    frame, line = frames[-1]
    code = linecache.getline(frame.f_code.co_filename, line).partition("#")[0]
    # What the line assigns to still holds an older value.
    words = tuple(re.findall(r"\w+", re.sub(r"^[\w\s,]+=(?!=)", "", code)))
    named = {word: frame.f_locals[word] for word in words if converter.is_tensor(frame.f_locals.get(word))}
    operands = {word: value for word, tensor in named.items() if (value := tape.value_of(tensor))}
    place = Place(raised.module, type(error).__name__, frame.f_code.co_filename, line)
    call = Call(len(tape.calls), place, {}, tuple(operands.values()), tuple(operands), ())
    return Failure(cause_of(error), call, words=words)
