"""Write both sides of a region as expressions of the same values, so that a fix can say what to compute."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from onnxdiff.core.arguments import IRRELEVANT, SCALARS
from onnxdiff.core.capture import Call
from onnxdiff.core.operations import COMMUTATIVE, short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.diagnose.from_data import takes_data
from onnxdiff.diagnose.operands import constant_words, value_name
from onnxdiff.verify.alignment import AlignedCalls
from onnxdiff.verify.model_pair import ModelPair

_LETTERS = "xyzuvw"
_LONGEST = 320
_MOST_CALLS = 24
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "pow": "**", "matmul": "@"}
_TRUE_BY_DEFAULT = ("unbiased", "align_corners", "exclusive", "count_include_pad", "largest")


def rewriting(models: ModelPair, region: Region, aligned: AlignedCalls) -> str | None:
    """The advice to compute B's expression in place of A's.

    None where that is too long to read, tells nothing, or holds hidden code or a number that came from the data.
    """
    sources = {models.regions[index].b.output for index in region.sources}
    if len(sources) > len(_LETTERS) or any(len(region.subgraph(side).calls) > _MOST_CALLS for side in SIDES):
        return None
    if any(map(takes_data, region.b.calls)) or any(map(_is_hidden, (*region.a.calls, *region.b.calls))):
        return None
    named: dict[str, tuple[str, Region]] = {}

    def letter(index: int) -> str:
        source = models.regions[index]
        if source.b.output not in named:
            named[source.b.output] = _LETTERS[len(named)], source
        return named[source.b.output][0]

    own, other = (_expression(models, region, aligned, side, letter) for side in SIDES)
    if own == other or max(len(own), len(other)) > _LONGEST:
        return None
    port, reference = (models.name(side) for side in SIDES)
    words = {
        name: value_name(models, "a", source.a.output)
        + f" (which {reference} holds with other axes)" * (not source.layout.keeps_order)
        for name, source in named.values()
    }
    if own in words and other in words:
        return f"In {port}, use {words[other]} here, in place of {words[own]}."
    legend = ", ".join(f"{name} is {text}" for name, text in words.items())
    return f"In {port}, replace `{own}` with what {reference} computes: `{other}`." + f" Here {legend}." * bool(legend)


def _expression(
    models: ModelPair, region: Region, aligned: AlignedCalls, side: SideName, letter: Callable[[int], str]
) -> str:
    subgraph, capture = region.subgraph(side), models.sides[side].capture
    differing = {pair[side].index: {each[side].spelling for each in pair.differences} for pair in aligned.call_pairs}
    texts: dict[str, str] = {}

    def operand(reader: int | None, value: str) -> str:
        if (source := subgraph.feeds.get((reader, value))) is not None:
            return letter(source)
        if value in texts:
            return texts[value][: _LONGEST + 1]  # Values that are read twice would double it at each step.
        if not value.startswith("constant:"):
            return value
        array = capture.tensors[value]
        return _literal(array.item()) if array.size == 1 else f"<{constant_words(array)}>"

    for call in subgraph.calls:
        operands = {role: operand(call.index, value) for role, value in zip(call.roles, call.inputs, strict=False)}
        stated = {spelling.name for spelling in differing.get(call.index, ()) if spelling}
        arguments = {name: value for name, value in call.arguments.items() if name in stated or _tells(name, value)}
        if call.index in differing and short_name(call.place.op)[:1].isupper():
            # A layer that both sides have: its weights and its equal arguments stay.
            weights = models.graphs[side].parameter_views
            kept = [role for role, value in zip(call.roles, call.inputs, strict=False) if value not in weights]
            operands, arguments = {x: operands[x] for x in kept}, {x: arguments[x] for x in arguments if x in stated}
        text = _call(call, operands, arguments)
        texts |= {value: f"{text}[{n}]" if len(call.outputs) > 1 else text for n, value in enumerate(call.outputs)}
    return _bare(operand(None, subgraph.output))


def _is_hidden(call: Call) -> bool:
    """Code that the recorder could not see is no function that anyone could call."""
    return call.fragment is None and ("." not in call.place.op or bool(call.inputs and not call.roles))


def _tells(name: str, value: Any) -> bool:
    if value is None or name.startswith("_") or (name in IRRELEVANT and name != "dtype"):
        return False
    if isinstance(value, list) and value and all(each is None for each in value) and name != "index":
        return False  # the places of a list of tensors
    return name in _TRUE_BY_DEFAULT if value is False else (name, value) != ("alpha", 1)


def _call(call: Call, operands: Mapping[str, str], arguments: Mapping[str, Any]) -> str:
    """An operator comes in parentheses."""
    name, texts = short_name(call.place.op), list(operands.values())
    operator = re.fullmatch(f"([ri]?)({'|'.join(_SIGNS)})", name)
    if operator and len(texts) + len(arguments) == 2 and arguments.keys() <= SCALARS:
        # `1 * x` and `x * 1` are one thing, and must not look like a difference.
        reflected = operator[1] == "r" and operator[2] not in COMMUTATIVE
        left, right = [*texts, *map(_literal, arguments.values())][:: -1 if reflected else 1]
        return f"({left} {_SIGNS[operator[2]]} {right})"
    if name == "getitem" and texts:
        index = arguments.get("index")
        entries = [
            operands.get(f"index.{n}") or (each if isinstance(each, str) else _literal(each))
            for n, each in enumerate(index if isinstance(index, list) else [index])
        ]
        return f"{texts[0]}[{operands.get('index') or ', '.join(entries)}]"
    keywords = (f"{key}={_literal(value)}" for key, value in arguments.items())
    return f"{name}({', '.join([*map(_bare, texts), *keywords])})"


def _bare(text: str) -> str:
    """Without the parentheses of an outermost operator."""
    depth = 0
    for char in text[:-1]:
        depth += (char == "(") - (char == ")")
        if not depth:
            return text
    return text[1:-1] if depth else text


def _literal(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else repr(value)
