"""Audit a capture in threads, while its side is still busy with something else."""

import os
from concurrent.futures import ThreadPoolExecutor

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Capture
from onnxdiff.core.program import Replay
from onnxdiff.evaluation.audit import audit_call

_MOST_THREADS = 4
_SMALL = 1 << 14
"""In elements. The audit of a call this small is nearly all Python, so a thread would only slow the model down."""


class BackgroundAudit:
    """The threads use ONNX Runtime and NumPy alone. A native replay waits for `finish`, in the framework's thread."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._pool = ThreadPoolExecutor(min(_MOST_THREADS, max(1, (os.cpu_count() or 1) // 2)))
        self._audits = {
            call.index: self._pool.submit(audit_call, capture, call, None)
            for call in capture.calls
            if any(capture.values[name].size > _SMALL for name in (*call.inputs, *call.outputs))
        }
        self._pool.shutdown(wait=False)

    def finish(self, replay: Replay) -> tuple[Audit, ...]:
        found = []
        # From the far end, so that this thread takes the calls that the others have not begun.
        for call in reversed(self._capture.calls):
            background = self._audits.get(call.index)
            audit = None if background is None or background.cancel() else background.result()
            if audit is None or (call.fragment and not audit.confirms_fragment):
                audit = audit_call(self._capture, call, replay)
            found.append(audit)
        return tuple(reversed(found))

    def stop(self) -> None:
        self._pool.shutdown(cancel_futures=True)
