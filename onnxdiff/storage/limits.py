"""How large a file from elsewhere may be. Each limit is far above real use, and is checked before the work it saves."""

JSON_BYTES = 64 << 20
TENSOR_FILE_BYTES = 1 << 40
ONNX_FILE_BYTES = (2 << 30) - 1
"""Protobuf's own limit. Larger weights are external data."""
FRAGMENT_BYTES = 1 << 30
"""Of all the fragments of a capture together."""
NODES = 200_000
"""Calls of a capture, or nodes of an ONNX model with its functions inlined."""
VALUES = 1_000_000
ELEMENTS = 1 << 31
"""Of one tensor."""
AXES = 32
NESTING = 24
"""Of arguments, subgraphs and ONNX functions."""


class Refused(Exception):
    """What is wrong with a file, as a clause. Whoever opened the file adds its name and the advice."""


def within(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise Refused(f"it has {found:,} {what}, and the limit is {limit:,}")
