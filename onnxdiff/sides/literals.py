"""The call in a model's name, as in `timm:create_model("resnet18", num_classes=10)`."""

import ast
from operator import attrgetter
from types import ModuleType
from typing import Any

from onnxdiff.errors import OnnxdiffError


def parse_call(text: str) -> ast.Call:
    """Its arguments are literals, or further calls into the same module, as a config's is."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        if not isinstance(tree, ast.Call):
            raise SyntaxError("it is no call")
        _check(tree)
    except SyntaxError as error:
        raise OnnxdiffError(
            f'Cannot read {text}: {error.msg}. Write a call with literal arguments, as in Net("small", classes=10), '
            "and put the whole name in single quotes for the shell."
        ) from error
    return tree


def run_call(node: ast.expr, module: ModuleType) -> Any:
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    args = [run_call(each, module) for each in node.args]
    kwargs = {str(each.arg): run_call(each.value, module) for each in node.keywords}
    return attrgetter(ast.unparse(node.func))(module)(*args, **kwargs)


def _check(node: ast.expr) -> None:
    if isinstance(node, ast.Call):
        names = [*ast.unparse(node.func).split("."), *(each.arg or "**" for each in node.keywords)]
        if odd := next((name for name in names if not name.isidentifier()), None):
            raise SyntaxError(f"{odd} is no name")
        for each in (*node.args, *(keyword.value for keyword in node.keywords)):
            _check(each)
        return
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        raise SyntaxError(f"{ast.unparse(node)} is no literal") from None
