"""Converts OpenAI-style tool definitions to Phi-4-mini's flat form, as onnxruntime-genai does."""

import re
from typing import Any

_READS_OPENAI_FORM = re.compile(r"tool\.function|tools?\s*\|\s*tojson")


def flattened_for(template: str, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the tools in the flat form, unless the template's source reads OpenAI's form."""
    if _READS_OPENAI_FORM.search(template):
        return tools
    return [_flat_tool(tool) for tool in tools]


def _flat_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function") if tool.get("type") == "function" else tool
    if "type" not in tool or not isinstance(function, dict):
        return tool
    parameters = _dict_or_empty(function.get("parameters"))
    properties = _dict_or_empty(parameters.get("properties"))
    return {
        "name": function.get("name", ""),
        "description": function.get("description", ""),
        "parameters": {name: _flat_parameter(schema) for name, schema in properties.items()},
    }


def _flat_parameter(schema: Any) -> dict[str, Any]:
    """Keep only a parameter's description and its first type that is not null."""
    schema = _dict_or_empty(schema)
    flat: dict[str, Any] = {key: schema[key] for key in ("type", "description") if key in schema}
    if isinstance(flat.get("type"), list):
        flat["type"] = next((kind for kind in flat["type"] if kind != "null"), "null")
    if flat.get("type") == "string":
        flat["type"] = "str"
    return flat


def _dict_or_empty(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
