"""Write docs/known-differences.md from the table: `python -m onnxdiff.diagnose.known.page`."""

from pathlib import Path

from onnxdiff.diagnose.known.table import Rule, Sign, rules

_HEAD = """\
# Known differences

These {count} pairs look alike in Paddle and torch, and compute something else. A finding that is one of them has its
name as `rule`, and `--allow RULE` makes it a note. A difference is found whether or not it is listed here.

The tests run every pair through onnxdiff, and every fix against the other framework, on the CPU with paddlepaddle
3.3.1 and torch 2.14.1. This page is generated from `onnxdiff/diagnose/known/differences.toml`, where rows are added.

| Name in the code | What it is |
|---|---|
| `nn`, `F`, `optim` | The framework's layers, functions and optimizers |
| `x`, `cube`, `m`, `square` | Random tensors of shape [2, 4, 6, 6], [4, 4, 4], [6, 4] and [4, 4] |
| `p`, `w`, `grid` | Probabilities of shape [6, 4], 4 positive weights, and a sampling grid |
| `labels`, `cube_labels`, `padded_labels` | Classes for `m` and `cube`. The last has a -100 |
| `text`, `frames`, `letters` | The targets of a CTC loss, and the lengths of its inputs and targets |
| `k` | A vector that takes a gradient, and has zeros, ones and ties |
| `first`, `second` | Two lists of parameters |
"""
_SIGNS: dict[Sign, tuple[str, str]] = {
    "formula": (
        "Equal arguments, another meaning",
        "torch's call, changed to Paddle's definition, gives what Paddle gives on the same input",
    ),
    "argument": ("Defaults and options", "Paddle has this value, and a replay with that argument changed agrees"),
    "in place": ("Writes in place", "one side reads a tensor after a write, and the other reads it as it was before"),
    "kink": ("Gradients at kinks and ties", "the gradients of this call differ, and agree just beside the input"),
    "statistics": ("Running statistics", "the update of the buffers, measured on equal inputs, has this form"),
    "setting": (
        "Optimizers' defaults",
        "Paddle has this value, nothing else differs, and the other value mends the steps",
    ),
    "update": ("Optimizers' formulas", "the steps agree, or come much closer, with the setting converted"),
}


def page() -> str:
    parts = [_HEAD.format(count=len(rules()))]
    for sign, (title, measurement) in _SIGNS.items():
        parts.append(f"## {title}\n\nRecognised when {measurement}.\n")
        parts += [_entry(rule) for rule in rules().values() if rule.sign == sign]
    return "\n".join(parts)


def _entry(rule: Rule) -> str:
    rows = [
        f"| {title} | `{rule.pair[name]}` | {f'`{rule.fixes[name]}`' if name in rule.fixes else 'No setting does'} |\n"
        for name, title in (("paddle", "Paddle"), ("torch", "torch"))
    ]
    return (
        f"### {rule.name}\n\n{rule.why}\n\n| | The pair | To get the other's result |\n|---|---|---|\n{''.join(rows)}"
    )


if __name__ == "__main__":
    Path("docs/known-differences.md").write_text(page(), encoding="utf-8")
