"""Write `schema.json` from the report's types: `python -m onnxdiff.report.json_schema`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config
from pydantic.json_schema import GenerateJsonSchema

from onnxdiff.core.report import ReportData
from onnxdiff.report.json_view import FORMAT


class _Generator(GenerateJsonSchema):
    def float_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    described = with_config(ConfigDict(use_attribute_docstrings=True))(type("Report", (ReportData,), {}))
    schema = TypeAdapter[Any](dataclass(frozen=True)(described)).json_schema(schema_generator=_Generator)
    schema["properties"]["format"] = {"const": FORMAT}
    schema["required"].append("format")
    del schema["$defs"]["Edit"], schema["$defs"]["Finding"]["properties"]["edits"]
    # The types give these a default, and every release has written them.
    schema["$defs"]["Finding"]["required"] += ["phase", "side", "a", "b", "fix"]
    schema["$defs"]["Coverage"]["required"] = ["regions", "judged", "not_judged", "ignored"]
    schema |= {
        "$schema": _Generator.schema_dialect,
        "title": "onnxdiff report",
        "description": "What --json writes. Any object may gain fields within format 1.",
        "if": {"properties": {"verdict": {"const": "mismatch"}}},
        "then": {"properties": {"findings": {"minItems": 1}}},
        "else": {"properties": {"findings": {"maxItems": 0}}},
    }
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("schema.json").write_text(schema_text(), encoding="utf-8")
