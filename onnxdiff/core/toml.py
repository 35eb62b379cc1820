"""Read the TOML files that people write by hand, and name their mistakes."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel, ValidationError
from tomlkit.exceptions import ParseError, TOMLKitError

from onnxdiff.errors import OnnxdiffError

_LONGEST_QUOTE = 80


def read_toml(path: Path) -> tomlkit.TOMLDocument:
    try:
        text = path.read_text(encoding="utf-8-sig")
        # tomlkit would put a new key on the last line, if that had no end.
        document = tomlkit.parse(text.removesuffix("\n") + "\n")
        # A table that is defined twice, in two places, shows only here.
        document.unwrap()
    except OSError as error:
        raise OnnxdiffError(f"Cannot read {path}: {error.strerror}.") from error
    except ParseError as error:
        line = "".join(text.splitlines()[error.line - 1 : error.line]).strip()[:_LONGEST_QUOTE]
        raise OnnxdiffError(f"Cannot read {path}: {error}. It must be TOML, and that line is {line!r}.") from error
    except (TOMLKitError, ValueError, RecursionError) as error:
        raise OnnxdiffError(f"Cannot read {path}: {error}. It must be TOML, saved as UTF-8.") from error
    return document


def unknown_key(key: str, known: Collection[str]) -> str:
    close = get_close_matches(key.lower(), known, n=1)
    return f"the key {key} is unknown. " + (f"Write {close[0]}" if close else f"The keys are {', '.join(known)}")


def problem_in(table: Mapping[str, Any], model: type[BaseModel]) -> str | None:
    """The first mistake in a table. A field's description says what its value must be."""
    try:
        model.model_validate(table)
    except ValidationError as error:
        known = {field.alias or name: field for name, field in model.model_fields.items()}
        first = min(error.errors(), key=lambda each: each["type"] == "missing")
        key = str(first["loc"][0]) if first["loc"] else repr(first["input"])
        if key not in known:
            return unknown_key(key, known)
        if key not in table:
            return f"{key} is missing"
        return f"{key} is {table[key]!r}, and must be {known[key].description or 'text in quotes'}"
    return None
