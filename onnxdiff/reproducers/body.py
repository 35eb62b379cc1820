"""One side of a scene as the body of a function that reads `data`."""

import re
from collections.abc import Hashable, Mapping

import numpy as np

from onnxdiff.core.framework import LayerSyntax
from onnxdiff.core.program import Instruction
from onnxdiff.core.registry import frameworks
from onnxdiff.core.text import printable
from onnxdiff.reproducers import custom, names
from onnxdiff.reproducers.expressions import bound, expression, keywords
from onnxdiff.reproducers.literals import identifier, invocation, literal
from onnxdiff.reproducers.scene import Backward, Leaf, ScriptSide
from onnxdiff.reproducers.script import storable

_TAKEN = frozenset({"data", "np", "abs", "float", "self"})


class Body:
    def __init__(self, scripted: ScriptSide, arrays: Mapping[str, np.ndarray]) -> None:
        self._scripted, self._arrays, self._capture = scripted, arrays, scripted.side.capture
        self._syntax = scripted.syntax
        self._names: dict[Hashable, str] = {}
        self._taken = {*_TAKEN, *frameworks()}
        self._gradient_holders: dict[Hashable, str] = {}
        self.opening = self._opening()
        self.loads: dict[str, str] = {}
        """The statements that make each tensor of its array, by its variable."""
        self.calls: list[str] = []
        for step in scripted.steps:
            self._step(step)
        self.result = self._operand(scripted.output)

    def text(self) -> str:
        scripted = self._scripted
        if scripted.backward:
            ending = self._backward(scripted.backward, self.result)
        else:
            value = self._capture.values.get(str(scripted.output))
            ending = [f"return {self._array(self.result, value.dtype if value else self._leaf(scripted.output).dtype)}"]
        return "\n".join([*self.opening, *self.loads.values(), *self.calls, *ending])

    def _opening(self) -> list[str]:
        scripted, syntax = self._scripted, self._syntax
        sources = (
            custom.definition(scripted.framework, step.call) for step in scripted.steps if custom.is_custom(step.call)
        )
        lines = [f"{source}\n" for source in dict.fromkeys(sources)]
        device = self._capture.environment.get("device", "cpu")
        if device != "cpu" or syntax.always_names_device:
            lines.append(syntax.device.format(literal(device.replace("cuda", syntax.accelerator))))
        return lines

    def _leaf(self, key: Hashable) -> Leaf:
        return self._scripted.leaves[key]

    def _fresh(self, stem: str) -> str:
        name, count = stem, 1
        while name in self._taken:
            count += 1
            name = f"{stem}{count}"
        self._taken.add(name)
        return name

    def _tensor(self, leaf: Leaf) -> str:
        array, syntax = self._arrays[leaf.array], self._syntax
        source = f'data["{leaf.array}"]'
        if leaf.arrangement:
            source += f"{leaf.arrangement.source(array.shape)}.copy()"
        source = syntax.tensor.format(f"~{source}" if leaf.inverted else source)
        if storable(array).dtype.name != leaf.dtype:
            source = syntax.cast.format(source, syntax.dtype.format(identifier(leaf.dtype)))
        if view := leaf.view:
            layout = {"shape": list(view.shape), "strides": list(view.strides), "offset": view.offset}
            return syntax.strided.format(source, **layout, bytes=view.offset * np.dtype(leaf.dtype).itemsize)
        return source

    def _array(self, tensor: str, dtype: str) -> str:
        if np.dtype(dtype).isbuiltin == 2:
            tensor = self._syntax.cast.format(tensor, self._syntax.dtype.format("float32"))
        return self._syntax.array.format(tensor)

    def _operand(self, key: Hashable) -> str:
        if key not in self._names:
            leaf = self._leaf(key)
            name = self._names[key] = self._gradient_holders[key] = self._fresh(
                re.sub("^(a|b|mended)_", "", leaf.array)
            )
            self.loads[name] = f"{name} = {self._tensor(leaf)}{_origin(leaf)}"
            if leaf.takes_gradient:
                self.loads[name] += f"\n{self._syntax.gradient_flag[True].format(name)}"
                if any(step.operands[:1] == (key,) and _writes(step) for step in self._scripted.steps):
                    self._names[key] = self._fresh(f"{name}_copy")
                    self.calls.append(f"{self._names[key]} = {name}.clone()  # A leaf cannot be written in place.")
        return self._names[key]

    def _step(self, step: Instruction) -> None:
        call = step.call
        if self._syntax.layers and (layer := re.fullmatch(r"\w+\.nn\.([A-Z]\w*)", call.place.op)):
            source = self._layer(step, layer[1], self._syntax.layers)
        else:
            source = expression(
                self._syntax, self._capture, call, step.overrides, [self._operand(key) for key in step.operands]
            )
        written = self._written(step)
        self._names.update(written)
        returned = [name for name in call.outputs if name not in written]
        read = {self._scripted.output, *(key for each in self._scripted.steps for key in each.operands)}
        targets = [self._fresh("y") if name in read else "_" for name in returned]
        self._names.update(zip(returned, targets, strict=True))
        pattern = self._syntax.nested_results.get(call.place.op, ", ".join(["{}"] * len(targets)))
        self.calls.append(f"{pattern.format(*targets)} = {source}" if set(targets) - {"_"} else source)
        backward = self._scripted.backward
        if backward and call.index in backward.cuts and call.place.op.rpartition(".")[2] not in names.DETACHING:
            cut = [name for name in targets if name != "_"]
            self.calls += [f"{name} = {name}.detach()  # The model makes this call without gradients." for name in cut]

    def _written(self, step: Instruction) -> dict[str, str]:
        """The outputs that are no results but new states of operands."""
        call, state = step.call, self._capture.state
        if call.place.op.endswith("__setitem__"):
            return dict.fromkeys(call.outputs[:1], self._names[step.operands[0]])
        return {
            state[name]: self._names[key]
            for name, key in zip(call.inputs, step.operands, strict=True)
            if state.get(name) in call.outputs
        }

    def _layer(self, step: Instruction, kind: str, syntax: LayerSyntax) -> str:
        call = step.call
        operands = dict(zip(call.roles, step.operands, strict=True))
        held = {role: key for role, key in operands.items() if syntax.tensors.fullmatch(role)}
        passed = {role: self._operand(key) for role, key in operands.items() if role not in held}
        arguments = {**call.arguments, **step.overrides}
        training = arguments.pop("training", True)
        of_call = syntax.forward_arguments(kind)
        forward = {name: value for name, value in arguments.items() if name in of_call and value is not None}
        built = {name: value for name, value in arguments.items() if name not in of_call}
        for name, (layers, roles) in syntax.optional_tensors.items():
            if layers.fullmatch(kind) and roles.isdisjoint(held):
                built[name] = False
        layer = self._fresh("layer")
        self.calls.append(f"{layer} = {invocation(call.place.op, keywords(built))}")
        self.calls += [] if training else [f"{layer}.eval()"]
        for role, key in held.items():
            self._hold(f"{layer}.{identifier(role)}", key, plain=kind.endswith("Loss"))
        named = bound(forward, list(passed), list(passed.values()))
        return invocation(layer, [literal(named.pop("input")), *keywords(named)])

    def _hold(self, attribute: str, key: Hashable, *, plain: bool) -> None:
        """A constructor makes float32 parameters. Any other tensor takes the parameter's place."""
        if plain or key in self._names or self._leaf(key).dtype != "float32":
            operand = self._operand(key)
            self.calls += [*([] if plain else [f"del {attribute}"]), f"{attribute} = {operand}"]
            return
        leaf = self._leaf(key)
        self._names[key] = self._gradient_holders[key] = attribute
        self.calls.append(f"{attribute}.set_value({self._tensor(leaf)}){_origin(leaf)}")
        if self._scripted.backward and not leaf.takes_gradient:
            self.calls.append(self._syntax.gradient_flag[False].format(attribute))

    def _backward(self, backward: Backward, result: str) -> list[str]:
        self._operand(backward.leaf)
        holder, dtype = self._gradient_holders[backward.leaf], self._leaf(backward.leaf).dtype
        return [
            f"if {self._syntax.has_gradient.format(result)}:",
            f"    ({result} * {self._tensor(backward.upstream)}).sum().backward()",
            f"return np.zeros({holder}.shape) if {holder}.grad is None else {self._array(f'{holder}.grad', dtype)}",
        ]


def _origin(leaf: Leaf) -> str:
    return f"  # {printable(leaf.origin)}" if leaf.origin else ""


def _writes(step: Instruction) -> bool:
    in_place = re.search(r"[^_]_$|\.__(setitem|i(add|sub|mul|truediv))__$", step.call.place.op)
    return bool(in_place or step.call.arguments.get("inplace"))
