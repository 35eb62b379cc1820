"""For each kind of edit, the rewrites of the source that may be it, the likeliest first."""

from collections.abc import Iterator
from functools import partial, singledispatch
from itertools import islice, product
from typing import Any

import libcst as cst
import numpy as np

from onnxdiff.core.arguments import SCALARS, SIZES, aliases, same_argument
from onnxdiff.core.edits import (
    AddCall,
    AddOperand,
    Edit,
    KeepResult,
    OtherOperand,
    RemoveCall,
    ReplaceCall,
    SetArguments,
    SetConstant,
    SwapOperands,
)
from onnxdiff.core.operations import is_layer, label, short_name
from onnxdiff.patching.calls import OPERATORS, CallSite, counterpart, imported, operands, with_meanings
from onnxdiff.patching.port import Port, Rewrite, code_of, keywords, last_name, positional, replacing, with_argument
from onnxdiff.patching.values import NO_LITERAL, adding, atom, literal, of_elements, of_literals, settings, written

_MOST_WAYS = 4
_FUNCTIONS = ("nn.functional", "")


@singledispatch
def rewrites(edit: Edit, port: Port) -> Iterator[Rewrite]:
    raise NotImplementedError(type(edit).__name__)


@rewrites.register
def _set_arguments(edit: SetArguments, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    changes = [(name, edit.old[name], new) for name, new in edit.new.items()]
    calls = [call for call, _ in site.naming()]
    for call in calls:
        ways = [[*islice(_argument(site, call, *change), _MOST_WAYS)] for change in changes]
        yield from ([pair for rewrite in chosen for pair in rewrite] for chosen in product(*ways))
    if len(changes) > 1:
        return
    [(name, old, new)] = changes
    if name in SCALARS:
        sides = [side for node in site.operators() for side in operands(node)[::-1]]
        yield from (rewrite for side in sides for rewrite in of_literals(site.bindings, side, old, new))
        yield from (
            x for side in sides if not _may_be_tensor(site, side) for x in settings(site.bindings, side, old, new)
        )
    if name == "index":
        yield from _index(site, old, new)
    if is_layer(edit.place.op) and not calls:
        # A library's own code builds the layer, perhaps with a value that the port gives it under another name.
        given = [arg.value for line in site.stack[:1] for call in port.at(*line, cst.Call) for arg in call.args]
        yield from (rewrite for node in given for rewrite in of_literals(site.bindings, node, old, new))


def _argument(site: CallSite, call: cst.Call, name: str, old: Any, new: Any) -> Iterator[Rewrite]:
    parameters = site.port.survey.names.get(site.place.op)
    order = list(parameters or ())[site.is_method(call) :]
    if name == "bias" and "bias_attr" in order:
        name, old, new = "bias_attr", *(None if has_bias else False for has_bias in (old, new))
    by_keyword, by_position = keywords(call), positional(call)
    given = dict(zip(order, by_position, strict=False)) | by_keyword
    if name == "training":
        yield from _following_the_mode(site, call, given.get(name))
        return
    # A size that the framework works out must not become the number that this input gives.
    if name in SIZES and isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        new = [was if was == -1 else now for was, now in zip(old, new, strict=True)]
    if isinstance(old, list) and len(by_position) >= len(old) > 1:  # as in `x.permute(0, 2, 1)`
        yield from of_elements(site.bindings, by_position[-len(old) :], old, new)
    if node := next((given[each] for each in (name, *aliases(name)) if each in given), None):
        yield from settings(site.bindings, node, old, new)
        return
    if name not in order:
        yield from (rewrite for node in by_position for rewrite in of_literals(site.bindings, node, old, new))
    if parameters is None or name in parameters:
        # The function around it may take this very argument, and forget to pass it on.
        forgotten = [each.value for each in site.variables(call, None) if each.value in (name, *aliases(name))]
        yield from (adding(call, name, cst.Name(variable)) for variable in forgotten)
        yield adding(call, name, written(new))


def _following_the_mode(site: CallSite, call: cst.Call, given: cst.BaseExpression | None) -> Iterator[Rewrite]:
    """Never a literal, which would be right in the mode that was compared, and wrong in the other."""
    function = site.port.around(call, cst.FunctionDef)
    if function and any(each.name.value == "self" for each in function.params.params):
        mode = cst.parse_expression("self.training")
        yield replacing(given, mode) if given else adding(call, "training", mode)


def _may_be_tensor(site: CallSite, node: cst.BaseExpression) -> bool:
    """Whether anything behind it is a call's result or a parameter of `forward`. Plain arithmetic is not."""
    behind = site.bindings.behind(node)
    if any(last_name(each) in ("shape", "size") for each in behind):
        return False
    calls = [code_of(each.func) for each in behind if isinstance(each, cst.Call)]
    calls = [name for name in calls if not is_layer(name)]  # A class, as a configuration is, gives no tensor.
    is_plain = all(name.startswith(("math.", "np.")) or name in ("float", "int") for name in calls)
    return not (is_plain and any(isinstance(each, cst.Integer | cst.Float) for each in behind))


def _index(site: CallSite, old: Any, new: Any) -> Iterator[Rewrite]:
    """A recorded index has numbers, and text such as `1:` for slices. Only literal ones are rewritten."""
    old, new = (each if isinstance(each, list) else [each] for each in (old, new))
    for node in site.port.at(site.place.file, site.place.line, cst.Subscript):
        if not len(node.slice) == len(old) == len(new):
            continue
        changed = [(each.slice, was, now) for each, was, now in zip(node.slice, old, new, strict=True) if was != now]
        if all(code_of(part).replace(" ", "") == str(was) and "tensor" not in str(now) for part, was, now in changed):
            parsed = [cst.ensure_type(cst.parse_expression(f"x[{now}]"), cst.Subscript) for _, _, now in changed]
            yield [replacing(part, x.slice[0].slice)[0] for (part, _, _), x in zip(changed, parsed, strict=True)]


@rewrites.register
def _set_constant(edit: SetConstant, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    statements = port.at(edit.place.file, edit.place.line, cst.BaseSmallStatement)
    behind = [node for statement in statements for node in site.bindings.behind(statement)]
    if len(edit.old) != len(edit.new):
        return
    for node in behind:
        if isinstance(node, cst.List | cst.Tuple):
            yield from of_elements(site.bindings, _leaves(node), edit.old, edit.new)
    # A table that is computed may still have its first or last value in the source, as `linspace` has.
    differing = np.flatnonzero(~np.isclose(edit.old, edit.new, rtol=1e-6, atol=0))
    numbers = [node for node in behind if type(literal(node)) in (int, float)]
    for index in dict.fromkeys([*differing[-1:], *differing[:1]]):
        for node in numbers:
            if same_argument(literal(node), edit.old[index]):
                yield replacing(node, written(float(edit.new[index]), literal(node)))


def _leaves(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    if not isinstance(node, cst.List | cst.Tuple):
        return [node]
    return [leaf for element in node.elements for leaf in _leaves(element.value)]


@rewrites.register
def _keep_result(edit: KeepResult, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    for statement in port.at(edit.place.file, edit.place.line, cst.Expr):
        target: cst.BaseExpression | None = statement.value
        while isinstance(target, cst.Call):  # In a chain of methods, the first has the tensor.
            is_method = isinstance(target.func, cst.Attribute) and target not in site.running()
            target = cst.ensure_type(target.func, cst.Attribute).value if is_method else site.operand(target)
        if target is not statement.value and isinstance(target, cst.Name | cst.Attribute | cst.Subscript):
            yield replacing(statement, cst.Assign([cst.AssignTarget(target)], statement.value, statement.semicolon))
    for call, name in site.naming():
        if f"{edit.place.op}_" in port.survey.names and isinstance(name, cst.Attribute) and name is call.func:
            yield replacing(name.attr, cst.Name(f"{name.attr.value}_"))


@rewrites.register
def _swap_operands(edit: SwapOperands, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    for node in site.operators():
        if isinstance(node, cst.BinaryOperation):
            yield replacing(node, node.with_changes(left=atom(node.right), right=atom(node.left)))
    for call in site.running():
        given = positional(call)
        if given and isinstance(given[0], cst.List | cst.Tuple):
            given = [element.value for element in given[0].elements]
        tensors = [node for node in given if literal(node) is NO_LITERAL]
        if len(tensors) > 1:
            yield [*replacing(tensors[-2], tensors[-1]), *replacing(tensors[-1], tensors[-2])]


@rewrites.register
def _other_operand(edit: OtherOperand, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    given = [side for node in site.operators() for side in operands(node)]
    for call in (*site.running(), *site.containers()):
        given += [*filter(None, [site.operand(call)]), *positional(call)]
    given += [each.value for node in given if isinstance(node, cst.List | cst.Tuple) for each in node.elements]
    for node in dict.fromkeys(reversed(given)):
        if isinstance(node, cst.Name):
            yield from (replacing(node, cst.Name(each.value)) for each in site.variables(node, edit.made_at))


@rewrites.register
def _add_operand(edit: AddOperand, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    for node in site.expressions(before=edit.before) if label(edit.op) in OPERATORS else ():
        for variable in site.variables(node, edit.made_at):
            operator = OPERATORS[label(edit.op)][0]()
            yield _standing_in(port, node, cst.BinaryOperation(atom(node), operator, cst.Name(variable.value)))


@rewrites.register
def _remove_call(edit: RemoveCall, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    for call in site.running():
        if operand := site.operand(call):
            yield _standing_in(port, call, operand)
    for node in site.operators():
        if isinstance(node, cst.BinaryOperation):
            kept = [side for side in operands(node) if _may_be_tensor(site, side)]
            yield from (_standing_in(port, node, side) for side in kept)
        else:
            yield [(node, lambda _: cst.Pass())]
    for index in port.at(edit.place.file, edit.place.line, cst.Subscript) if label(edit.place.op) == "getitem" else ():
        yield _standing_in(port, index, index.value)
    if is_layer(edit.place.op):
        # The layers after it in a container keep their numbers, and so their names in a checkpoint.
        yield from rewrites(ReplaceCall(edit.place, "Identity", {}), port)


@rewrites.register
def _replace_call(edit: ReplaceCall, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    for node in site.operators() if label(edit.op) in OPERATORS else ():
        binary, augmented = OPERATORS[label(edit.op)]
        if isinstance(node, cst.AugAssign):
            yield replacing(node.operator, augmented())
            continue
        if {label(edit.op), label(edit.place.op)} in ({"add", "sub"}, {"mul", "div"}):
            yield replacing(node.operator, binary())
        else:
            yield _standing_in(port, node, cst.BinaryOperation(atom(node.left), binary(), atom(node.right)))
    for call, name in site.naming():
        layer, operand = is_layer(edit.place.op), site.operand(call)
        if site.is_method(call) and (method := counterpart(port, edit.op, "Tensor")):
            yield replacing(cst.ensure_type(name, cst.Attribute).attr, cst.Name(short_name(method)))
        new = counterpart(port, edit.op, *(["nn"] if layer else _FUNCTIONS))
        if not (new and (function := imported(port, new, name))):
            continue
        first = [cst.Arg(operand)] if operand and not layer else []
        anew = with_meanings(port, cst.Call(function, first), new, edit.arguments)
        # The same arguments are likely to fit where both calls have some.
        renamed = [] if site.is_method(call) else [replacing(name, function)]
        if (len(call.args) > len(first)) == (len(anew.args) > len(first)):
            yield from renamed
        if port.file(call) == port.file(name):
            yield replacing(call, anew)


@rewrites.register
def _add_call(edit: AddCall, port: Port) -> Iterator[Rewrite]:
    site = CallSite(port, edit.place)
    for node in site.expressions(before=edit.before):
        if label(edit.op) in OPERATORS and (number := edit.arguments.get("other")) is not None:
            both = [atom(node), atom(written(number))][:: -1 if short_name(edit.op).startswith("r") else 1]
            yield _standing_in(port, node, cst.BinaryOperation(both[0], OPERATORS[label(edit.op)][0](), both[1]))
        elif (new := counterpart(port, edit.op, *_FUNCTIONS)) and (function := imported(port, new, node)):
            bare = node.with_changes(lpar=(), rpar=())
            yield replacing(node, with_meanings(port, cst.Call(function, [cst.Arg(bare)]), new, edit.arguments))
    for call, _ in site.naming() if is_layer(edit.place.op) and not site.running() else ():
        argument, container = port.parent(call), port.around(call, cst.Call)
        new = counterpart(port, edit.op, "nn")
        if container and argument in container.args and new and (kind := imported(port, new, call)):
            position = container.args.index(argument) + (not edit.before)
            layer = cst.Arg(with_meanings(port, cst.Call(kind), new, edit.arguments))
            yield [(container, partial(with_argument, position=position, new=layer))]


def _standing_in(port: Port, node: cst.BaseExpression, new: cst.BaseExpression) -> Rewrite:
    """With parentheses where its surroundings need them. A line that would only say `x = x` goes."""
    parent = port.parent(node)
    if isinstance(parent, cst.Assign) and [code_of(x.target) for x in parent.targets] == [code_of(new)]:
        line = port.parent(parent)
        if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1 and "#" not in code_of(line):
            return [(line, lambda _: cst.RemoveFromParent())]
    is_free = isinstance(parent, cst.Arg | cst.Assign | cst.Return | cst.Element) and "\n" not in code_of(new)
    return replacing(node, new if is_free else atom(new))
