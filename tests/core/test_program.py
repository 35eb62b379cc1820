import weakref

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.place import Place
from onnxdiff.core.program import Program

CALLS = [
    Call(index, Place("", "add", None, None), {}, inputs, (), (output,))
    for index, (inputs, output) in enumerate([(("x", "w"), "h"), (("h", "x"), "g"), (("g", "g"), "y")])
]


def test_one_reader_can_be_fed_another_value():
    program = Program.of(CALLS, ["y", "w"], {(1, "x"): 7})
    assert program.leaves == ["x", "w", 7]
    assert program.run(lambda each, operands: [sum(operands)], {"x": 1, "w": 10, 7: 100}.get) == [222, 10]


def test_a_value_is_dropped_after_its_last_use():
    made, alive = [], []

    def step(each, operands):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := sum(operands)))
        return [result]

    Program.of(CALLS, ["y"]).run(step, lambda key: np.ones(2))
    assert alive == [0, 1, 1]
