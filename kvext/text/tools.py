"""Tool definitions, as onnxruntime-genai hands them to a chat template."""

import re
from typing import Any

_READS_OPENAI_FORM = re.compile(r"tool\.function|tools?\s*\|\s*tojson")


def as_template_takes(template: str, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenAI-style definitions become Phi-4-mini's flat ones, unless the template reads them."""
    return tools if _READS_OPENAI_FORM.search(template) else list(map(_flat, tools))


def _flat(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function") if tool.get("type") == "function" else tool
    if "type" not in tool or not isinstance(function, dict):
        return tool
    properties = _object(_object(function.get("parameters")).get("properties"))
    return {
        "name": function.get("name", ""),
        "description": function.get("description", ""),
        "parameters": {name: _parameter(_object(schema)) for name, schema in properties.items()},
    }


def _parameter(schema: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {key: schema[key] for key in ("type", "description") if key in schema}
    if isinstance(kinds := kept.get("type"), list):
        kept["type"] = next((kind for kind in kinds if kind != "null"), "null")
    return kept | {"type": "str"} if kept.get("type") == "string" else kept


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
