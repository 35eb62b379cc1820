"""The source of a user's own autograd function, where it needs nothing but NumPy and the framework."""

import ast
import builtins
import symtable
import tokenize
from collections.abc import Iterator

from onnxdiff.capture.records import Call

_ALLOWED = ("numpy", "math")


def is_custom(call: Call) -> bool:
    return call.place.op.endswith(".apply") and call.place.op.count(".") == 1


def definition(framework: str, call: Call) -> str | None:
    """The class and its imports, if the file that calls it also defines it."""
    if (found := _find(call)) is None:
        return None
    tree, kind = found
    source = ast.unparse(kind)
    imports = dict(_imports(tree, (framework, *_ALLOWED)))
    needed = set(_globals(symtable.symtable(source, kind.name, "exec"))) - {kind.name, *vars(builtins)}
    inner = any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(kind))
    if inner or not needed <= imports.keys():
        return None
    lines = {imports[each] for each in needed} - {f"import {framework}", "import numpy as np"}
    return "\n\n\n".join(filter(None, ["\n".join(sorted(lines)), source]))


def parameters(call: Call) -> list[str]:
    """Those of its `forward`, in order: `apply` takes no keywords."""
    found = _find(call)
    methods = [node for node in found[1].body if isinstance(node, ast.FunctionDef)] if found else []
    return [each.arg for method in methods if method.name == "forward" for each in method.args.args]


def _find(call: Call) -> tuple[ast.Module, ast.ClassDef] | None:
    try:
        with tokenize.open(call.place.file or "") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return None
    name = call.place.op.removesuffix(".apply")
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name]
    return (tree, classes[0]) if len(classes) == 1 else None


def _imports(tree: ast.Module, packages: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for node in tree.body:
        if isinstance(node, ast.Import):
            for alias in node.names:
                if (package := alias.name.partition(".")[0]) in packages:
                    yield alias.asname or package, ast.unparse(ast.Import([alias]))
        elif isinstance(node, ast.ImportFrom) and not node.level and (node.module or "").split(".")[0] in packages:
            for alias in node.names:
                yield alias.asname or alias.name, ast.unparse(ast.ImportFrom(node.module, [alias], 0))


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _globals(child)
