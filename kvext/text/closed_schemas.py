"""Makes the objects of a JSON schema allow only the keys that they list.

JSON Schema allows any other key by default, and a small model then invents keys until its limit.
"""

from typing import Any

_ONE_SCHEMA = "items", "additionalProperties"
_LISTS_OF_SCHEMAS = "prefixItems", "allOf", "anyOf", "oneOf"
_SCHEMAS_BY_NAME = "properties", "$defs", "definitions"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
# An object with one of these has said something about other keys itself.
_ON_OTHER_KEYS = {
    "additionalProperties",
    "unevaluatedProperties",
    "patternProperties",
    "propertyNames",
    "minProperties",
}


class _CombinesObjectsError(Exception):
    """An object's keys are listed in several places, each of which would forbid the others'."""


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with other keys forbidden. An object that lists no key stays free."""
    try:
        return dict(_closed(schema))
    except (_CombinesObjectsError, RecursionError):
        return schema


def _closed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _ONE_SCHEMA:
            result[keyword] = _closed(value)
        elif keyword in _LISTS_OF_SCHEMAS and isinstance(value, list):
            if keyword == "allOf" and len(value) > 1:
                raise _CombinesObjectsError
            result[keyword] = [_closed(each) for each in value]
        elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            result[keyword] = {name: _closed(each) for name, each in value.items()}

    listed = schema.get("properties")
    required = schema.get("required")
    n_parts = len(_COMBINING & schema.keys()) + bool(listed or required)
    if n_parts > 1:
        raise _CombinesObjectsError
    if listed and isinstance(listed, dict) and not _ON_OTHER_KEYS & schema.keys():
        names = required if isinstance(required, list) else []
        if all(isinstance(name, str) and name in listed for name in names):
            result["additionalProperties"] = False
    return result
