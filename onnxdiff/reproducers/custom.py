"""The source of a user's own autograd function, where it needs nothing but NumPy and the framework."""

import ast
import builtins
import symtable
from collections.abc import Iterator
from pathlib import Path

from onnxdiff.core.capture import Call

_ALLOWED = ("numpy", "math")


def is_custom(call: Call) -> bool:
    return call.place.op.endswith(".apply") and call.place.op.count(".") == 1


def definition(framework: str, call: Call) -> str | None:
    """The class with the imports, functions and constants that it uses, if its file has them all."""
    if (found := _find(call)) is None:
        return None
    tree, kind = found
    known = dict(_imports(tree, (framework, *_ALLOWED))) | dict(_helpers(tree)) | {kind.name: ast.unparse(kind)}
    needed, waiting = set[str](), [kind.name]
    while waiting:
        if (name := waiting.pop()) in needed or (name not in known and name in vars(builtins)):
            continue
        if name not in known or any(_is_inner_import(node) for node in ast.walk(ast.parse(known[name]))):
            return None
        needed.add(name)
        waiting += _globals(symtable.symtable(known[name], name, "exec"))
    sources = [source for name, source in known.items() if name in needed]
    return "\n\n".join(
        each for each in dict.fromkeys(sources) if each not in (f"import {framework}", "import numpy as np")
    )


def parameters(call: Call) -> list[str]:
    """Those of its `forward`, in order: `apply` takes no keywords."""
    found = _find(call)
    methods = [node for node in found[1].body if isinstance(node, ast.FunctionDef)] if found else []
    return [each.arg for method in methods if method.name == "forward" for each in method.args.args]


def _find(call: Call) -> tuple[ast.Module, ast.ClassDef] | None:
    """In the file that calls it, or in one beside it that this file imports."""
    caller, name = Path(call.place.file or ""), call.place.op.removesuffix(".apply")
    nodes = list(ast.walk(_parsed(caller)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    for file in [caller, *(caller.parent / f"{module.rpartition('.')[2]}.py" for module in modules)]:
        tree = _parsed(file)
        if classes := [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name]:
            return tree, classes[-1]
    return None


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def _is_inner_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom) and node.col_offset > 0


def _helpers(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """A constant counts only if it is a literal, since anything else could read a file or the environment."""
    for node in tree.body:
        match node:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)], ast.Constant() | ast.UnaryOp(_, ast.Constant())):
                yield name, ast.unparse(node)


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
