"""Rewrites of a saved Paddle program that keep its meaning and get it past paddle2onnx's faults."""

from typing import Any

Op = dict[str, Any]


def repair(saved: dict[str, Any]) -> None:
    block = saved["program"]["regions"][0]["blocks"][0]
    for op in block["ops"]:
        _narrow_doubles(op)


def _narrow_doubles(op: Op) -> None:
    """Paddle 3.3 saves float attributes as doubles, which paddle2onnx reads as garbage. `full` always had one."""
    if op["#"] != "1.full":
        for attribute in op.get("A", ()):
            held = attribute["AT"]
            for item in held["D"] if held["#"] == "0.a_array" else [held]:
                if item["#"] == "0.a_f64":
                    item["#"] = "0.a_f32"
