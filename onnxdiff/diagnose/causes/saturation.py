"""A CPU without VNNI adds pairs of 8-bit products in 16 bits, where they can saturate."""

from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.deployed.session import WIDE_SUMS, SessionDiffers, run_file
from onnxdiff.verify.experiment import Failed


def recognise(context: Context[SessionDiffers]) -> Explanation | None:
    witness, expected = context.witness, context.witness.expected
    if isinstance(witness.found, Failed) or not expected.rounds:
        return None
    gap = expected.gap(run_file(witness.side, WIDE_SUMS))
    if gap > expected.allowed:
        return None
    return on_one_side(
        witness.name,
        None,
        "The file's integer products saturate on this CPU, which adds pairs of them in 16 bits. "
        f"The outputs are {witness.found:.2g} of their size from the float model's, and {gap:.2g} without that.",
        cause="precision",
        fix=f"Call options.add_session_config_entry{WIDE_SUMS.entries[0]}, or quantise with reduce_range=True.",
        verified=True,
    )
