"""Check the names in `--pair`, `--ignore` and `--only`: a typing error must not pass for a hint that was taken."""

from collections.abc import Sequence
from difflib import get_close_matches

from onnxdiff.core.capture import Capture
from onnxdiff.errors import OnnxdiffError
from onnxdiff.judge.selection import Selection, covers, covers_path
from onnxdiff.match.outputs import output_name


def check_selection(a: Capture, b: Capture, pairs: Sequence[tuple[str, str]], selection: Selection) -> None:
    for pair in pairs:
        for side, module, capture in zip("ab", pair, (a, b), strict=True):
            if module not in _modules(capture):
                hint = _suggestion(module, _modules(capture))
                raise OnnxdiffError(f"--pair: no module named {module!r} ran in model {side}. {hint}")
    for flag, pattern in [*(("--ignore", x) for x in selection.ignore), *(("--only", x) for x in selection.only)]:
        calls = any(covers(pattern, call.place) for call in (*a.calls, *b.calls))
        if not calls and not any(covers_path(pattern, output_name(path)) for path in (*a.outputs, *b.outputs)):
            hint = _suggestion(pattern, _modules(a) | _modules(b))
            raise OnnxdiffError(f"{flag}: {pattern!r} matches no module, operation or output. {hint}")


def _modules(capture: Capture) -> set[str]:
    paths = [module.split(".") for module in {call.place.module for call in capture.calls} if module]
    return {".".join(parts[:length]) for parts in paths for length in range(1, len(parts) + 1)}


def _suggestion(name: str, known: set[str]) -> str:
    close = get_close_matches(name, sorted(known))
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else "--all lists every region's modules."
