"""Find the regions whose gradients need no replay of their own, since an earlier one has answered for them.

A repeat is the same lines of both models with the same arguments, shapes and gradient flags, so it runs the same
kernels. Only its data could part the sides, at a tie or a kink. It has none if it is linear in each operand, which an
index or a mask is not. Otherwise the models' own backward pass must show that no such gap reaches a parameter.
"""

from collections.abc import Container, Hashable, Mapping

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call, Value
from onnxdiff.core.fragment import MOVERS
from onnxdiff.core.report import SIDES
from onnxdiff.verify.gradients.groups import Group

_LINEAR = MOVERS | {"Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "Mul", "Sub"}


def is_linear(call: Call, values: Mapping[str, Value]) -> bool:
    floats = all(is_float(values[name].dtype) for name in call.inputs)
    return floats and call.fragment is not None and _LINEAR.issuperset(call.fragment.op_types)


def repeat_key(group: Group, confirmed: Container[int] | None) -> Hashable | None:
    """Equal for repeats, and None for a group that needs its own replay.

    `confirmed` holds the regions that the whole models' gradients speak for. With None, nothing is shared.
    """
    models, [region, *others] = group.context.models, group.regions
    if confirmed is None or others or models.unequal_weights(region):
        return None
    parts: list[Hashable] = [region.layout, *(source in group.live for source in group.sources)]
    parts += [models.regions[source].layout for source in group.sources]
    for side in SIDES:
        evaluator, program = models.sides[side], region.subgraph(side).program
        values, paired = evaluator.capture.values, models.paired[side]
        keys = [*group.sources, *program.leaves, *(key for each in program.instructions for key in each.results)]
        if any(isinstance(key, str) and values[key].requires_grad and key not in paired for key in program.leaves):
            return None
        entering = (models.regions[source].subgraph(side).output for source in group.sources if source in group.live)
        if not all(values[name].requires_grad for name in entering):
            return None  # The flags would then not show a `no_grad` around this repeat alone.
        # The calls that made its operands gave them their strides, by which a kernel chooses its path.
        makers = (models.graphs[side].producer.get(models.regions[x].subgraph(side).output) for x in group.sources)
        parts += [maker and (maker.place.op, repr(maker.arguments)) for maker in makers]
        for each in program.instructions:
            call = each.call
            if call.fragment is None or evaluator.audits[call.index].result != "clean":
                return None
            if region.index not in confirmed and not is_linear(call, values):
                return None
            flags = [values[name].requires_grad for name in (*call.inputs, *call.outputs)]
            parts += [call.place.op, call.place.file, call.place.line, repr(call.arguments), call.fragment]
            parts += [*flags, *map(keys.index, each.operands)]
    return tuple(parts)
