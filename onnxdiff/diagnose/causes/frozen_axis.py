"""A file declares an axis dynamic, and holds the length that its example input had."""

from onnxdiff.core.operations import short_name
from onnxdiff.core.text import cut
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.deployed.axes import AxisFrozen


def recognise(context: Context[AxisFrozen]) -> Explanation | None:
    witness = context.witness
    declared = f"The file declares the axis {witness.axis} dynamic"
    if witness.refusal is None:
        message = (
            f"{declared}, but a batch that holds each sample twice does not give each result twice. "
            "Tracing does that to a Python loop over the batch: it froze the count of its example input."
        )
        return on_one_side(
            witness.name, None, message, cause="exporter", fix="Write the loop with tensors, and export again."
        )
    where = f", in its {short_name(witness.node.op)}" if witness.node else ""
    message = f"{declared}, but fails at each length that was tried other than {witness.length}{where}."
    if not context.differs:
        message += " It may have to grow together with another axis. Compare the file with its model to tell."
        return on_one_side(witness.name, witness.node, message, cause="exporter")
    takes = " The other side takes another length." if witness.other_takes else ""
    return on_one_side(
        witness.name,
        witness.node,
        f"{message}{takes} Tracing froze a size of its example input.",
        cause="exporter",
        evidence=cut(witness.refusal, 400),
        fix="Take the size from x.shape, without int() or len(), and export again. Or declare the axis fixed.",
    )
